"""Kaplan-Meier and its relatives, with delayed entry."""

import numpy as np

from jointfit.data.episodes import observed_episodes
from jointfit.data.paths import STATE, past_of, state_path
from jointfit.data.study import NO_EVENT, Study
from jointfit.spec.model import ModelSpec
from jointfit.spec.states import STAYS


def risk_table(
    entry: np.ndarray, exit_time: np.ndarray, has_event: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct event times, the events at each, and the number at risk then."""
    times, events = np.unique(exit_time[has_event], return_counts=True)
    return (
        times,
        events,
        np.searchsorted(np.sort(entry), times) - np.searchsorted(np.sort(exit_time), times),
    )


def kaplan_meier(
    entry: np.ndarray, exit_time: np.ndarray, has_event: np.ndarray, at: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Survival at the times `at`, and Greenwood's variance."""
    times, events, at_risk = risk_table(entry, exit_time, has_event)
    passed = np.searchsorted(times, at, side="right")
    survival = np.append(1, np.cumprod(1 - events / at_risk))[passed]
    spread = np.append(0, np.cumsum(events / (at_risk * np.maximum(at_risk - events, 1.0))))[passed]
    return survival, survival**2 * spread


def nelson_aalen(
    entry: np.ndarray, exit_time: np.ndarray, has_event: np.ndarray, at: np.ndarray
) -> np.ndarray:
    times, events, at_risk = risk_table(entry, exit_time, has_event)
    return np.asarray(
        np.append(0, np.cumsum(events / at_risk))[np.searchsorted(times, at, "right")]
    )


def mean_count(spec: ModelSpec, study: Study, name: str, at: np.ndarray) -> np.ndarray:
    """Of a recurrent event, which ends with follow-up (Ghosh and Lin 2000)."""
    (_, start, stop), has_event = observed_episodes(spec, study, name)
    (times, events, at_risk), records = risk_table(start, stop, has_event), study.records
    real = np.array([event.role == "event" for event in spec.events.values()])
    ended = (records.cause != NO_EVENT) & real[records.cause]
    alive = kaplan_meier(records.entry, records.exit, ended, np.nextafter(times, 0))[0]
    return np.asarray(
        np.append(0, np.cumsum(alive * events / at_risk))[np.searchsorted(times, at, "right")]
    )


def aalen_johansen(spec: ModelSpec, study: Study, at: np.ndarray) -> np.ndarray:
    """The share in each state, as [time, state]."""
    states, path, events = spec.states, state_path(spec, study), study.events
    target = np.array(states.targets)[events.columns["hazard"]]
    moved = (target != STAYS) & (target < states.real)
    events, target = events.where(moved), target[moved]
    source, (times, moment) = (
        path.at(STATE, events.subject, events.time),
        np.unique(events.time, return_inverse=True),
    )
    steps = np.zeros((len(times) + 1, states.real, states.real))
    np.add.at(steps, (moment + 1, source, target), 1)
    left = path.ends(study.records.exit)
    for state in states.transient:
        here = path.columns[STATE] == state
        count = np.searchsorted(np.sort(path.time[here]), times) - np.searchsorted(
            np.sort(left[here]), times
        )
        steps[1:, state] /= np.maximum(count, 1)[:, None]
    steps += np.eye(states.real) * (1 - steps.sum(2, keepdims=True))
    for shift in 2 ** np.arange(len(times).bit_length()):  # all the running products
        steps[shift:] = steps[:-shift] @ steps[shift:]
    first = np.bincount(past_of(study).initial, minlength=states.real) / len(study)
    return np.asarray(first @ steps[np.searchsorted(times, at, "right")])
