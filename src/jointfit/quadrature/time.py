"""Composite rules for the cumulative hazard."""

from dataclasses import dataclass, replace
from functools import cache
from math import ceil

import numpy as np
from numpy.polynomial import legendre

from jointfit.data.episodes import Intervals
from jointfit.data.study import Rows, unrolled
from jointfit.terms.timeline import Breaks

KINDS = ("gauss", "simpson")
MAX_NODES = 1000
_ORDER = 15
_SHORT_ORDER = 7  # where kinks or steps have cut the follow-up into short pieces already
_INSIDE = 1e-10  # Simpson's end nodes sit just inside, on the right side of any jump


@dataclass(frozen=True)
class Rule:
    """Each smooth piece of a follow-up gets `panels` panels of `order` nodes."""

    kind: str = "gauss"
    order: int = _ORDER
    panels: int = 1
    graded: bool = False  # panels shrink towards t = 0
    shared: bool = False  # by each block of subjects, for the span from the origin to the exit
    entry_level: int = 0  # the resolution of the rule over the random effects

    @classmethod
    def initial(
        cls, kind: str, nodes: int | None, pieces: bool, steps: bool, power_law: bool
    ) -> "Rule":
        graded = power_law and (steps or kind == "simpson")
        if kind == "simpson":
            return cls(kind, 3, 8 if nodes is None else max(1, nodes // 2), graded)
        if nodes is None:
            return cls(kind, _SHORT_ORDER if pieces or steps else _ORDER, 4 if steps else 1, graded)
        panels = ceil(nodes / _ORDER)
        return cls(kind, ceil(nodes / panels), panels, graded)

    @property
    def nodes(self) -> int:
        return self.order * self.panels

    def finer(self) -> "Rule":
        return replace(self, panels=2 * self.panels)

    def ladder(self, most_nodes: int = MAX_NODES) -> list["Rule"]:
        """This rule and ever finer ones."""
        return [self, *(self.finer().ladder(most_nodes) if self.nodes <= most_nodes else ())]

    def next(self) -> "Rule":
        """What to try when this one is not good enough."""
        return self.own_nodes() if self.shared and self.panels > 1 else self.finer()

    def own_nodes(self) -> "Rule":
        return replace(self, shared=False, graded=False) if self.shared else self

    def finer_at_entry(self) -> "Rule":
        return replace(self, entry_level=self.entry_level + 1)

    def __str__(self) -> str:
        name = "Gauss-Legendre" if self.kind == "gauss" else "Simpson"
        return (
            f"{name}, {self.panels} panel(s) of {self.order} nodes on each smooth piece"
            + ", shared by blocks of subjects" * self.shared
        )


@cache
def unit_rule(kind: str, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on (0, 1)."""
    if kind == "simpson":
        return np.array([_INSIDE, 0.5, 1 - _INSIDE]), np.array([1, 4, 1]) / 6
    nodes, weights = legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


@cache
def _integrated_lagrange(kind: str, order: int) -> np.ndarray:
    lagrange = np.linalg.inv(legendre.legvander(2 * unit_rule(kind, order)[0] - 1, order - 1))
    return np.asarray(legendre.legint(lagrange, lbnd=-1).T / 2)


def partial_weights(kind: str, order: int, upto: np.ndarray) -> np.ndarray:
    """[node, point]: the weights that integrate the polynomial through the nodes over (0, upto)."""
    return np.asarray(_integrated_lagrange(kind, order) @ legendre.legvander(2 * upto - 1, order).T)


def make_panels(
    intervals: Intervals, breaks: Breaks, rule: Rule, resets: bool = False
) -> Intervals:
    """The panels that cover the intervals. Their `subject` is their interval's position.

    If a clock `resets`, any interval may start at its 0.
    """
    subject, low, high = intervals
    every, order = np.arange(len(low)), np.argsort(breaks.subject, kind="stable")
    own = Rows(breaks.subject[order], breaks.time[order], {}).of(subject)
    interval = np.concatenate([np.repeat(every, len(breaks.shared)), own.subject])
    time = np.concatenate([np.tile(breaks.shared, len(low)), own.time])
    margin = 1e-12 * np.abs(high[interval])
    inside = (time > low[interval] + margin) & (time < high[interval] - margin)
    if inside.any():
        interval, time = np.r_[every, every, interval[inside]], np.r_[low, high, time[inside]]
        order = np.lexsort((time, interval))
        interval, time = interval[order], time[order]
    else:
        interval, time = every.repeat(2), np.stack([low, high], 1).ravel()
    piece = np.flatnonzero((np.diff(interval) == 0) & (np.diff(time) > 0))
    owner, rank = unrolled(np.full(len(piece), rule.panels))
    start, length = time[piece][owner], np.diff(time)[piece][owner]
    at_zero = start == (low[interval[piece][owner]] if resets else 0)
    power = np.where(rule.graded & at_zero, 5 if rule.kind == "simpson" else 3, 1)
    edges = (start + length * ((rank + side) / rule.panels) ** power for side in (0, 1))
    return Intervals(interval[piece][owner], *edges)


def shared_nodes(
    origin: float, exits: np.ndarray, breaks: np.ndarray, rule: Rule, spare: float
) -> tuple[np.ndarray, np.ndarray]:
    """Times [node, 1] for a whole block of subjects, and weights [node, subject].

    Functions of time are then stored once, so that a cohort's arrays fit in the cache. A subject's
    weights integrate the polynomial through the nodes up to their own exit, so the block's
    subjects should exit at about the same time. Nodes that nobody needs sit at `spare`.
    """
    last = max(exits.max(), origin)
    pieces = np.minimum([origin, *breaks, np.inf], last)
    u, _ = unit_rule(rule.kind, rule.order)
    times, weights = [], []
    for start, length in zip(pieces[:-1], np.diff(pieces), strict=True):
        # In v, with t = v³, a power of t is smooth enough at 0 for a polynomial to follow it.
        power = 3 if rule.graded and start == 0 else 1
        reached = np.clip((exits - start) / (length or np.inf), 0, 1) ** (1 / power) * rule.panels
        for panel in range(rule.panels):
            v = (panel + u[:, None]) / rule.panels
            share = np.clip(reached - panel, 0, 1)
            times.append(start + length * v**power if length else np.full(v.shape, spare))
            weights.append(
                (share > 0)
                * partial_weights(rule.kind, rule.order, share)
                * length
                * power
                * v ** (power - 1)
                / rule.panels
            )
    return np.concatenate(times), np.concatenate(weights)
