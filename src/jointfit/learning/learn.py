"""Fix every constant of a model (levels, knots, centres, scales) from the training data."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jointfit.catalog.functions import BASES, FACTOR
from jointfit.catalog.zeros import ZERO
from jointfit.data.paths import capped, highest_counts
from jointfit.data.profile import profile_of
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.learning.coding import hazard_constants, marker_constants, response_levels
from jointfit.learning.curves import Pooled, from_roles, require_priors
from jointfit.learning.hazard_scaling import scale_effects, scale_hazards
from jointfit.learning.origin import default_origin
from jointfit.learning.pilot import Pilot, fit_pilot
from jointfit.spec.expression import columns_in, is_learned
from jointfit.spec.model import ModelSpec
from jointfit.spec.predictor import MAIN
from jointfit.spec.tables import with_date_orders
from jointfit.spec.user_functions import function_values
from jointfit.structure.constants import Constants, MarkerConstants
from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import FrozenMarker
from jointfit.terms.coding import Piece
from jointfit.terms.indicators import OF_A_MEAN, StepWidth, narrow_indicators, of_a_log_ratio
from jointfit.terms.scaling import learn_scaling, override

_ENOUGH_SUBJECTS = 4000  # to learn scales and starting values from
_ENOUGH_VISITS = 60_000


def learn(
    spec: ModelSpec, study: Study, constants: Mapping[str, Any] | None = None
) -> tuple[FrozenModel, Pilot]:
    """`constants`, if given, are another fit's, and are used in place of the data's own."""
    require_priors(spec)
    if study.date_orders:  # so that one stray date of a new subject cannot decide for the others
        spec = spec.update(dates=with_date_orders(spec.dates, study.date_orders))
    if constants is not None:
        frozen = with_constants(spec, study, constants)
        return frozen, pilot_for(frozen, study)
    draft = _draft(spec, study, {name: response_levels(spec, name, study) for name in spec.markers})
    if len(some := _some(spec, study)) < len(study):
        with suppress(InputError):  # a rare level may look constant among these
            return _scaled(draft, some)
    return _scaled(draft, study)


def _some(spec: ModelSpec, study: Study) -> Study:
    visits = sum(  # each costs about the square of its predictors
        len(marker.visits.time) * len(spec.markers[name].predictors) ** 2
        for name, marker in study.markers.items()
    )
    count = min(_ENOUGH_SUBJECTS, max(100, len(study) * _ENOUGH_VISITS // max(visits, 1)))
    if count >= len(study):
        return study
    return study.of(np.sort(np.random.default_rng(0).choice(len(study), count, replace=False)))


def pilot_for(frozen: FrozenModel, study: Study) -> Pilot:
    return fit_pilot(frozen, _some(frozen.spec, study))


def _scaled(draft: FrozenModel, study: Study) -> tuple[FrozenModel, Pilot]:
    draft = draft.with_constants(markers={m.name: _scale_marker(m, study) for m in draft.markers})
    draft = draft.with_constants(markers={m.name: _located(draft, m, study) for m in draft.markers})
    pilot = fit_pilot(draft, study)
    events = dict(zip(draft.spec.events, scale_hazards(draft, study, pilot), strict=True))
    frozen = FrozenModel(draft.spec, replace(draft.constants, events=events))
    _ = frozen.form  # which refuses a prior that fits no term
    return frozen, pilot


def with_constants(spec: ModelSpec, study: Study, constants: Mapping[str, Any]) -> FrozenModel:
    """Another fit's levels, knots and priors, for these data."""
    try:
        own = Constants.from_dict(constants)
        if own.model != _description(spec):
            raise InputError(
                "The constants are of a model with other formulas, baselines, knots, scaling or "
                "origin."
            )
        if spec.events and study.records.entry.min() < own.origin:
            raise InputError(f"Some subjects enter before the constants' origin, {own.origin:g}.")
        frozen = FrozenModel(spec, own).with_constants(
            changing=changing_columns(spec, study),
            end=float(study.records.upper.max()),
            centres=_centres(spec, study),
            function_values=function_values(spec),
            profile=own.profile or profile_of(spec, study),
        )
        _ = frozen.form
    except (KeyError, TypeError, AttributeError):
        raise InputError("'constants' must come from fit.constants or model.constants().") from None
    return frozen


def unscaled(spec: ModelSpec, study: Study, levels: Mapping[str, list[str]]) -> FrozenModel:
    """For a study with no outcomes yet. Its default priors mean nothing."""
    for name, event in spec.events.items():
        for node in (node for factor in event.factors for node in factor.walk()):
            learned = node.calls(FACTOR, *BASES) or is_learned(node, spec.functions)
            if learned and set(columns_in(node)) & set(spec.from_history):
                raise InputError(
                    f"The levels, knots or scale of '{node.text}' come from data. Give "
                    "constants=fit.constants, or write it with comparisons or pmin()."
                )
        listed = event.baseline == "piecewise" and isinstance(event.knots, Sequence)
        if event.smooths or (event.baseline in ("piecewise", "pspline") and not listed):
            raise InputError(
                f"The spline or the knots of '{name}' are placed by data. Give "
                "constants=fit.constants, or simulate from a Weibull, an exponential, or a "
                "piecewise baseline with its knots listed."
            )
    frozen = replace(_draft(spec, study, levels), draft=False)
    for marker in frozen.markers:
        if marker.family.ordered and len(marker.constants.levels) < 2:
            raise InputError(
                f"The ordinal marker '{marker.name}' needs its cutpoints, named as in "
                "cutpoint[1|2]."
            )
    return frozen


