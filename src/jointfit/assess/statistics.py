"""The statistics that a posterior predictive check takes of a study and of each replicate.

One that has no value, such as the mean of an empty window of time, is NaN. Callers silence
NumPy's floating-point errors for that reason.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jointfit.catalog.family import LOG, Family
from jointfit.data.episodes import observed_episodes
from jointfit.data.nonparametric import (
    aalen_johansen,
    kaplan_meier,
    mean_count,
    nelson_aalen,
    number_at_risk,
)
from jointfit.data.study import NO_EVENT, RESPONSE, Records, Rows, Study
from jointfit.data.turnbull import turnbull
from jointfit.spec.model import ModelSpec

_WINDOWS = 6  # show a bend in a marker's mean, and each still holds many visits


class Statistic(NamedTuple):
    """One number, or a curve with a value at each of some times."""

    name: str
    submodel: str
    values: np.ndarray | float
    times: np.ndarray | float = np.nan


def of_histories(spec: ModelSpec, study: Study, grid: np.ndarray) -> Iterator[Statistic]:
    """Of transitions and recurrent events."""
    for name, event in spec.events.items():
        (subject, start, stop), has_event = observed_episodes(spec, study, name)
        yield Statistic("events", name, has_event.sum())
        if event.recurrent:
            counts = np.bincount(subject[has_event], minlength=len(study))
            yield Statistic("SD of events per subject", name, counts.std())
            yield Statistic(
                "mean cumulative count", name, mean_count(spec, study, name, grid), grid
            )
        else:
            yield Statistic("Nelson-Aalen", name, nelson_aalen(start, stop, has_event, grid), grid)
    if spec.states.real > 1:
        occupation = aalen_johansen(spec, study, grid).T
        for name, shares in zip(spec.states.names, occupation, strict=False):
            yield Statistic("state occupation", name, shares, grid)


def of_first_events(
    spec: ModelSpec, records: Records, inspected: Records | None, grid: np.ndarray
) -> Iterator[Statistic]:
    """The `records` have exact times. Under interval censoring, `inspected` has the intervals."""
    for k, name in enumerate(spec.events):
        has_event = records.cause == k
        yield Statistic("events", name, has_event.sum())
        if inspected is None:
            curve, _ = kaplan_meier(records.entry, records.exit, has_event, grid)
            yield Statistic("Kaplan-Meier", name, curve, grid)
        else:
            curve = turnbull(records.entry, inspected.exit, inspected.upper, has_event, grid)
            yield Statistic("Turnbull", name, curve, grid)


def of_follow_up(records: Records, grid: np.ndarray) -> Iterator[Statistic]:
    censored_at = np.sort(records.exit[records.cause == NO_EVENT])
    censored_by = np.searchsorted(censored_at, grid, side="right")
    yield Statistic("censored", "follow-up", len(censored_at))
    yield Statistic("mean follow-up", "follow-up", np.mean(records.exit - records.entry))
    yield Statistic("at risk", "follow-up", number_at_risk(records.entry, records.exit, grid), grid)
    yield Statistic("censored by then", "follow-up", censored_by, grid)


class Windows(NamedTuple):
    """Stretches of time, each with about as many of the observed visits."""

    edges: np.ndarray  # between them
    times: np.ndarray  # the mean time of each one's observed visits

    @classmethod
    def of(cls, times: np.ndarray) -> "Windows":
        edges = np.unique(np.quantile(times, np.arange(1, _WINDOWS) / _WINDOWS, method="lower"))
        edges = edges[edges < times.max()]
        window = np.searchsorted(edges, times)
        return cls(edges, np.bincount(window, times) / np.bincount(window))

    def means_and_sds(self, times: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # With so few edges, counting those passed is many times quicker than a binary search.
        window = (times > self.edges[:, None]).sum(0, dtype=np.int8).astype(np.intp)
        counts = np.bincount(window, minlength=len(self.times))
        means = np.bincount(window, y, len(self.times)) / counts
        squares = np.bincount(window, (y - means[window]) ** 2, len(self.times))
        return means, np.sqrt(squares / np.maximum(counts - 1, 0))


def _mean(x: np.ndarray) -> float:
    """Unlike np.mean, it is NaN without a warning when there are no values."""
    return x.mean() if len(x) else np.nan


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    x = x - _mean(x)
    y = y - _mean(y)
    return np.clip((x * y).sum() / np.sqrt((x * x).sum()) / np.sqrt((y * y).sum()), -1, 1)


def of_marker(
    name: str, family: Family, visits: Rows, members: np.ndarray, windows: Windows
) -> Iterator[Statistic]:
    """Among the subjects who are `members`."""
    if not members.all():
        visits = visits.where(members[visits.subject])
    y = visits.columns[RESPONSE]
    counts = np.bincount(visits.subject, minlength=len(members))[members]
    yield Statistic("visits per subject", name, counts.mean())
    yield Statistic("SD of visits per subject", name, counts.std())

    has_next = np.flatnonzero(visits.subject[1:] == visits.subject[:-1])
    earlier = y[has_next]
    later = y[1:][has_next]
    yield Statistic("correlation of successive values", name, _correlation(earlier, later))
    if family.has_zeros or (family.discrete and family.link is LOG):
        yield Statistic("share of zeros", name, _mean(y == 0))
    if not family.discrete:
        # A subject's variability is their mean absolute step from one visit to the next.
        subject = visits.subject[has_next]
        travelled = np.bincount(subject, np.abs(later - earlier))
        moved = np.flatnonzero(travelled)
        variability = travelled[moved] / np.bincount(subject)[moved]
        spread = variability.std() / variability.mean() if len(moved) else np.nan
        yield Statistic("CV of subjects' variability", name, spread)

    means, sds = windows.means_and_sds(visits.time, y)
    yield Statistic("mean", name, means, windows.times)
    yield Statistic("SD", name, sds, windows.times)
