"""The error of a quadrature rule, measured against a finer one at posterior draws."""

from typing import NamedTuple

import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.density.events import event_log_likelihood
from jointfit.density.population import Population, constrain, with_root
from jointfit.design.blocks import EventData, Layout
from jointfit.design.coordinates import coordinates
from jointfit.design.form import Form
from jointfit.design.quadrature import MAX_NODES, Rule, is_affordable

TOLERANCE = 0.05
_MOST_ENTRY_POINTS = 2200
_NUDGE = 0.01  # of a posterior SD


class Error(NamedTuple):
    log_likelihood: float  # the SD across draws of the change in the total
    gradient: float  # the largest change in a derivative, per posterior SD of theta or of b

    def within(self, tolerance: float = TOLERANCE) -> bool:
        return self.log_likelihood < tolerance and self.gradient < tolerance


@compiled
def change_by_subject(
    form: Form, population: Population, b: Array, coarse: EventData, fine: EventData
) -> Array:
    def change(block: tuple[Array, EventData, EventData]) -> Array:
        before, after = (
            event_log_likelihood(form, population, block[0], data) for data in block[1:]
        )
        return after - before

    return form.placement.map(change, (b, coarse, fine))


class Points(NamedTuple):
    """Paired draws at which to compare rules."""

    theta: np.ndarray
    b: np.ndarray  # [draw, block, effect, subject]
    spread: np.ndarray  # a root of theta's covariance


class Auditor:
    """Derivatives are central differences, since one of the samplers takes none."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.form = layout, layout.form
        self.coordinates = coordinates(layout.design)
        self.delayed = bool((layout.study.records.entry > layout.design.origin).any())

    def compare(self, coarse: EventData, rule: Rule, points: Points) -> tuple[Error, np.ndarray]:
        """Also returns the change in the total log-likelihood at each draw."""
        (theta, b, spread), fine = points, self.form.placement.put(self.layout.events(rule))
        ends = [0, len(theta) - 1]
        steps = _NUDGE * np.concatenate([spread.T, -spread.T])
        thetas = np.vstack([theta, *(theta[k] + steps for k in ends)])
        values, root, log_pivots, _ = constrain(self.form, self.coordinates, thetas)
        populations = with_root(self.form, values, root, log_pivots.sum(-1))

        def change(k: int, b: np.ndarray) -> np.ndarray:
            population = Population(*(part[k] for part in populations))
            return np.asarray(change_by_subject(self.form, population, b, coarse, fine))

        with np.errstate(invalid="ignore", over="ignore"):
            totals, slopes = np.array([change(k, b[k]).sum() for k in range(len(theta))]), []
            for order, k in enumerate(ends):
                first = len(theta) + order * len(steps)
                shifted = [change(first + j, b[k]).sum() for j in range(len(steps))]
                up, down = np.reshape(shifted, (2, -1))
                direction = _NUDGE * (b[len(b) // 2] - b[k]) / np.sqrt(2)
                in_b = change(k, b[k] + direction) - change(k, b[k] - direction)
                slopes += [np.abs(up - down).max(), np.abs(in_b).max()]
            error = np.array([np.std(totals, ddof=1), np.max(slopes) / (2 * _NUDGE)])
        return Error(*np.where(np.isfinite(error), error, np.inf).tolist()), totals

    def assess(
        self, rule: Rule, events: EventData, points: Points, tolerance: float = TOLERANCE
    ) -> tuple[Error, Rule]:
        """A rule's error, and the rule to try next: itself, if it is good or can be no finer."""
        error, better = self.compare(events, rule.finer(), points)[0], rule
        if not error.within(tolerance) and rule.finer().nodes <= MAX_NODES:
            better = rule.next()
        if self.delayed:
            at_entry = self.compare(events, rule.finer_at_entry(), points)[0]
            affordable = is_affordable(self.form.effects, rule.entry_level + 2, _MOST_ENTRY_POINTS)
            if not at_entry.within(tolerance) and affordable:
                better = better.finer_at_entry()
            error = Error(*map(max, error, at_entry))
        return error, better

    def refine(self, rule: Rule, events: EventData, points: Points) -> Rule:
        """The first good rule from this one on, with a margin for the kept draws' own check."""
        while (better := self.assess(rule, events, points, 0.6 * TOLERANCE)[1]) != rule:
            rule, events = better, self.form.placement.put(self.layout.events(better))
        return rule
