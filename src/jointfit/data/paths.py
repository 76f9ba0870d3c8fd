"""What a subject's events make of time: their state, their counts, and each hazard's clock."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jointfit.data.study import Past, Rows, Study
from jointfit.spec.model import ModelSpec
from jointfit.spec.states import ANY, STAYS

STATE, ZERO = "state", "zero"
_JUST_AFTER_ZERO = 1e-30  # before any time at which a hazard is evaluated, yet with a finite log


def _path(study: Study, name: str, first: np.ndarray, changes: Rows, values: np.ndarray) -> Rows:
    start = Rows(np.arange(len(study)), study.records.entry, {name: first})
    return start.plus(changes._replace(columns={name: values}))


def past_of(study: Study) -> Past:
    return study.past or Past.uneventful(np.zeros(len(study), int))


def transitions(spec: ModelSpec, study: Study) -> Rows:
    """Those into transient states, each with its STATE."""
    events = past_of(study).events
    target = np.array(spec.states.targets, int)[events.columns["hazard"]]
    return events._replace(columns={STATE: target}).where(target != STAYS)


def state_path(spec: ModelSpec, study: Study) -> Rows:
    moves = transitions(spec, study)
    return _path(study, STATE, past_of(study).initial, moves, moves.columns[STATE])


def state_after(spec: ModelSpec, study: Study, t: np.ndarray) -> np.ndarray:
    return state_path(spec, study).at(STATE, np.arange(len(study)), np.nextafter(t, np.inf))


def gaps_of(study: Study, hazard: int) -> Rows:
    gaps = past_of(study).gaps
    return gaps.where(gaps.columns["hazard"] == hazard)


def in_gap(gaps: Rows, subject: np.ndarray, t: np.ndarray) -> np.ndarray:
    stops, keys = np.sort(gaps.subject + 1j * gaps.columns["stop"]), subject + 1j * t
    return np.asarray(np.searchsorted(gaps.keys, keys) > np.searchsorted(stops, keys))


def at_risk_again(study: Study, hazard: int) -> tuple[Rows, np.ndarray]:
    """A recurrent hazard's events, and the end of any gap that starts with each."""
    events, gaps = study.events_of(hazard), gaps_of(study, hazard)
    following = np.searchsorted(gaps.keys, events.keys)
    is_own = np.append(gaps.keys, -1)[following] == events.keys
    return events, np.where(is_own, np.append(gaps.columns["stop"], 0)[following], events.time)


def clock_path(spec: ModelSpec, study: Study, name: str, origin: float) -> Rows:
    """The ZERO of a reset clock. The initial state is taken to have held since the origin."""
    if spec.events[name].recurrent:
        own = at_risk_again(study, list(spec.events).index(name))
        return _path(study, ZERO, study.records.entry, *own)
    moves = transitions(spec, study)
    return _path(study, ZERO, np.full(len(study), origin), moves, moves.time)


def with_past(spec: ModelSpec, study: Study, past: Past) -> Study:
    """And with the covariates that previous() and time_of() stand for."""
    paths = {}
    for column, hazard in spec.counted.items():
        own = past.events.where(past.events.columns["hazard"] == hazard)
        rank = np.arange(len(own.time)) - np.searchsorted(own.subject, own.subject)
        paths[column] = _path(study, column, np.zeros(len(study)), own, rank + 1.0)
    for column, hazard in spec.timed.items():
        events = past.events.where(past.events.columns["hazard"] == hazard)
        before_any = _time_before_any(spec, column, past.initial)
        paths[column] = _path(study, column, before_any, events, events.time)
    return replace(study.with_paths(paths), past=past)


def read_before_event(spec: ModelSpec, column: str, initial: np.ndarray) -> np.ndarray:
    """By subject: whether a hazard can read this time_of() before they have had its event."""
    readers = [k for k, event in enumerate(spec.events.values()) if column in event.columns]
    states = [state for k in readers for state in spec.states.leading_to(k, [spec.timed[column]])]
    return np.isin(initial, states)


def began_after(spec: ModelSpec, study: Study, column: str) -> np.ndarray:
    """By subject: whether they entered with this time_of()'s transition behind them, at a time
    that is not known, and a hazard reads it."""
    states, hazard, initial = spec.states, spec.timed[column], past_of(study).initial
    if states.targets[hazard] == STAYS:
        return np.zeros(len(study), bool)
    behind = (initial == states.targets[hazard]) | ~states.can_happen(initial)[hazard]
    return np.asarray(behind & read_before_event(spec, column, initial))


def entered_mid_stay(spec: ModelSpec, study: Study, name: str, origin: float) -> np.ndarray:
    """By subject: whether they entered late, in a state that others are seen to come to, and this
    transition's clock runs from a start of that stay which is not known."""
    source = spec.states.sources[list(spec.events).index(name)]
    has_clock = spec.events[name].resets and source != ANY and source in spec.states.targets
    return np.asarray(
        has_clock & (past_of(study).initial == source) & (study.records.entry > origin)
    )


def _time_before_any(spec: ModelSpec, column: str, initial: np.ndarray) -> np.ndarray:
    """Before any such event, time_of() is the origin.

    Hazards are also evaluated, with no weight, for subjects who are not at risk of them. Where the
    origin could matter only there, a time just after it keeps log(time_of(event)) finite.
    """
    origin = spec.origin or 0.0
    just_after = max(float(np.nextafter(origin, np.inf)), _JUST_AFTER_ZERO)
    return np.where(read_before_event(spec, column, initial), origin, just_after)


def highest_counts(spec: ModelSpec, study: Study) -> dict[str, int]:
    """Of each previous(), while anyone was still followed."""
    found = {}
    for column in spec.counted if len(study.events.time) else ():
        path = study.covariates.paths[column]
        followed = path.time < study.records.exit[path.subject]
        found[column] = int(path.columns[column][followed].max(initial=0))
    return found


def capped(study: Study, highest: Mapping[str, int]) -> Study:
    """A hazard that grew with every event would explode, so counts stop where the study's did."""
    paths = study.covariates.paths
    return study.with_paths(
        {
            column: paths[column]._replace(
                columns={column: np.minimum(paths[column].columns[column], most)}
            )
            for column, most in highest.items()
            if column in paths
        }
    )
