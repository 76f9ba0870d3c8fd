"""A model with all of its constants fixed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jointfit.catalog.associations import FUNCTIONALS, PARAMETER, RANDOM
from jointfit.spec.expression import Association, associations_in, data_parts, reads_marker
from jointfit.spec.model import ModelSpec
from jointfit.spec.sharing import multiplicands, multiplier_of
from jointfit.spec.syntax import Node
from jointfit.structure.constants import Constants
from jointfit.structure.coordinates import Coordinates, coordinates_of
from jointfit.structure.effects import PRODUCT_UP_TO, Effects, effect_basis
from jointfit.structure.form import Form, PredictorForm
from jointfit.structure.parameters import Parameter, ParameterList
from jointfit.structure.predictors import FrozenHazard, FrozenMarker, LinearPredictor, Submodel
from jointfit.structure.priors import apply_priors


@dataclass(frozen=True, eq=False)
class FrozenModel:
    """It follows from the description and the constants alone, and needs no data."""

    spec: ModelSpec
    constants: Constants
    draft: bool = False  # its scales are yet to be learned, so the user's priors are left out
    new_centre: bool = False  # its effects are unknown, so they are integrated with the subject's

    def with_constants(self, **changes: Any) -> "FrozenModel":
        return replace(self, constants=replace(self.constants, **changes))

    @property
    def origin(self) -> float:
        return self.constants.origin

    @property
    def end(self) -> float:
        return self.constants.end

    @cached_property
    def markers(self) -> list[FrozenMarker]:
        return [FrozenMarker(self.spec, name, self.constants) for name in self.spec.markers]

    @cached_property
    def hazards(self) -> list[FrozenHazard]:
        return [FrozenHazard(self.spec, name, self.constants) for name in self.spec.events]

    def marker(self, name: str) -> FrozenMarker:
        return self.markers[list(self.spec.markers).index(name)]

    def hazard(self, name: str) -> FrozenHazard:
        return self.hazards[list(self.spec.events).index(name)]

    @property
    def submodels(self) -> list[Submodel]:
        return [*self.markers, *self.hazards]

    def submodel(self, name: str) -> Submodel:
        return next(part for part in self.submodels if part.name == name)

    @property
    def predictors(self) -> list[LinearPredictor]:
        return [predictor for part in self.submodels for predictor in part.predictors.values()]

    @property
    def events(self) -> list[str]:
        """The hazards that predictions are of: all but those of censoring."""
        return [hazard.name for hazard in self.hazards if not hazard.censoring]

    @property
    def is_log_concave(self) -> bool:
        """In the random effects, as far as the markers go."""
        return all(marker.is_log_concave for marker in self.markers)

    @property
    def may_have_modes(self) -> bool:
        """Whether a marker's own family can give a subject's posterior several."""
        return not all(marker.family.log_concave for marker in self.markers)

    @property
    def is_nonlinear(self) -> bool:
        return any(marker.curves for marker in self.markers)

    @cached_property
    def has_curved_hazard(self) -> bool:
        """Whether a log hazard is not linear in the random effects. An event may then be explained
        in two ways, as by a high or a low marker under a square."""
        linear = [RANDOM, *(name for name, f in FUNCTIONALS.items() if not f.on_response_scale)]
        events = self.spec.events.values()
        readers = [[f for f in term if reads_marker(f)] for e in events for term in e.terms]
        for name in self.spec.events:
            for term, unknown in self.shared_terms(name).items():
                parts = (part for part in multiplicands(term) if reads_marker(part))
                readers.append(
                    [p for p in parts if not (p.calls(PARAMETER) and Association.of(p) == unknown)]
                )
        curved = [node for e in events for node in e.smooths]
        if self.new_centre:
            curved += [f for e in events for bar in e.random for term in bar.terms for f in term]
        return any(map(reads_marker, curved)) or any(
            len(own) > 1 or not own[0].calls(*linear) for own in readers if own
        )

    @property
    def suits_a_product_rule(self) -> bool:
        """Whether Gauss-Hermite rules over a subject's random effects converge quickly."""
        return self.is_log_concave and not self.spec.steps and len(self.effects) <= PRODUCT_UP_TO

    @cached_property
    def all_effects(self) -> Effects:
        return Effects.of(self.submodels, self.spec.correlated)

    @cached_property
    def effects(self) -> Effects:
        """The subject's."""
        count = sum(len(p.varying if self.new_centre else p.random) for p in self.predictors)
        return Effects(self.all_effects[:count])

    @property
    def centre_effects(self) -> Effects:
        return Effects(self.all_effects[len(self.effects) :])

    @cached_property
    def for_new_centre(self) -> "FrozenModel":
        """Its parameters are this one's, up to the centres' own effects."""
        return replace(self, new_centre=True)

    @cached_property
    def effect_basis(self) -> np.ndarray:
        return effect_basis(self.submodels, len(self.all_effects))

    @cached_property
    def associations(self) -> dict[str, list[Association]]:
        """What each hazard reads."""
        return {
            name: list(
                dict.fromkeys(Association.of(n) for f in e.factors for n in associations_in(f))
            )
            for name, e in self.spec.events.items()
        }

    def shared_terms(self, hazard: str) -> dict[Node, Association]:
        """A hazard's terms that have a shared coefficient, each with that unknown."""
        events = self.spec.events
        pairs = ((term, multiplier_of(term, events)) for term in events[hazard].shared_terms)
        return {term: unknown for term, unknown in pairs if unknown}

    def coefficient_of(self, unknown: Association) -> int:
        """The position of an unknown's intercept among the parameters."""
        return self.form.predictor(unknown.marker, unknown.effect).fixed[0]

    @cached_property
    def associations_at(self) -> dict[str, set[int]]:
        """For each hazard that has any: the positions of its associations' coefficients."""
        positions = {name: set(self.positions(name, "association")) for name in self.spec.events}
        for name, own in positions.items():
            for term, unknown in self.shared_terms(name).items():
                if len(associations_in(term)) > 1:  # one is the unknown itself
                    own.add(self.coefficient_of(unknown))
        return {name: own for name, own in positions.items() if own}

    @cached_property
    def _built(self) -> tuple[Form, tuple[Parameter, ...]]:
        parameters = ParameterList()
        markers = tuple(parameters.add_marker(marker) for marker in self.markers)
        hazards = []
        for hazard in self.hazards:
            hazards.append(parameters.add_hazard(hazard))
            if not self.draft:
                apply_priors(parameters, [hazard], ())
        for hazard in self.hazards:
            for term, unknown in self.shared_terms(hazard.name).items():
                position = parameters.coefficients[unknown.marker, unknown.effect][0]
                parameters.centre_shared_term(hazard, term.text, position)
        scalars, blocks = len(parameters), self.all_effects.blocks
        parameters.add_effects(self.all_effects, self.effect_basis, self.spec.centre)
        if not self.draft:
            varying = [part for part in self.submodels if part.spec.random]
            apply_priors(parameters, varying, blocks)
        parameters.add_centres(self.centre_effects, self.constants.centres)
        predictors = tuple(
            PredictorForm(
                p.key,
                parameters.coefficients[p.key],
                self.all_effects.within(p),
                p.part_of,
                tuple(map(bool, p.own)),
                tuple(part.readings for part in p.parts),
            )
            for p in self.predictors
        )
        shared = dict.fromkeys(
            a for own in self.associations.values() for a in own if a.kind == RANDOM
        )
        readers = [f for e in self.spec.events.values() for f in e.factors if reads_marker(f)]
        priors = (
            p.prior.name for p in parameters if p.prior and not p.shrunk_by and p.kind != "cor"
        )
        form = Form(
            predictors=predictors,
            markers=markers,
            hazards=tuple(hazards),
            shared_effects=tuple((a, self.effects.position(a.marker, a.effect)) for a in shared),
            leaves=tuple(dict.fromkeys(part for f in readers for part in data_parts(f))),
            steps=tuple(self.spec.steps),
            functions=tuple(self.spec.functions.items()),
            blocks=blocks,
            scalars=scalars,
            priors=tuple(dict.fromkeys(priors)),
            effects=len(self.effects),
            centres=0 if self.new_centre else len(self.constants.centres),
        )
        return form, tuple(parameters)

    @property
    def form(self) -> Form:
        return self._built[0]

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self._built[1]

    @cached_property
    def coordinates(self) -> Coordinates:
        shears = {hazard.name: hazard.constants.shears for hazard in self.hazards}
        return coordinates_of(self.form, self.parameters, self.effect_basis, shears)

    def typical_values(self, known: np.ndarray) -> np.ndarray:
        """After those that are `known`, 0; but a named parameter is at its prior's centre."""
        rest = [p.typical * (p.kind == "unknown") for p in self.parameters[len(known) :]]
        return np.append(known, rest)

    def positions(self, submodel: str, *kinds: str) -> np.ndarray:
        return np.flatnonzero([p.submodel == submodel and p.kind in kinds for p in self.parameters])
