"""How many events a running trial will have by a time, and when it will have enough."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jointfit.arrays.devices import in_threads
from jointfit.data.study import NO_EVENT, Study
from jointfit.errors import InputError, listing
from jointfit.likelihood.batch import Batch
from jointfit.posterior.intervals import each_draw, mcse, tails
from jointfit.posterior.posterior import Posterior
from jointfit.simulate.event_times import draw_effects
from jointfit.simulate.histories import continued

_FUTURES = (200, 2000)  # the fewest and the most that are simulated
_LIVES = 300_000  # in all of them
_BEHIND = 0.15  # of the time so far: more than a usual delay in reporting
_SCOUTS = 24  # futures that find how far to look
_REACHES = 2.0 ** np.arange(-2, 5)  # of the time so far


class Events(NamedTuple):
    future: np.ndarray
    subject: np.ndarray  # a new subject counts as the one whose covariates they have
    hazard: np.ndarray
    time: np.ndarray  # on the trial's calendar


@dataclass(frozen=True)
class Trial:
    posterior: Posterior
    offsets: np.ndarray  # from each subject's clock to the calendar
    lost: np.ndarray
    dropout: float | None  # None is the rate so far
    follow_up: float  # the longest, from entry
    accrue: int
    rate: float | None  # of accrual

    @property
    def entered(self) -> np.ndarray:
        return np.asarray(self.posterior.study.records.entry + self.offsets)

    @property
    def cut(self) -> float:
        return float((self.posterior.study.records.upper + self.offsets).max())

    @property
    def followed(self) -> np.ndarray:
        return np.flatnonzero((self.posterior.study.records.cause == NO_EVENT) & ~self.lost)

    def require_up_to_date(self) -> None:
        """One who withdrew, but is taken to be followed, would add events that nobody will see."""
        study, who = self.posterior.study, self.followed
        entry, exit_time = study.records.entry[who], study.records.exit[who]
        until = np.minimum(self.cut - self.offsets[who], entry + self.follow_up)
        behind = who[until - exit_time > _BEHIND * (self.cut - self.entered.min())]
        if len(behind) > 0.01 * len(who):
            raise InputError(
                f"Subjects {listing(study.ids[behind])} were censored long before the latest "
                "follow-up. If they are followed no more, mark them with 'lost', an expression, or "
                "give the longest 'follow_up'. If news of them is only late, give lost=\"0\"."
            )

    def _continued(
        self,
        batch: Batch,
        offsets: np.ndarray,
        end: float,
        waits: np.ndarray,
        rng: np.random.Generator,
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        entry, start, *_ = batch.study.records
        offsets = np.broadcast_to(offsets, (len(batch.values), len(start)))
        leaving = start + waits[:, None] * rng.standard_exponential(offsets.shape)
        stop = np.maximum(
            np.minimum(np.minimum(end - offsets, leaving), entry + self.follow_up), start
        )
        for k, course in enumerate(continued(batch, stop, rng) if (stop > start).any() else ()):
            own = Study.of_outcomes(batch.study.ids, *course).events
            own = own.where(own.time > start[own.subject])
            yield k, own.subject, own.columns["hazard"], own.time + offsets[k, own.subject]

    def _some(
        self, chosen: np.ndarray, of: int, end: float, rng: np.random.Generator
    ) -> list[Events]:
        """Each future continues the subjects from one draw of their own random effects."""
        frozen, study, count = self.posterior.frozen, self.posterior.study, len(chosen)
        values, b = self.posterior.paired(_FUTURES[1])
        # Futures that share a draw are neighbours, so that batch means see it.
        draw, exposure = (
            chosen * len(values) // of,
            (study.records.upper - study.records.entry).sum(),
        )
        values = values[draw]
        rates = np.full(count, self.dropout or 0.0)
        if self.dropout is None and self.lost.any():
            rates = rng.gamma(self.lost.sum(), 1 / exposure, count)
        waits, jobs = 1 / np.maximum(rates, 1e-300), []
        if len(who := self.followed):
            batch = Batch(frozen, study.of(who), values, b[..., who][draw])
            jobs.append((who, batch, self.offsets[who]))
        if self.accrue:
            # They are like those so far, and arrive at random.
            order = np.argsort(study.patterns(), kind="stable")
            like = order[((np.arange(self.accrue) + 0.5) * len(order) / self.accrue).astype(int)]
            entry = study.records.entry[like]
            zeros = np.zeros((count, frozen.form.effects, self.accrue))
            draw_effects(batch := Batch(frozen, study.of(like).at_entry(entry), values, zeros), rng)
            pace = self.rate or rng.gamma(
                len(study), 1 / (self.cut - self.entered.min()), (count, 1)
            )
            arrivals = self.cut + np.cumsum(
                rng.standard_exponential((count, self.accrue)) / pace, 1
            )
            jobs.append((like, batch, rng.permuted(arrivals, axis=1) - entry))
        return [
            Events(np.full(len(time), chosen[k]), who[subject], hazard, time)
            for who, batch, offsets in jobs
            for k, subject, hazard, time in self._continued(batch, offsets, end, waits, rng)
        ]

    def futures(self, count: int, end: float, rng: np.random.Generator) -> Events:
        lives = count * (len(self.followed) + self.accrue)
        chunks = np.array_split(np.arange(count), min(count, 2 * (1 + lives // _LIVES)))
        jobs = list(zip(chunks, rng.spawn(len(chunks)), strict=True))
        found = [
            own
            for some in in_threads(lambda job: self._some(job[0], count, end, job[1]), jobs)
            for own in some
        ]
        none = Events(np.arange(0), np.arange(0), np.arange(0), np.empty(0))
        return Events(*map(np.concatenate, zip(none, *found, strict=True)))

    def times(
        self, events: Events, count: int, hazards: list[int], members: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Of the events so far, and of those in each future."""
        seen = self.posterior.study.events
        seen = seen.where(np.isin(seen.columns["hazard"], hazards) & members[seen.subject])
        own = np.flatnonzero(np.isin(events.hazard, hazards) & members[events.subject])
        own = own[np.argsort(events.future[own], kind="stable")]
        edges = np.searchsorted(events.future[own], np.arange(1, count))
        return seen.time + self.offsets[seen.subject], np.split(events.time[own], edges)


