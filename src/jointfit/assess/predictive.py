"""Posterior predictive checks: statistics of the data beside those of its replicates."""

import warnings
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import pandas as pd

from jointfit.catalog.family import LOG
from jointfit.data.episodes import observed_episodes
from jointfit.data.nonparametric import aalen_johansen, kaplan_meier, mean_count, nelson_aalen
from jointfit.data.study import NO_EVENT, RESPONSE, Past, Records, Rows, Study
from jointfit.data.turnbull import turnbull
from jointfit.errors import InputError
from jointfit.posterior.intervals import interval
from jointfit.posterior.posterior import Posterior
from jointfit.simulate.inspections import as_inspected
from jointfit.simulate.measuring import Measuring
from jointfit.simulate.replicates import Replicate, observed_records, replicate_visits, replicates
from jointfit.spec.model import ModelSpec
from jointfit.structure.predictors import FrozenMarker

# The statistic, its submodel, the group, the time (or NaN), and the value.
Statistic: TypeAlias = tuple[str, str, str, float, float]
_WINDOWS = 6


def _of_histories(
    spec: ModelSpec, study: Study, group: str, grid: np.ndarray
) -> Iterator[Statistic]:
    def curve(statistic: str, name: str, values: np.ndarray) -> Iterator[Statistic]:
        return ((statistic, name, group, t, value) for t, value in zip(grid, values, strict=True))

    for name, event in spec.events.items():
        (subject, start, stop), has_event = observed_episodes(spec, study, name)
        yield "events", name, group, np.nan, has_event.sum()
        if event.recurrent:
            counts = np.bincount(subject[has_event], minlength=len(study))
            yield "SD of events per subject", name, group, np.nan, counts.std()
            yield from curve("mean cumulative count", name, mean_count(spec, study, name, grid))
        else:
            yield from curve("Nelson-Aalen", name, nelson_aalen(start, stop, has_event, grid))
    if spec.states.real > 1:
        for name, shares in zip(
            spec.states.names, aalen_johansen(spec, study, grid).T, strict=False
        ):
            yield from curve("state occupation", name, shares)


def _of_records(
    spec: ModelSpec,
    study: Study,
    groups: dict[str, np.ndarray],
    grid: np.ndarray,
    inspected: Records | None,
) -> Iterator[Statistic]:
    """The `study` has exact times. Under interval censoring, `inspected` holds the intervals."""
    for group, members in groups.items() if spec.events else ():
        entry, exit_time, _, cause = (values[members] for values in study.records)
        if study.past:
            yield from _of_histories(spec, study.of(np.flatnonzero(members)), group, grid)
        for k, name in enumerate(() if study.past else spec.events):
            yield "events", name, group, np.nan, (cause == k).sum()
            if inspected is None:
                estimator, curve = (
                    "Kaplan-Meier",
                    kaplan_meier(entry, exit_time, cause == k, grid)[0],
                )
            else:
                left, right = inspected.exit[members], inspected.upper[members]
                estimator, curve = "Turnbull", turnbull(entry, left, right, cause == k, grid)
            yield from ((estimator, name, group, t, s) for t, s in zip(grid, curve, strict=True))
        yield "censored", "follow-up", group, np.nan, (cause == NO_EVENT).sum()
        yield "mean follow-up", "follow-up", group, np.nan, np.mean(exit_time - entry)
        for t in grid:
            yield "at risk", "follow-up", group, t, ((entry < t) & (exit_time >= t)).sum()
            yield (
                "censored by then",
                "follow-up",
                group,
                t,
                ((cause == NO_EVENT) & (exit_time <= t)).sum(),
            )


