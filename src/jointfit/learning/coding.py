"""Levels, knots and baselines: the constants that give coefficients their meaning."""

from collections.abc import Sequence

import numpy as np

from jointfit.catalog.baselines import BASELINES
from jointfit.catalog.families import FAMILIES
from jointfit.catalog.functions import FACTOR
from jointfit.catalog.splines import rounded
from jointfit.data.episodes import Intervals, observed_episodes, on_own_clock
from jointfit.data.guards.clock import line_between
from jointfit.data.study import RESPONSE, Study
from jointfit.errors import InputError, listing
from jointfit.spec.expression import columns_in, is_text, reads_marker
from jointfit.spec.model import ModelSpec
from jointfit.structure.constants import HazardConstants, MarkerConstants
from jointfit.structure.predictors import stratum_labels
from jointfit.terms.bases import MAX_BASIS, are_apart
from jointfit.terms.coding import MAX_COLUMNS, Coding, ordered_levels


def marker_constants(
    spec: ModelSpec, name: str, study: Study, levels: list[str]
) -> MarkerConstants:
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
    return MarkerConstants(coding.states, levels=levels)


def response_levels(spec: ModelSpec, name: str, study: Study) -> list[str]:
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


def require_fixed_strata(spec: ModelSpec, study: Study) -> None:
    for node in (node for event in spec.events.values() for node in event.strata):
        if set(columns_in(node)) & set(study.covariates.paths):
            raise InputError(
                f"Strata that change with time, as '{node.text}' does, are not supported."
            )


def hazard_constants(spec: ModelSpec, name: str, study: Study, origin: float) -> HazardConstants:
    event, records = spec.events[name], study.records
    if len(study.events.time):
        at_risk, has_event = observed_episodes(spec, study, name)
    else:  # a planned study, whose ends of follow-up stand in for its events
        at_risk, has_event = (
            Intervals.of_everyone(records.entry, records.upper),
            np.ones(len(study), bool),
        )
    cases = at_risk.where(has_event)
    coding = _hazard_coding(spec, name, study, origin, at_risk, cases)
    own, end, longest = on_own_clock(spec, study, name, at_risk, origin), records.upper.max(), None
    if event.resets:  # rounded, since it is one subject's own
        origin, end = 0.0, own.stop.max()
        longest = float(rounded(end, end, np.ceil))
    if isinstance(event.knots, Sequence) and not are_apart([origin, *event.knots, end]):
        raise InputError(
            f"The knots of '{name}' must lie apart, strictly between {origin:g} and {end:g}."
        )
    # An interval-censored event counts as at its middle.
    times = own.stop[has_event] - (records.upper - records.exit)[cases.subject] / 2
    baseline = BASELINES[event.baseline]
    state, strata, events = baseline.learn(times, origin, float(end), event.knots), [], [len(times)]
    if event.strata:
        require_fixed_strata(spec, study)
        stratum = stratum_labels(event.strata, coding, study.covariates.fixed.__getitem__)
        strata = ordered_levels(stratum, None)
        if len(strata) * (1 + len(baseline.coefficients(state))) > MAX_COLUMNS:
            raise InputError(
                f"The strata of '{name}' need over {MAX_COLUMNS} baseline parameters. Use fewer."
            )
        events = [int((stratum[cases.subject] == level).sum()) for level in strata]
    follow_up = float(np.mean(at_risk.stop - at_risk.start))
    return HazardConstants(
        coding.states,
        strata=strata,
        baseline=state,
        follow_up=follow_up,
        events=events,
        longest=longest,
        in_baseline=[
            factor.key
            for factor in event.factors
            if set(columns_in(factor)) - set(spec.timed) == {spec.time} and not reads_marker(factor)
        ],
    )


def _points_at_risk(study: Study, column: str, at_risk: Intervals) -> tuple[np.ndarray, np.ndarray]:
    """The subjects and times from which a term in time_of() learns its knots and levels: the ends
    of the stretches at risk, and the one start that comes soonest after the event."""
    starts = at_risk.start + 1e-9 * (at_risk.stop - at_risk.start)
    soonest = np.argsort(starts - study.covariates.at(column, at_risk.subject, starts))[:1]
    subject = np.append(at_risk.subject, at_risk.subject[soonest])
    return subject, np.append(at_risk.stop, starts[soonest])


def _hazard_coding(
    spec: ModelSpec, name: str, study: Study, origin: float, at_risk: Intervals, cases: Intervals
) -> Coding:
    event, records, paths = spec.events[name], study.records, study.covariates.paths
    coding = Coding({}, spec.functions)
    for factor in (
        f for own in event.predictors.values() for f in own.factors if not reads_marker(f)
    ):
        subject, t = np.arange(len(study)), records.upper
        if columns_in(factor) == [spec.time]:  # knots in time go where the events are
            ends = [origin + 1e-9 * (t.max() - origin), t.max()]
            subject, t = np.append(cases.subject, [0, 0]), np.append(cases.stop, ends)
        for path in (paths[column] for column in columns_in(factor) if column in paths):
            subject, t = (
                np.append(subject, path.subject),
                np.append(t, np.nextafter(path.time, np.inf)),
            )
        for column in (column for column in columns_in(factor) if column in spec.timed):
            subject, t = _points_at_risk(study, column, at_risk)

        def lookup(column: str, subject: np.ndarray = subject, t: np.ndarray = t) -> np.ndarray:
            return t if column == spec.time else study.covariates.at(column, subject, t)

        coding.learn(factor, lookup, study.levels)
    return coding