def _reached(seen: np.ndarray, futures: list[np.ndarray], targets: np.ndarray) -> np.ndarray:
    """[future, target]."""
    times = (np.sort(np.concatenate([seen, own, [np.inf]])) for own in futures)
    return np.array([own[np.minimum(targets, len(own)) - 1] for own in times])


def forecast_table(
    trial: Trial,
    outcomes: Mapping[str, list[int]],
    groups: Mapping[str, np.ndarray],
    horizons: np.ndarray,
    targets: np.ndarray,
    level: float | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """A count is the predictive mean, and a time the median, which may be infinite."""
    rows = [
        (name, group, hazards, own)
        for name, hazards in outcomes.items()
        for group, own in groups.items()
    ]
    end, span = horizons.max(initial=-np.inf), trial.cut - trial.entered.min()
    for reach in span * _REACHES if len(targets) else ():
        scouts = trial.futures(_SCOUTS, trial.cut + reach, rng)
        found = np.array(
            [_reached(*trial.times(scouts, _SCOUTS, *row[2:]), targets) for row in rows]
        )
        if np.isfinite(found).all() or reach == span * _REACHES[-1]:
            latest = min(found.max(), trial.cut + reach)
            end = max(end, latest + min(latest - found.min(initial=latest), reach) + span / 50)
            break
    count = int(np.clip(_LIVES // max(len(trial.followed) + trial.accrue, 1), *_FUTURES))
    events, tables = trial.futures(count, end, rng), []
    for name, group, hazards, members in rows:
        seen, futures = trial.times(events, count, hazards, members)
        head = {"event": name} | ({"group": group} if len(groups) > 1 else {})
        if len(horizons):
            observed = (seen[:, None] <= horizons + 1e-9 * span).sum(0)
            counts = observed + np.array([(own[:, None] <= horizons).sum(0) for own in futures])
            own_head = head | {"horizon": horizons, "observed": observed}
            tables.append(_summary(own_head, counts, counts.mean(0), level, {"mcse": mcse(counts)}))
        if len(targets):
            times = _reached(seen, futures, targets)
            median = np.quantile(times, 0.5, 0, method="inverted_cdf")
            more = {"p_reached": np.isfinite(times).mean(0)}
            own_head = head | {"target": targets, "observed": len(seen)}
            tables.append(_summary(own_head, times, median, level, more))
    return pd.concat(tables, ignore_index=True)


def _summary(
    head: Mapping[str, object],
    draws: np.ndarray,
    estimate: np.ndarray,
    level: float | None,
    more: dict[str, np.ndarray],
) -> pd.DataFrame:
    if level is None:
        return each_draw(head, draws)
    lower, upper = np.quantile(draws, tails(level), 0, method="inverted_cdf")
    return pd.DataFrame({**head, "estimate": estimate, "lower": lower, "upper": upper, **more})
