"""Kaplan-Meier and its relatives, with delayed entry."""

import numpy as np

from jointfit.data.episodes import observed_episodes
from jointfit.data.paths import STATE, past_of, state_path
from jointfit.data.study import Study
from jointfit.spec.model import ModelSpec
from jointfit.spec.states import STAYS


def number_at_risk(entry: np.ndarray, exit_time: np.ndarray, at: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(entry), at) - np.searchsorted(np.sort(exit_time), at)


def risk_table(
    entry: np.ndarray, exit_time: np.ndarray, has_event: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct event times, the events at each, and the number at risk then."""
    times, events = np.unique(exit_time[has_event], return_counts=True)
    return times, events, number_at_risk(entry, exit_time, times)


def kaplan_meier(
    entry: np.ndarray, exit_time: np.ndarray, has_event: np.ndarray, at: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Survival at the times `at`, and Greenwood's variance."""
    times, events, at_risk = risk_table(entry, exit_time, has_event)
    passed = np.searchsorted(times, at, side="right")
    survival = np.append(1, np.cumprod(1 - events / at_risk))[passed]
    spread = np.append(0, np.cumsum(events / (at_risk * np.maximum(at_risk - events, 1.0))))[passed]
    return survival, survival**2 * spread


def log_rank(
    entry: np.ndarray, exit_time: np.ndarray, has_event: np.ndarray, group: np.ndarray
) -> float:
    """The z statistic, which is positive if the group has more events than expected."""
    times, events, at_risk = risk_table(entry, exit_time, has_event)
    share = number_at_risk(entry[group], exit_time[group], times) / at_risk
    variance = events * share * (1 - share) * (at_risk - events) / np.maximum(at_risk - 1, 1)
    return float((has_event[group].sum() - events @ share) / np.sqrt(variance.sum() or np.inf))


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
    ended = spec.states.ended(records.cause)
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
        count = number_at_risk(path.time[here], left[here], times)
        steps[1:, state] /= np.maximum(count, 1)[:, None]
    steps += np.eye(states.real) * (1 - steps.sum(2, keepdims=True))
    for shift in 2 ** np.arange(len(times).bit_length()):  # all the running products
        steps[shift:] = steps[:-shift] @ steps[shift:]
    first = np.bincount(past_of(study).initial, minlength=states.real) / len(study)
    return np.asarray(first @ steps[np.searchsorted(times, at, "right")])
