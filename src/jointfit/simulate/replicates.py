"""Replicates of the fitted study, with new random effects, under posterior draws."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from jointfit.arrays.devices import in_threads
from jointfit.arrays.visits import one_by_one
from jointfit.data.nonparametric import risk_table
from jointfit.data.study import NO_EVENT, RESPONSE, Records, Rows
from jointfit.likelihood.batch import Batch
from jointfit.posterior.posterior import Posterior
from jointfit.simulate.event_times import draw_effects, event_times
from jointfit.simulate.measuring import Measuring, visits_at

T = TypeVar("T")
_SUBJECTS_AT_ONCE = 600_000


class Replicate(NamedTuple):
    records: Records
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


def replicates(
    posterior: Posterior,
    count: int,
    rng: np.random.Generator,
    finish: Callable[[Replicate, np.random.Generator], T],
) -> list[T]:
    """`finish` of each. Batches run in threads, each with random numbers of its own."""
    frozen, study, entry = posterior.frozen, posterior.study, posterior.study.records.entry

    def work(job: tuple[np.ndarray, np.random.Generator]) -> list[T]:
        (chunk, rng), shape = job, (len(job[0]), len(study))
        batch = Batch(frozen, study, chunk, np.zeros((len(chunk), frozen.form.effects, len(study))))
        draw_effects(batch, rng)
        end = censoring_times(study.records, rng, len(chunk))
        times, causes = event_times(
            batch, entry, end, rng.standard_exponential(shape), rng.uniform(size=shape)
        )
        return [
            finish(Replicate(Records(entry, time, time, cause), own, b), rng)
            for time, cause, own, b in zip(times, causes, chunk, batch.b, strict=True)
        ]

    values = rng.choice(posterior.pooled, count, replace=count > len(posterior.pooled))
    chunks = np.array_split(
        values, min(count, 2 * -(-count * len(study) // (2 * _SUBJECTS_AT_ONCE)))
    )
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
