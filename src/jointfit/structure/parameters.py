"""The list of population parameters, each with its default prior and its scale for sampling."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jointfit.catalog.priors import DISTRIBUTIONS, LKJ, Prior, prior
from jointfit.spec.model import SHARED
from jointfit.spec.predictor import MAIN
from jointfit.spec.submodel import intercept_prior
from jointfit.structure.effects import Effects
from jointfit.structure.form import HazardForm, Key, MarkerForm, correlated_pairs
from jointfit.structure.predictors import (
    FrozenHazard,
    FrozenMarker,
    Submodel,
    is_association,
)
from jointfit.terms.scaling import scale_of

WIDTH = 2.5  # the default prior SD of a standardised coefficient
_SMOOTHNESS = prior("half_student_t", 4, 1)


@dataclass
class Parameter:
    """value = shift + scale * x - the sum of centres[k] * value[k], with x of order 1."""

    submodel: str
    term: str
    prior: Prior | None
    # Or association, unknown (a named parameter's intercept), baseline, penalised, shrinkage,
    # extra, sd, cor, centre.
    kind: str = "coefficient"
    positive: bool = False
    scale: float = 1.0
    shift: float = 0.0
    centres: dict[int, float] = field(default_factory=dict)
    prior_is_default: bool = True  # a default applies to the centred value
    follows: int | None = None  # a cutpoint is the one before it plus a positive gap
    # In place of a prior of its own, x may be normal with the product of these as its SD.
    shrunk_by: tuple[int, ...] = ()
    slab: float = np.inf
    information: float = 0.0
    shown: bool = True
    aliases: Sequence[str] = ()

    @property
    def typical(self) -> float:
        return self.scale if self.positive else self.shift


class ParameterList(list[Parameter]):
    def __init__(self) -> None:
        self.coefficients: dict[Key, range] = {}

    def add(self, *args: Any, **keywords: Any) -> int:
        self.append(Parameter(*args, **keywords))
        return len(self) - 1

    def since(self, start: int) -> range:
        return range(start, len(self))

    def add_predictor(
        self, owner: Submodel, name: str, level: float, size: float
    ) -> dict[int, float]:
        """Add the coefficients of a predictor of this level and size, and return their centres."""
        start, centres, submodel = len(self), {}, owner.name
        predictor, scaling = owner.predictors[name], owner.constants.scaling
        intercept = any(not column.pieces for column in predictor.fixed)
        for column in predictor.fixed:
            if not column.pieces:
                default = prior("normal", level, 2 * WIDTH * size)
                k = self.add(submodel, column.name, default, scale=size, shift=level)
                if name in owner.spec.parameters:
                    self[k].kind, given = "unknown", intercept_prior(owner.spec.priors, name)
                    if given and DISTRIBUTIONS[given.name].positive and len(predictor.fixed) == 1:
                        self[k].positive, self[k].scale, self[k].shift = True, level, 0.0
                continue
            centre, scale, inflation, narrowing = scale_of(scaling, column.name)
            unit = (size if intercept else np.hypot(size, level)) / scale
            kind = "association" if is_association(column) else "coefficient"
            aliases = [column.term, *["associations"] * is_association(column)]
            default = prior("normal", 0, WIDTH * unit * inflation * narrowing)
            k = self.add(submodel, column.name, default, kind, scale=unit, aliases=aliases)
            centres[k] = centre
        if intercept:
            self[start].centres = centres
        self.coefficients[predictor.key] = self.since(start)
        return centres

    def add_marker(self, marker: FrozenMarker) -> MarkerForm:
        name, levels, size = marker.name, marker.constants.levels, marker.constants.response[1]
        centres = {
            key: self.add_predictor(marker, key, *marker.typical(key)) for key in marker.predictors
        }
        extras: list[int | str] = []
        for extra in marker.family.extras:
            if extra.predictor in marker.predictors:
                extras.append(extra.predictor)
            else:
                default, scale = (
                    extra.prior or prior("half_normal", WIDTH * size),
                    1.0 if extra.prior else size,
                )
                extras.append(self.add(name, extra.term, default, "extra", True, scale))
        extras += [
            self.add(
                name,
                f"cutpoint[{levels[k - 1]}|{levels[k]}]",
                prior("normal", 0, 2 * WIDTH * size),
                "extra",
                centres={j: -centre for j, centre in centres.get(MAIN, {}).items()},
                follows=len(self) - 1 if k > 1 else None,
                aliases=("cutpoint",),
            )
            for k in range(1, len(levels))
        ]
        curves = tuple(curve.expression for curve in marker.curves)
        return MarkerForm(name, marker.spec.family, marker.conjugate, tuple(extras), curves)

    def add_hazard(self, hazard: FrozenHazard) -> HazardForm:
        name, constants = hazard.name, hazard.constants
        centres = self.add_predictor(hazard, MAIN, 0.0, 1.0)
        for key in hazard.spec.parameters:
            self.add_predictor(hazard, key, *hazard.typical(key))
        # One event in a typical follow-up. The Weibull's centring absorbs the unit of time.
        level = 0.0 if hazard.baseline.power_law else -np.log(constants.follow_up)
        start, curves = len(self), []
        # A term's centre moves with an unknown inside it, and the intercept must be free to follow.
        width = 2 * WIDTH * (5 if hazard.spec.parameters or hazard.spec.shared_terms else 1)
        for suffix, events in zip(hazard.strata, constants.events, strict=True):
            default = prior("normal", level, width)
            intercept = self.add(
                name, f"Intercept{suffix}", default, "baseline", shift=level, aliases=("Intercept",)
            )
            self[intercept].centres, penalised = dict(centres), []
            for c in hazard.baseline.coefficients(constants.baseline):
                k = self.add(
                    name, c.term + suffix, c.prior, "baseline", c.positive, aliases=(c.term,)
                )
                self[k].information, self[k].shown = (
                    c.information * events,
                    c.term != "baseline[trend]",
                )
                self[intercept].centres[k] = c.centre
                penalised += [k] * (c.prior is None)
            curves += [(f"sd(baseline){suffix}", penalised)] * bool(penalised)
        levels, smooths = self.since(start), []
        for node in (node for node in hazard.spec.smooths if node.key in constants.smooths):
            start = len(self)
            for k, information in enumerate(constants.smooths[node.key]["information"], 1):
                self.add(
                    name, f"{node.text}[{k}]", None, information=information * sum(constants.events)
                )
            smooths.append((node.args[0], self.since(start)))
            curves.append((f"sd({node.text})", list(self.since(start))))
        for term, members in curves:
            sd = self.add(
                name, term, _SMOOTHNESS, "shrinkage", True, aliases=(term.rsplit("[", 1)[0],)
            )
            for k in members:
                self[k].shrunk_by, self[k].kind, self[k].shown = (sd,), "penalised", False
        return HazardForm(
            name,
            hazard.spec.baseline,
            hazard.censoring,
            len(hazard.strata),
            levels,
            tuple(smooths),
            hazard.spec.shared_terms,
        )

    def centre_shared_term(self, hazard: FrozenHazard, term: str, position: int) -> None:
        """Let the intercepts follow a shared coefficient, as they follow the hazard's own."""
        centre, scale, *_ = scale_of(hazard.constants.scaling, term)
        coefficient = self[position]
        if coefficient.centres or coefficient.positive:  # its own coordinate is not a plain one
            return
        coefficient.scale = min(coefficient.scale, 1 / scale)
        for p in self:
            if p.submodel == hazard.name and p.kind == "baseline" and "Intercept" in p.aliases:
                p.centres[position] = p.centres.get(position, 0.0) + centre

    def add_effects(self, effects: Effects, basis: np.ndarray, centre: str | None) -> None:
        for effect, size in zip(effects, np.linalg.norm(basis, axis=1), strict=True):
            default = prior("half_normal", WIDTH * size)
            self.add(effect.submodel, f"sd({effect.term})", default, "sd", True)
        for i, j in correlated_pairs(effects.blocks):
            a, b = effects[j], effects[i]
            name, term = a.submodel, f"cor({a.term.removesuffix(f' | {centre}')}, {b.term})"
            if a.submodel != b.submodel:
                name, term = SHARED, f"cor({effects.names[j]}, {effects.names[i]})"
            self.add(name, term, prior(LKJ, 2), "cor", aliases=("cor",))

    def add_centres(self, effects: Effects, centres: Sequence[str]) -> None:
        for effect in effects:
            for centre in centres:
                self.add(effect.submodel, f"{effect.term}[{centre}]", None, "centre", shown=False)