def _description(spec: ModelSpec) -> str:
    """Everything in a model that its constants depend on."""
    markers: list[list[Any]] = [
        [name, m.formula, m.family, m.sigma, dict(m.scaling)] for name, m in spec.markers.items()
    ]
    events: list[list[Any]] = [
        [name, e.formula, e.baseline, e.knots, dict(e.scaling)] for name, e in spec.events.items()
    ]
    for row, e in zip(events, spec.events.values(), strict=True):
        row += [e.transition, e.recurrent, e.clock] * spec.has_history
        row += [dict(e.parameters)] * bool(e.parameters)
    for row, m in zip(markers, spec.markers.values(), strict=True):
        row += [dict(m.parameters), m.zero] * bool(m.parameters or m.zero)
    return json.dumps([markers, events, spec.origin], default=float)


def _draft(spec: ModelSpec, study: Study, levels: Mapping[str, list[str]]) -> FrozenModel:
    """With levels, knots and baselines, but no scales."""
    origin = default_origin(study.records) if spec.origin is None else float(spec.origin)
    study = capped(study, highest := highest_counts(spec, study))
    constants = Constants(
        model=_description(spec),
        origin=origin,
        end=float(study.records.upper.max()),
        changing=changing_columns(spec, study),
        profile=profile_of(spec, study),
        markers={name: marker_constants(spec, name, study, levels[name]) for name in spec.markers},
        events={name: hazard_constants(spec, name, study, origin) for name in spec.events},
        centres=_centres(spec, study),
        highest_counts=highest,
        function_values=function_values(spec),
    )
    return FrozenModel(spec, constants, draft=True)


def _centres(spec: ModelSpec, study: Study) -> list[str]:
    """Shorter names first, so that whole numbers are in numerical order."""
    names = set(study.covariates.fixed[spec.centre]) if spec.centre else set()
    return sorted(names, key=lambda name: (len(name) * name.isdecimal(), name))


def changing_columns(spec: ModelSpec, study: Study) -> dict[str, list[str]]:
    by_marker = {name: sorted(marker.covariates.paths) for name, marker in study.markers.items()}
    return by_marker | {name: sorted(study.covariates.paths) for name in spec.events}


def _scale_marker(marker: FrozenMarker, study: Study) -> MarkerConstants:
    visits, where = study.markers[marker.name].visits, f"the marker '{marker.name}'"
    if not len(visits.time):
        raise InputError(f"The marker '{marker.name}' has no measurement.")
    rough = marker.rough(marker.observed(visits, study.ids))
    scaling: dict[str, list[float]] = {}
    random_scaling: dict[str, list[float]] = {}
    for p in marker.predictors.values():
        scaling |= learn_scaling(
            p.fixed, p.matrix(p.fixed, visits, study.ids), () in p.spec.fixed, where
        )
        random_scaling |= scale_effects(p, p.matrix(p.varying, visits, study.ids), where)
    size = max(marker.family.link.least_scale, float(rough.std()))

    def values_of(piece: Piece) -> np.ndarray:
        lookup = visits.columns.__getitem__
        return np.asarray(marker.coding.matrix([(piece,)], lookup, len(visits.time))[0])

    for name, p in marker.predictors.items():
        narrow_indicators(
            scaling, p.fixed, values_of, visits.subject, _step_width(marker, name, size)
        )
    scaling["(response)"] = [0.0 if marker.family.ordered else float(rough.mean()), size]
    override(scaling, marker.spec.scaling, marker.name)
    response = scaling.pop("(response)")[:2]
    return replace(
        marker.constants,
        scaling=scaling,
        random_scaling=random_scaling,
        response=response,
        typical=from_roles(marker, visits, rough),
    )


def _step_width(marker: FrozenMarker, predictor: str, size: float) -> StepWidth:
    """`size` is the response's, on the scale of the link."""
    if predictor == ZERO.predictor:
        return of_a_log_ratio(marker.typical(predictor)[1])
    return of_a_log_ratio(size) if predictor == MAIN and marker.family.discrete else OF_A_MEAN


def _located(draft: FrozenModel, marker: FrozenMarker, study: Study) -> MarkerConstants:
    """With the centres and scales that no named curve gives."""
    known = marker.constants.typical
    if len(known) == len(marker.spec.parameters):
        return marker.constants
    return replace(marker.constants, typical=Pooled(draft, marker, study).typical() | known)
