"""Cumulative incidence and time alive, given the random effects."""

from typing import NamedTuple

import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import Span, span
from jointfit.catalog.backend import Array, namespace, stored
from jointfit.data.episodes import Intervals
from jointfit.likelihood.hazard import increments
from jointfit.likelihood.trajectory import Subjects
from jointfit.quadrature.time import Rule, partial_weights, unit_rule
from jointfit.structure.form import Form


class Future(NamedTuple):
    """A span with one row for each subject, whose panels end at the horizons."""

    span: Span
    reach: Array  # [horizon, subject]: how many panels lie before each horizon


def _partial_integrals(kind: str, order: int) -> np.ndarray:
    """What turns the nodes' shares of a panel's integral into integrals up to each node."""
    u, weights = unit_rule(kind, order)
    return np.asarray(partial_weights(kind, order, u).T / weights)


def _running_sums(panels: Array) -> Array:
    """From 0, over the second last axis. XLA's own cumsum is much slower."""
    return (
        np.tri(panels.shape[-2] + 1, panels.shape[-2], -1)[..., None] * panels[..., None, :, :]
    ).sum(-2)


def incidences(
    form: Form, subjects: Subjects, future: Future, with_time_alive: bool = False
) -> Array:
    """[cause, horizon, subject]. The time alive may follow as one more cause.

    Each panel's drop in survival is exact, and is shared among the causes, so that survival and
    the incidences sum to 1.
    """
    span, (kind, order) = future.span, future.span.panel
    xp, real = namespace(subjects.values), list(increments(form, subjects, span).values())
    shape = (-1, order, span.weights.shape[-1])
    shares = stored([xp.clip(own, -1e200, 1e200).reshape(shape) for own in real])
    together = sum(shares[1:], shares[0])
    total = stored(abs(together.sum(1)))
    alive = xp.exp(-_running_sums(total)[:-1])
    drops = [-alive * xp.expm1(-total)]
    if len(real) > 1 or with_time_alive:
        partial = _partial_integrals(kind, order)
        within = sum(partial[:, j, None] * together[:, j, None] for j in range(order))
        staying = stored(xp.exp(-xp.clip(within, 0, 600)))
        if len(real) > 1:
            mass = [abs((own * staying).sum(1)) + 1e-300 for own in shares]
            drops = [drops[0] * own / sum(mass) for own in mass]
        if with_time_alive:
            drops.append(alive * (span.weights.reshape(shape) * staying).sum(1))
    counted = np.arange(len(total))[:, None] < future.reach[:, None]
    return xp.stack([xp.where(counted, own, 0.0).sum(1) for own in stored(drops)])


def future_of(layout: Layout, start: np.ndarray, horizons: np.ndarray, rule: Rule) -> Future:
    """For a dense layout, in a world without the censoring hazards. `horizons` is [horizon,
    subject]."""
    ahead, blocks = Intervals.of_everyone(start, horizons.max(0)), layout.blocks
    found = span(layout, layout.frozen.events, ahead, rule, cuts=horizons)
    lengths = found.weights.reshape(blocks.count, -1, rule.order, blocks.size).sum(2)
    middles = blocks.pack(start)[:, None] + np.cumsum(lengths, 1) - lengths / 2
    return Future(found, (middles[:, None] < blocks.pack(horizons)[:, :, None]).sum(2))