def _of_marker(
    marker: FrozenMarker,
    rows: Rows,
    groups: dict[str, np.ndarray],
    edges: np.ndarray,
    centres: np.ndarray,
) -> Iterator[Statistic]:
    name, family = marker.name, marker.family
    for group, members in groups.items():
        own = rows.where(members[rows.subject])
        y, counts = own.columns[RESPONSE], np.bincount(own.subject, minlength=len(members))[members]
        yield "visits per subject", name, group, np.nan, counts.mean()
        yield "SD of visits per subject", name, group, np.nan, counts.std()
        pairs = np.flatnonzero(np.diff(own.subject) == 0)
        yield (
            "correlation of successive values",
            name,
            group,
            np.nan,
            np.corrcoef(y[pairs], y[pairs + 1])[0, 1],
        )
        if family.has_zeros or (family.discrete and family.link is LOG):
            yield "share of zeros", name, group, np.nan, np.mean(y == 0)
        if not family.discrete:  # subjects who differ in variability make it large
            steps = np.bincount(own.subject[pairs], abs(y[pairs + 1] - y[pairs]))
            each = steps[seen := np.flatnonzero(steps)] / np.bincount(own.subject[pairs])[seen]
            yield "CV of subjects' variability", name, group, np.nan, each.std() / each.mean()
        window = np.searchsorted(edges, own.time)
        for k, centre in enumerate(centres):
            yield "mean", name, group, centre, np.mean(y[window == k])
            yield "SD", name, group, centre, np.std(y[window == k], ddof=1)


def predictive_table(
    posterior: Posterior,
    groups: dict[str, np.ndarray],
    count: int | None,
    level: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    count = 200 if count is None else count
    if not isinstance(count, int) or not 20 <= count <= 10_000:
        raise InputError("'replicates' must be a whole number from 20 to 10,000.")
    frozen, study, observed = posterior.frozen, posterior.study, observed_records(posterior, rng)
    grid = np.linspace(frozen.origin, np.quantile(observed.exit, 0.975), 26)[1:]
    seen, windows, measuring = [], [], Measuring(frozen, study)
    for marker in frozen.markers:
        rows = study.markers[marker.name].visits
        rows = rows._replace(columns={RESPONSE: marker.observed(rows, study.ids).y})
        seen.append(rows.where(rows.time <= observed.exit[rows.subject] * (1 + 1e-9)))
        edges = np.unique(
            np.quantile(seen[-1].time, np.arange(1, _WINDOWS) / _WINDOWS, method="lower")
        )
        edges = edges[edges < seen[-1].time.max()]
        window = np.searchsorted(edges, seen[-1].time)
        windows.append((edges, np.bincount(window, seen[-1].time) / np.bincount(window)))

    has_intervals = (study.records.upper > study.records.exit).any()

    def statistics(
        records: Records, past: Past | None, visits: list[Rows], inspected: Records | None
    ) -> list[Statistic]:
        outcomes = Study.of_outcomes(study.ids, records, past)
        found = list(_of_records(frozen.spec, outcomes, groups, grid, inspected))
        for marker, rows, window in zip(frozen.markers, visits, windows, strict=True):
            found += _of_marker(marker, rows, groups, *window)
        return found

    def of_replicate(replicate: Replicate, rng: np.random.Generator) -> list[float]:
        visits = [
            replicate_visits(posterior, measuring, k, observed, replicate, rng)
            for k in range(len(seen))
        ]
        records = replicate.records
        inspected = as_inspected(records, study.records, observed, rng) if has_intervals else None
        return [row[-1] for row in statistics(records, replicate.past, visits, inspected)]

    with warnings.catch_warnings():  # an empty window has no mean, and shows as NaN
        warnings.simplefilter("ignore", RuntimeWarning)
        table = pd.DataFrame(
            statistics(observed, study.past, seen, study.records if has_intervals else None),
            columns=["statistic", "submodel", "group", "time", "observed"],
        )
        copies = np.array(replicates(posterior, count, rng, of_replicate), float)
        value = table["observed"].to_numpy(float)
        above = np.where(
            np.isnan(copies - value), np.nan, (copies > value) + 0.5 * (copies == value)
        )
        table = table.assign(
            replicated=np.nanmean(copies, 0), **interval(copies, level), p=np.nanmean(above, 0)
        )
    order = table.groupby(["submodel", "statistic"], sort=False).ngroup().argsort(kind="stable")
    return table.iloc[order].reset_index(drop=True)
