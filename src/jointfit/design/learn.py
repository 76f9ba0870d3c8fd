"""Fix every constant of a model (levels, knots, centres, scales) from the training data."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from jointfit.catalog.families import FAMILIES
from jointfit.catalog.functions import FACTOR
from jointfit.data.guards.clock import line_between
from jointfit.data.profile import profile_of
from jointfit.data.study import RESPONSE, Study
from jointfit.design.bases import MAX_BASIS, are_apart
from jointfit.design.coding import MAX_COLUMNS, Coding, ordered_levels
from jointfit.design.design import Design, Terms
from jointfit.design.hazard_scaling import Trajectories, scale_hazard
from jointfit.design.hazards import HazardDesign
from jointfit.design.markers import MarkerDesign
from jointfit.design.pilot import Pilot, fit_pilot
from jointfit.design.scaling import learn_scaling, override
from jointfit.errors import InputError, listing
from jointfit.spec.expression import columns_in, is_text, reads_marker
from jointfit.spec.model import ModelSpec


def learn(
    spec: ModelSpec, study: Study, constants: Mapping[str, Any] | None = None
) -> tuple[Design, Pilot]:
    """`constants`, if given, are another design's, and are used in place of the data's own."""
    if constants is not None:
        design = with_constants(spec, study, constants)
        return design, fit_pilot(design.markers, design.blocks, study)
    terms = _coded(
        spec, study, {name: _response_levels(spec, name, study) for name in spec.markers}
    )
    for marker in terms.markers:
        _scale_marker(marker, study)
    pilot = fit_pilot(terms.markers, terms.blocks, study)
    for k, hazard in enumerate(terms.hazards):
        _learn_baseline(hazard, study, study.records.cause == k, terms)
    sample = Trajectories(terms, study, pilot)
    for k, hazard in enumerate(terms.hazards):
        scale_hazard(hazard, k, sample)
    return Design(spec, terms.constants), pilot


def with_constants(spec: ModelSpec, study: Study, constants: Mapping[str, Any]) -> Design:
    """Another design's levels, knots and priors, for these data."""
    try:
        own = deepcopy(dict(constants))
        own |= {"changing": changing_columns(spec, study), "end": float(study.records.upper.max())}
        own["profile"] = own.get("profile") or profile_of(spec, study)
        if own["model"] != _description(spec):
            raise InputError(
                "The constants are of a model with other formulas, baselines, knots, scaling or "
                "origin."
            )
        if study.records.entry.min() < own["origin"]:
            raise InputError(
                f"Some subjects enter before the constants' origin, {own['origin']:g}."
            )
        return Design(spec, own)
    except (KeyError, TypeError):
        raise InputError("'constants' must come from fit.constants or model.constants().") from None


def unscaled(spec: ModelSpec, study: Study, levels: Mapping[str, list[str]]) -> Design:
    """A design for a study with no outcomes yet. Its default priors mean nothing."""
    terms = _coded(spec, study, levels)
    for marker in terms.markers:
        neutral = {c.name: [0.0, 1.0, 1.0] for c in marker.fixed + marker.random + marker.scale}
        marker.constants |= dict.fromkeys(("scaling", "scale_scaling", "random_scaling"), neutral)
        marker.constants["response"] = [0.0, 1.0]
        if marker.family.ordered and len(marker.constants["levels"]) < 2:
            raise InputError(
                f"The ordinal marker '{marker.name}' needs its cutpoints, named as in "
                "cutpoint[1|2]."
            )
    for hazard in terms.hazards:
        event = hazard.event
        fixed_knots = event.baseline == "piecewise" and isinstance(event.knots, Sequence)
        if event.smooths or (hazard.baseline.has_knots and not fixed_knots):
            raise InputError(
                f"The spline or the knots of '{hazard.name}' are placed by data. Give "
                "constants=fit.constants, or simulate from a Weibull, an exponential, or a "
                "piecewise baseline with its knots listed."
            )
        _learn_baseline(hazard, study, np.ones(len(study), bool), terms)
        hazard.constants["scaling"] = {c.name: [0.0, 1.0, 1.0] for c in hazard.columns}
    return Design(spec, terms.constants)


def _description(spec: ModelSpec) -> str:
    """Everything in a model that its constants depend on."""
    markers = [
        [name, m.formula, m.family, m.sigma, dict(m.scaling)] for name, m in spec.markers.items()
    ]
    events = [
        [name, e.formula, e.baseline, e.knots, dict(e.scaling)] for name, e in spec.events.items()
    ]
    return json.dumps([markers, events, spec.origin], default=float)


def _coded(spec: ModelSpec, study: Study, levels: Mapping[str, list[str]]) -> Terms:
    origin = float(study.records.entry.min() if spec.origin is None else spec.origin)
    constants = {
        "model": _description(spec),
        "origin": origin,
        "profile": profile_of(spec, study),
        "end": float(study.records.upper.max()),
        "changing": changing_columns(spec, study),
        "markers": {
            name: {"factors": _marker_factors(spec, name, study), "levels": levels[name]}
            for name in spec.markers
        },
        "events": {name: _hazard_coding(spec, name, study, origin) for name in spec.events},
    }
    return Terms(spec, constants)


def changing_columns(spec: ModelSpec, study: Study) -> dict[str, list[str]]:
    by_marker = {name: sorted(marker.covariates.paths) for name, marker in study.markers.items()}
    return by_marker | {name: sorted(study.covariates.paths) for name in spec.events}


