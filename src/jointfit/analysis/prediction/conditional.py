"""A subject's future, given their measurements and no event by the landmark.

For each draw of theta, the random effects are integrated by a rule centred on the subject's own
posterior. Each subject's rules are refined for them alone, so the batch changes nothing.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from jointfit.analysis.centring import centre, normalised
from jointfit.analysis.prediction.setup import future_of, initial_rule
from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array, float64
from jointfit.data.study import Study
from jointfit.density.build import markers_at
from jointfit.density.hazard import subjects_given
from jointfit.density.incidence import Future, incidences
from jointfit.density.population import Population, population
from jointfit.density.target import Block, block_terms
from jointfit.density.transport import Centring
from jointfit.design.blocks import Layout
from jointfit.design.design import Design
from jointfit.design.form import Form
from jointfit.design.quadrature import Rule, is_affordable, normal_rule, sobol_rule
from jointfit.sampling.resources import available_threads

TOLERANCE = 5e-4  # of a risk
_DRAWS_AT_ONCE = 8
_DRAWS_FOR_ONE = 64  # for one subject, the calls would cost more than the arithmetic
_MOST_POINTS = 8200
_MOST_PANELS = 16
_SAMPLES = 8  # of the random effects, for each draw
_NUMBERS_AT_ONCE = 20_000_000


class Outlook(NamedTuple):
    subjects: np.ndarray  # their positions in the study
    risk: np.ndarray  # [draw, cause, horizon, subject]
    error: np.ndarray  # [subject]
    # Equally weighted samples, _SAMPLES for each draw, if they were asked for.
    sampled_risk: np.ndarray | None = None
    sampled_effects: np.ndarray | None = None


@compiled
def _at_points(
    form: Form, given: Population, block: Block, centring: Centring, points: Array, future: Future
) -> tuple[Array, Array, Array]:
    """The log weight, the effects and the incidences, each as [draw, point, ..., subject]."""

    def under(population: Population) -> tuple[Array, Array, Array]:
        def at(point: Array) -> tuple[Array, Array, Array]:
            own, _, b = block_terms(form, population, centring.place(point), block)
            subjects = subjects_given(form, population.values, b, block.events.subjects)
            return own + 0.5 * point @ point, b, incidences(form, subjects, future)

        return jax.vmap(at)(points)

    return jax.lax.map(under, given)  # type: ignore[no-any-return]


class _Group:
    """Subjects who share one block of arrays and one resolution."""

    def __init__(
        self, design: Design, study: Study, horizons: np.ndarray, values: np.ndarray, size: int
    ) -> None:
        self.form, self.study, self.horizons, self.values = design.form, study, horizons, values
        self.layout = Layout(design, study, size, dense=True)
        self.markers = markers_at(self.layout, values.mean(0))
        # The first few serve for centring and for measuring the error, so they span the chains.
        self.trial = values[np.linspace(0, len(values) - 1, _DRAWS_AT_ONCE).astype(int)]

    def arrays(self, rule: Rule) -> tuple[Block, Future]:
        events = self.layout.events(rule, divisor=False)  # it is free of b, and cancels
        both = (
            Block(self.markers, events),
            future_of(self.layout, self.study.records.exit, self.horizons, rule),
        )
        return jax.device_put(jax.tree.map(lambda x: x[0], both))  # type: ignore[no-any-return]

    def evaluate(
        self,
        values: np.ndarray,
        arrays: tuple[Block, Future],
        centring: Centring,
        rule: tuple[np.ndarray, np.ndarray],
    ) -> tuple[np.ndarray, ...]:
        count = _DRAWS_AT_ONCE if len(values) <= _DRAWS_AT_ONCE else _DRAWS_FOR_ONE
        given = population(self.form, np.resize(values, (count, values.shape[1])))
        found = _at_points(self.form, given, arrays[0], centring, rule[0], arrays[1])
        log_weights, b, risk = (np.asarray(part)[: len(values)] for part in found)
        return normalised(log_weights + rule[1][:, None]), b, risk

    def risks(self, values: np.ndarray, *under: Array) -> np.ndarray:
        parts, count = [], _DRAWS_FOR_ONE if self.layout.size == 1 else _DRAWS_AT_ONCE
        for start in range(0, len(values), count):
            weights, _, risk = self.evaluate(values[start : start + count], *under)
            parts.append(
                np.einsum(
                    "spn,spkhn->skhn", weights, np.where(weights[:, :, None, None] > 0, risk, 0)
                )
            )
        return np.concatenate(parts)

    def samples(
        self, arrays: tuple[Block, Future], centring: Centring
    ) -> tuple[np.ndarray, np.ndarray]:
        """Systematic resampling of Sobol points, which have no grid for quantiles to stick to."""
        rule, risks, effects = sobol_rule(self.form.effects, 1), [], []
        centring = centring._replace(root=1.1 * centring.root)
        for start in range(0, len(self.values), _DRAWS_AT_ONCE):
            weights, b, risk = self.evaluate(
                self.values[start : start + _DRAWS_AT_ONCE], arrays, centring, rule
            )
            offsets = (0.6180339887 * (1 + start + np.arange(len(b)))) % 1
            levels = (np.arange(_SAMPLES) + offsets[:, None]) / _SAMPLES
            chosen = (np.cumsum(weights, 1)[:, None, :-1] < levels[..., None, None]).sum(2)
            effects += list(np.take_along_axis(b, chosen[:, :, None], 1))
            risks += list(np.take_along_axis(risk, chosen[:, :, None, None], 1))
        return np.concatenate(risks), np.concatenate(effects)


def _with_survival(risk: np.ndarray) -> np.ndarray:
    return np.concatenate([risk, np.maximum(1 - risk.sum(1, keepdims=True), 0)], 1)


def _solve(
    group: _Group, subjects: np.ndarray, rule: Rule, level: int, sampled: bool
) -> tuple[Outlook, np.ndarray, np.ndarray]:
    """The outlook of those whose error is small, and who needs more points and more panels.

    A rule's error hardly varies between draws. So all of them get cheap rules, and the error
    that much finer ones reveal at a few is then taken out of all.
    """
    q, n = group.form.effects, len(subjects)
    arrays, points, more = group.arrays(rule), normal_rule(q, level), normal_rule(q, level + 2)
    centring = centre(
        lambda c: group.evaluate(group.trial, arrays, c, more)[0].mean(0),
        more[0],
        group.layout.size,
    )
    cheap, *finer = (
        _with_survival(group.risks(group.trial, own, centring, nodes))
        for own, nodes in ((arrays, points), (arrays, more), (group.arrays(rule.finer()), points))
    )
    # What the correction leaves: its scatter, and the finer rule's own error, a fraction of it.
    in_effects, in_time = (
        (np.abs((fine - cheap).mean(0)) / (5 if q > 3 else 10) + (fine - cheap).std(0) / 2).max(
            (0, 1)
        )[:n]
        for fine in finer
    )
    more_points = ~(in_effects < TOLERANCE)
    if more_points.any():
        more_points &= is_affordable(q, level + 4, _MOST_POINTS)
    more_panels = ~(in_time < TOLERANCE) & (rule.panels < _MOST_PANELS)
    done = np.flatnonzero(~more_points & ~more_panels)
    if len(done) < n / 2:  # regroup, so that little work is wasted on those who failed
        return Outlook(subjects[:0], cheap[..., :0], in_time[:0]), more_points, more_panels
    risk = _with_survival(group.risks(group.values, arrays, centring, points))
    for fine in finer:
        risk *= (fine.mean(0) + 1e-12) / (cheap.mean(0) + 1e-12)
    risk = risk[:, :-1] / risk.sum(1, keepdims=True)
    extras = [part[..., done] for part in group.samples(arrays, centring)] if sampled else []
    return (
        Outlook(subjects[done], risk[..., done], (in_effects + in_time)[done], *extras),
        more_points,
        more_panels,
    )


def outlooks(
    design: Design, study: Study, horizons: np.ndarray, values: np.ndarray, sampled: bool
) -> Iterator[Outlook]:
    """`study` ends at each subject's landmark, and `horizons` is [horizon, subject]."""
    first = (initial_rule(design, design.origin == 0), -1 if design.form.effects <= 3 else 0)
    waiting = {first: np.arange(len(study))}

    def work(
        subjects: np.ndarray, rule: Rule, level: int, size: int
    ) -> tuple[Outlook, np.ndarray, np.ndarray]:
        with float64():
            group = _Group(design, study.of(subjects), horizons[:, subjects], values, size)
            return _solve(group, subjects, rule, level, sampled)

    with ThreadPoolExecutor(available_threads()) as pool:
        while waiting:
            rule, level = key = min(waiting, key=lambda key: (key[1], key[0].panels))
            queue = np.sort(waiting.pop(key))
            each = (
                len(normal_rule(design.form.effects, level + 2)[0])
                * len(horizons)
                * rule.nodes
                * 20
            )
            size = next(
                s for s in (32, 4, 1) if s == 1 or (len(queue) >= s and s * each < _NUMBERS_AT_ONCE)
            )
            groups = np.split(queue, range(size, len(queue), size))
            for subjects, (outlook, more_points, more_panels) in zip(
                groups,
                pool.map(work, groups, *([x] * len(groups) for x in (rule, level, size))),
                strict=True,
            ):
                if len(outlook.subjects):
                    yield outlook
                left = ~np.isin(subjects, outlook.subjects)
                for points, panels in {*zip(more_points[left], more_panels[left], strict=True)}:
                    key = (rule.finer() if panels else rule, level + 2 * int(points))
                    members = subjects[left & (more_points == points) & (more_panels == panels)]
                    waiting[key] = np.append(waiting.get(key, subjects[:0]), members)
