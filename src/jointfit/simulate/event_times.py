"""Event times, by inverting the model's own cumulative hazard."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jointfit.data.paths import past_of
from jointfit.data.study import NO_EVENT
from jointfit.errors import InputError
from jointfit.likelihood.batch import Batch
from jointfit.likelihood.effects import EffectsDistribution
from jointfit.likelihood.population import population
from jointfit.quadrature.time import Rule

# The largest change in anyone's H, where it is of order 1, between a grid and one half as fine.
_ACCURACY = 5e-3
_CELLS = [16 * 2**k for k in range(8)]
_CELL_RULE = Rule("gauss", 5)
_MOST_STEPS = 110  # every other one halves the bracket
_MOST_REDRAWS = 5000


def draw_effects(batch: Batch, rng: np.random.Generator) -> None:
    """Give the batch new random effects. Under delayed entry, only survivors to entry count."""
    frozen, entry = batch.frozen, batch.study.records.entry
    distribution = EffectsDistribution.of(population(frozen.form, batch.values))
    batch.b = distribution.at(rng.standard_normal(batch.b.shape))
    if not batch.layout.is_delayed:
        return
    span = batch.span(
        np.full(len(entry), frozen.origin), entry, batch.layout.initial_rule().own_nodes().finer()
    )
    spec = frozen.spec
    fatal = spec.states.acts_in(past_of(batch.study).initial)
    fatal &= np.isin(list(spec.events), spec.selecting)[:, None]
    waiting = np.ones((len(batch.values), len(entry)), bool)
    for _ in range(_MOST_REDRAWS):
        waiting &= ~(
            np.where(fatal, batch.over(span), 0).sum(1) < rng.standard_exponential(waiting.shape)
        )
        if not waiting.any():
            return
        draw, subject = np.nonzero(waiting)
        of_each = EffectsDistribution(*(part[draw] for part in distribution))
        normals = rng.standard_normal((len(draw), distribution.dimension, 1))
        batch.b[draw, :, subject] = of_each.at(normals)[..., 0]
    raise InputError(
        "Under these parameters almost nobody survives to their entry time. Check the hazard and "
        "the origin."
    )


def event_times(
    batch: Batch,
    start: np.ndarray,
    end: np.ndarray,
    exponential: np.ndarray,
    uniform: np.ndarray,
    multipliers: np.ndarray | float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """The time and the cause of the first event in (start, end], as [draw, subject].

    It is where the sum of the cumulative hazards, each times its `multipliers` [hazard, subject],
    reaches `exponential`; `uniform` chooses the cause. With no event the time is `end`.
    """
    end = np.broadcast_to(end, exponential.shape)
    if not batch.frozen.hazards:
        return end, np.full(end.shape, NO_EVENT)
    batch = Batch(batch.frozen, batch.study, batch.values, batch.b, dense=True, calls=40)

    multipliers = np.broadcast_to(multipliers, (len(batch.frozen.hazards), len(batch.study)))
    total = partial(_total, batch, multipliers)
    # Between the events of a history, the stretches are short and the calls many.
    for cells in [4] * (batch.values.ndim > 2) + _CELLS:
        if (found := _locate(total, start, end.max(0), exponential, cells)).error <= _ACCURACY:
            break
    else:
        raise InputError(
            "The hazard is too steep or too rough to be integrated, so events cannot be simulated "
            "from it."
            + " Bound any count in it, as in pmin(previous(event), 3)."
            * bool(batch.frozen.spec.counted)
        )
    inside, t = (found.high > found.low) & (found.low < end), end.copy()
    if inside.any():
        draw, subject = np.nonzero(inside)
        total = partial(_total, batch.pairs(draw, subject), multipliers[:, subject])
        low, left = found.low[inside], (exponential - found.before)[inside]
        t[inside] = _solve(lambda t: total(low, t)[0] / left, low, found.high[inside])
    has_event, t = inside & (t <= end), np.minimum(t, end)
    if len(batch.frozen.hazards) == 1:
        return t, np.where(has_event, 0, NO_EVENT)
    log_rates = batch.log_hazards(np.where(has_event, t, batch.frozen.end))
    log_rates = np.where(multipliers > 0, log_rates, -1e300)
    shares = np.cumsum(np.exp(log_rates - log_rates.max(1, keepdims=True)) * multipliers, 1)
    return t, np.where(has_event, (shares < uniform[:, None] * shares[:, -1:]).sum(1), NO_EVENT)


def _total(batch: Batch, multipliers: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        each = np.abs(
            np.where(multipliers > 0, batch.cumulative(low, high, _CELL_RULE), 0) * multipliers
        )
        return np.asarray(np.clip(each.sum(1), 1e-300, 1e300))


class _Cell(NamedTuple):
    """The stretch of time that holds each event. It is empty where there is none."""

    low: np.ndarray
    high: np.ndarray
    before: np.ndarray  # H at `low`
    error: float


def _locate(
    total: Callable[[np.ndarray, np.ndarray], np.ndarray],
    start: np.ndarray,
    end: np.ndarray,
    exponential: np.ndarray,
    cells: int,
) -> _Cell:
    """Walk a grid that all the draws share, so that its features are built only once."""
    edges = start + (end - start) * np.linspace(0, 1, cells + 1)[:, None]
    low, high = np.tile(end, (2, len(exponential), 1))
    before, error, waiting = np.zeros(low.shape), np.zeros(low.shape), np.ones(low.shape, bool)
    for k in range(0, cells, 2):
        halves = total(edges[k], edges[k + 1]), total(edges[k + 1], edges[k + 2])
        if np.isnan(np.array(halves))[:, waiting].any():
            raise InputError(
                "The hazard is undefined for some simulated trajectories. Use functions that are "
                "defined everywhere."
            )
        gap = np.abs(total(edges[k], edges[k + 2]) - sum(halves)) / np.maximum(sum(halves), 1)
        error += np.where(waiting, gap, 0)
        for j, half in enumerate(halves, k):
            here = waiting & (before + half > exponential)
            low, high, waiting = (
                np.where(here, edges[j], low),
                np.where(here, edges[j + 1], high),
                waiting & ~here,
            )
            before += np.where(waiting, half, 0)
        if not waiting.any():
            break
    return _Cell(low, high, before, float(error.max()))


def _solve(
    ratio: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Where `ratio` reaches 1. On a log-log scale H is nearly a line of slope 1, so a few secant
    steps from there do what takes a general solver a dozen. Bisection keeps them safe."""
    length = high - low

    def time(log_share: np.ndarray) -> np.ndarray:
        return np.asarray(np.minimum(low + length * np.exp(log_share), high))

    def gap(log_share: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.minimum(ratio(time(log_share)), 1e300)))

    below, above = np.log(np.clip(1e-13 * low / length, 1e-60, 0.5)), np.zeros(len(low))
    with np.errstate(all="ignore"):
        x, f, slope = above, gap(above), np.ones(len(low))
        for step in range(_MOST_STEPS):
            below, above = np.where(f < 0, x, below), np.where(f < 0, above, x)
            if (done := (abs(f) < 1e-6) | (above - below < 1e-12)).all():
                break
            new = x - f / slope
            trusted = (below < new) & (new < above) & (step < 6 or step % 2 == 1)
            new = np.where(done, x, np.where(trusted, new, (below + above) / 2))
            found = gap(new)
            x, f, slope = new, found, (found - f) / (new - x)
    return time(x)