def _marker_factors(spec: ModelSpec, name: str, study: Study) -> dict[str, Any]:
    marker, visits = spec.markers[name], study.markers[name].visits
    coding = Coding({}, spec.functions)
    for factor in marker.term_factors:
        if factor.calls(FACTOR) and factor.args[0].key == spec.time and spec.reads_curve(name):
            raise InputError(
                f"'{factor.text}' gives '{name}' a mean at each visit, but the hazard reads it "
                f"between visits too. For a line between the visits' means, write "
                f"{line_between(spec.time, visits.time)}."
            )
        coding.learn(factor, visits.columns.__getitem__, study.levels)
    return coding.states


def _response_levels(spec: ModelSpec, name: str, study: Study) -> list[str]:
    marker, y = spec.markers[name], study.markers[name].visits.columns[RESPONSE]
    if (y == y[0]).all():
        raise InputError(f"The response '{marker.response.text}' is constant: it is always {y[0]}.")
    if FAMILIES[marker.family].ordered:
        declared = study.levels.get(marker.response.key)
        levels = ordered_levels(y, declared)
        if (is_text(y) and not declared) or len(levels) > MAX_BASIS:
            raise InputError(
                f"The ordinal marker '{name}' has the levels {listing(levels)}. It takes up to "
                f"{MAX_BASIS}, in a known order: code them as numbers, or as an ordered "
                "categorical."
            )
        return levels
    return []


def _hazard_coding(spec: ModelSpec, name: str, study: Study, origin: float) -> dict[str, Any]:
    event, records, paths = spec.events[name], study.records, study.covariates.paths
    coding = Coding({}, spec.functions)
    for node in event.strata:
        if set(columns_in(node)) & set(paths):
            raise InputError(
                f"Strata that change with time, as '{node.text}' does, are not supported."
            )
    struck = np.flatnonzero(records.cause == list(spec.events).index(name))
    for factor in dict.fromkeys(f for term in event.terms for f in term if not reads_marker(f)):
        subject, t = np.arange(len(study)), records.upper
        if columns_in(factor) == [spec.time]:  # knots in time go where the events are
            ends = [origin + 1e-9 * (t.max() - origin), t.max()]
            subject, t = np.append(struck, [0, 0]), np.append(t[struck], ends)
        for path in (paths[column] for column in columns_in(factor) if column in paths):
            subject, t = (
                np.append(subject, path.subject),
                np.append(t, np.nextafter(path.time, np.inf)),
            )

        def lookup(column: str, subject: np.ndarray = subject, t: np.ndarray = t) -> np.ndarray:
            return t if column == spec.time else study.covariates.at(column, subject, t)

        coding.learn(factor, lookup, study.levels)
    return {"factors": coding.states, "strata": [], "smooths": {}}


def _scale_marker(marker: MarkerDesign, study: Study) -> None:
    at = marker.at_visits(study.markers[marker.name].visits, study.ids)
    family, constants, where = marker.family, marker.constants, f"the marker '{marker.name}'"
    rough = family.link(at.y, at.known) - at.offset
    spread = max(family.spread or 0.0, float(rough.std()))
    scaling = learn_scaling(marker.fixed, at.fixed, () in marker.marker.fixed, where)
    scaling["(response)"] = [0.0 if family.ordered else float(rough.mean()), spread]
    override(scaling, marker.marker.scaling, marker.name)
    constants["response"] = scaling.pop("(response)")[:2]
    constants["scaling"] = scaling
    constants["scale_scaling"] = learn_scaling(
        marker.scale, at.scale, True, f"the sigma of {where}"
    )
    where = f"the random effects of {where}"
    learn_scaling(marker.random, at.random, any(not c.pieces for c in marker.random), where)
    constants["random_scaling"], start = {}, 0
    for size in marker.block_sizes:
        columns, matrix = marker.random[start : start + size], at.random[start : start + size]
        constants["random_scaling"] |= learn_scaling(columns, matrix, not columns[0].pieces, where)
        start += size


def _learn_baseline(hazard: HazardDesign, study: Study, struck: np.ndarray, terms: Terms) -> None:
    records, constants, knots = study.records, hazard.constants, hazard.event.knots
    if isinstance(knots, Sequence) and not are_apart([terms.origin, *knots, terms.end]):
        raise InputError(
            f"The knots of '{hazard.name}' must lie apart, strictly between {terms.origin:g} and "
            f"{terms.end:g}."
        )
    times = (records.exit[struck] + records.upper[struck]) / 2
    constants["baseline"] = hazard.baseline.learn(times, terms.origin, terms.end, knots)
    constants["follow_up"] = float(np.mean(records.upper - records.entry))
    constants["events"] = [int(struck.sum())]
    if hazard.event.strata:
        stratum = hazard.stratum_labels(study.covariates.fixed.__getitem__)
        constants["strata"] = ordered_levels(stratum, None)
        if (
            len(constants["strata"])
            * (1 + len(hazard.baseline.coefficients(constants["baseline"])))
            > MAX_COLUMNS
        ):
            raise InputError(
                f"The strata of '{hazard.name}' need over {MAX_COLUMNS} baseline parameters. Use "
                "fewer."
            )
        constants["events"] = [
            int((stratum[struck] == level).sum()) for level in constants["strata"]
        ]
