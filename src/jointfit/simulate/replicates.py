"""Replicates of the fitted study, with new random effects, under posterior draws."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from jointfit.arrays.devices import in_threads
from jointfit.arrays.visits import one_by_one
from jointfit.data.nonparametric import risk_table
from jointfit.data.paths import at_risk_again, with_past
from jointfit.data.study import NO_EVENT, RESPONSE, Past, Records, Rows, Study
from jointfit.likelihood.batch import Batch
from jointfit.posterior.posterior import Posterior
from jointfit.simulate.event_times import draw_effects, event_times
from jointfit.simulate.histories import continued
from jointfit.simulate.measuring import Measuring, visits_at
from jointfit.spec.model import ModelSpec

T = TypeVar("T")
_SUBJECTS_AT_ONCE = 600_000


class Replicate(NamedTuple):
    records: Records
    past: Past | None
    values: np.ndarray
    b: np.ndarray


def censoring_times(records: Records, rng: np.random.Generator, count: int) -> np.ndarray:
    """[replicate, subject]. A censored subject keeps theirs. One with an event gets a draw from
    the reverse Kaplan-Meier curve of the time since entry, given that it came after the event."""
    followed, censored = records.upper - records.entry, records.cause == NO_EVENT
    # At a tie the event came first, so its subject was no longer at risk of being censored.
    exits = np.where(censored, followed, np.nextafter(followed, 0))
    times, counts, at_risk = risk_table(np.full(len(exits), -1.0), exits, censored)
    remaining = np.append(1, np.cumprod(1 - counts / at_risk))
    level = remaining[np.searchsorted(times, exits, side="right")] * rng.uniform(
        size=(count, len(exits))
    )
    drawn = np.append(times, followed.max())[np.searchsorted(-remaining[1:], -level)]
    return np.where(
        censored, records.exit, np.clip(records.entry + drawn, records.upper, records.upper.max())
    )


def _at_entry(spec: ModelSpec, study: Study) -> tuple[Study, dict[int, np.ndarray]]:
    """A gap that follows a recurrence is a pause that any recurrence may have. The others stay."""
    start, pauses = study.at_entry(study.records.entry), {}
    if study.past is None or start.past is None:
        return start, {}
    gaps = study.past.gaps
    for k in (k for k, event in enumerate(spec.events.values()) if event.recurrent):
        events, again = at_risk_again(study, k)
        if (again > events.time).any():
            pauses[k], gaps = again - events.time, gaps.where(~np.isin(gaps.keys, events.keys))
    return with_past(spec, start, start.past._replace(gaps=gaps)), pauses


def replicates(
    posterior: Posterior,
    count: int,
    rng: np.random.Generator,
    finish: Callable[[Replicate, np.random.Generator], T],
) -> list[T]:
    """`finish` of each. Batches run in threads, each with random numbers of its own."""
    frozen, records = posterior.frozen, posterior.study.records
    study, pauses = _at_entry(frozen.spec, posterior.study)

    def work(job: tuple[np.ndarray, np.random.Generator]) -> list[T]:
        chunk, rng = job
        batch = Batch(frozen, study, chunk, np.zeros((len(chunk), frozen.form.effects, len(study))))
        draw_effects(batch, rng)
        courses = continued(batch, censoring_times(records, rng, len(chunk)), rng, pauses=pauses)
        return [
            finish(Replicate(*course, own, b), rng)
            for course, own, b in zip(courses, chunk, batch.b, strict=True)
        ]

    values = rng.choice(posterior.pooled, count, replace=count > len(posterior.pooled))
    at_once = _SUBJECTS_AT_ONCE // (6 if study.past else 1)
    chunks = np.array_split(values, min(count, 2 * -(-count * len(study) // (2 * at_once))))
    jobs = list(zip(chunks, rng.spawn(len(chunks)), strict=True))
    return [found for some in in_threads(work, jobs) for found in some]


def observed_records(posterior: Posterior, rng: np.random.Generator) -> Records:
    """The records, with each interval-censored event given one time from its posterior."""
    records = posterior.study.records
    within = records.upper > records.exit
    if not within.any():
        return records
    batch = Batch(posterior.frozen, posterior.study, *posterior.paired(1))
    chance = -np.expm1(
        -batch.cumulative(records.exit, records.upper, posterior.rule.own_nodes()).sum(1)
    )
    exponential = np.where(within, -np.log1p(-chance * rng.uniform(size=chance.shape)), 1.0)
    (time,), _ = event_times(batch, records.exit, records.upper, exponential, chance)
    return records._replace(exit=time, upper=time)


def replicate_visits(
    posterior: Posterior,
    measuring: Measuring,
    k: int,
    observed: Records,
    replicate: Replicate,
    rng: np.random.Generator,
) -> Rows:
    """A subject's own visits up to the replicate's exit. Past their observed exit they borrow
    the schedule of a random subject who was followed for long enough."""
    frozen, study = posterior.frozen, posterior.study
    own, covariates = study.markers[frozen.markers[k].name]
    entry, exit_time = observed.entry, replicate.records.exit
    order = np.argsort(observed.exit - entry)
    longer = np.flatnonzero(exit_time > observed.exit)
    first = np.searchsorted((observed.exit - entry)[order], (exit_time - entry)[longer])
    donors = order[rng.integers(np.minimum(first, len(order) - 1), len(order))]
    lent = own._replace(columns={}).of(donors)
    subject = longer[lent.subject]
    time = lent.time - entry[donors][lent.subject] + entry[subject]
    fits = (time > observed.exit[subject]) & (time <= exit_time[subject])
    added, kept = (
        visits_at(frozen, covariates, subject[fits], time[fits]),
        own.where(own.time <= np.minimum(exit_time, observed.exit * (1 + 1e-9))[own.subject]),
    )
    # A subject who was never measured may lack what a measurement needs, such as its trials.
    added = added.where(~np.any([pd.isna(values) for values in added.columns.values()], axis=0))
    columns = {
        name: np.append(kept.columns[name], values) for name, values in added.columns.items()
    }
    rows = Rows(np.append(kept.subject, added.subject), np.append(kept.time, added.time), columns)
    rows = rows.where(np.argsort(rows.subject, kind="stable"))  # borrowed visits come later
    at = one_by_one(frozen.markers[k], rows, study.ids)
    rows.columns[RESPONSE] = measuring.draw(
        frozen.markers[k], at, replicate.values, replicate.b, rng
    )
    return rows
