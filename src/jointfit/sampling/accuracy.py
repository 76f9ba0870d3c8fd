"""The error of a quadrature rule, measured against a finer one at posterior draws."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.arrays.devices import in_threads
from jointfit.arrays.features import SubjectFeatures
from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import AtRisk, at_risk
from jointfit.catalog.backend import Array
from jointfit.likelihood.entry import Entry, entry_arrays
from jointfit.likelihood.events import event_log_likelihood
from jointfit.likelihood.population import Population, population_terms
from jointfit.likelihood.trajectory import subjects_given
from jointfit.quadrature.effects import entry_rule
from jointfit.quadrature.time import MAX_NODES, Rule
from jointfit.sampling.target import Program, log_divisor
from jointfit.structure.form import Form

TOLERANCE = 0.05
_MOST_ENTRY_POINTS = 2200
_FINEST_ENTRY_LEVEL = 5
_NUDGE = 0.01  # of a posterior SD
_ON_HOST_UP_TO = 60_000  # nodes in all; NumPy is then done before XLA has compiled


class Error(NamedTuple):
    log_likelihood: float  # the SD across draws of the change in the total
    gradient: float  # the largest change in a derivative, per posterior SD of theta or of b

    def within(self, tolerance: float = TOLERANCE) -> bool:
        return self.log_likelihood < tolerance and self.gradient < tolerance


class Paired(NamedTuple):
    """Draws at which to compare rules."""

    theta: np.ndarray
    b: np.ndarray  # [draw, block, effect, subject]
    cholesky: np.ndarray  # of the covariance of theta, up to the centres' effects


Risks = tuple[AtRisk, ...]


def _change(
    form: Form, values: Array, b: Array, features: SubjectFeatures, coarse: Risks, fine: Risks
) -> Array:
    subjects = subjects_given(form, values, b, features)
    before, after = (event_log_likelihood(form, subjects, own) for own in (coarse, fine))
    return after - before


@compiled
def _changes(program: Program, values: Array, *blocks: Array) -> Array:
    return program.placement.map(lambda own: _change(program.form, values, *own), blocks)


@compiled
def _divisor(program: Program, given: Population, entry: Entry) -> Array:
    return log_divisor(program, given, entry)


class Auditor:
    """Derivatives are differences, since one of the samplers takes none."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.placement = layout, layout.blocks.placement
        self.program = Program(layout.frozen.form, self.placement)

    def compare(self, rule: Rule, finer: Rule, points: Paired) -> tuple[Error, np.ndarray]:
        """Also returns the change in the total log-likelihood at each draw."""
        (theta, b, cholesky), layout, form = points, self.layout, self.program.form
        ends = [0, len(theta) - 1][: 2 - layout.is_large]
        steps = _NUDGE * cholesky.T @ np.eye(form.population, form.size)
        thetas = np.vstack([theta, *(theta[k] + steps for k in ends)])
        effects = [*b, *(b[k] for k in ends for _ in steps)]
        given = population_terms(form, layout.frozen.coordinates, thetas)[0]
        totals, in_b = np.zeros(len(thetas)), [0.0]
        with np.errstate(all="ignore"):
            if rule.panels != finer.panels:
                change = self._change_between(rule, finer)
                jobs = list(zip(given.values, effects, strict=True))
                totals += list(self._each(lambda job: change(*job).sum(), jobs))
                for k in ends:
                    direction = _NUDGE * (b[len(b) // 2] - b[k]) / np.sqrt(2)
                    up, down = (change(given.values[k], b[k] + s * direction) for s in (1, -1))
                    in_b.append(np.abs(up - down).max() / 2)
            for own, sign in ((rule, 1), (finer, -1)) if layout.is_delayed else ():
                entry = self.placement.put(entry_arrays(layout, own))
                jobs = [(self.program, Population(*one), entry) for one in zip(*given, strict=True)]
                totals += sign * np.array(list(self._each(lambda job: _divisor(*job), jobs)))
            in_theta = totals[len(theta) :].reshape(len(ends), -1) - totals[ends, None]
            slope = np.max([np.abs(in_theta).max(), *in_b]) / _NUDGE
            error = np.array([np.std(totals[: len(theta)], ddof=1), slope])
        return Error(*np.where(np.isfinite(error), error, np.inf).tolist()), totals[: len(theta)]

    def _each(self, work: Callable[[Any], Any], jobs: list[Any]) -> Iterable[Any]:
        def quietly(job: Any) -> Any:
            with np.errstate(all="ignore"):
                return work(job)

        # Shards must meet in the same order.
        return map(work, jobs) if self.placement.mesh else in_threads(quietly, jobs)

    def _change_between(self, rule: Rule, finer: Rule) -> Array:
        """A function of the values and the effects. The events' own times need no rule."""
        layout, form = self.layout, self.program.form
        coarse, fine = (
            tuple(r._replace(events=None) for r in at_risk(layout, own)) for own in (rule, finer)
        )
        arrays, small = (
            (layout.subjects, coarse, fine),
            sum(r.span.weights.size for r in fine) < _ON_HOST_UP_TO,
        )
        if small and layout.blocks.count == 1 and not (form.steps or form.functions):
            own = jax.tree.map(lambda x: x[0], arrays)
            return lambda values, b: _change(form, values, b[0], *own)
        arrays = self.placement.put(arrays)
        return lambda values, b: np.asarray(_changes(self.program, values, b, *arrays))

    def assess(
        self, rule: Rule, points: Paired, tolerance: float = TOLERANCE
    ) -> tuple[Error, Rule]:
        """A rule's error, and the rule to try next: itself, if it is good or can be no finer."""
        if not self.program.form.hazards:
            return Error(0.0, 0.0), rule
        error, better = self.compare(rule, rule.finer(), points)[0], rule
        if not error.within(tolerance) and rule.finer().nodes <= MAX_NODES:
            better = rule.next()
        if self.layout.is_delayed and (q := self.program.form.effects):
            at_entry, level = self.compare(rule, rule.finer_at_entry(), points)[0], rule.entry_level
            affordable = (
                level <= _FINEST_ENTRY_LEVEL
                and len(entry_rule(q, level + 2).points) <= _MOST_ENTRY_POINTS
            )
            if not at_entry.within(tolerance) and affordable:
                better = better.finer_at_entry()
            error = Error(*map(max, error, at_entry))
        return error, better

    def good_rule(self, rule: Rule, points: Paired) -> Rule:
        """The first from this one on, with a margin for the kept draws' own check."""
        while (better := self.assess(rule, points, 0.6 * TOLERANCE)[1]) != rule:
            rule = better
        return rule
