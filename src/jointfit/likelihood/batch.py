"""The hazard and the trajectories of a study's subjects, under several draws at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.blocks import per_subject
from jointfit.arrays.compiling import compiled
from jointfit.arrays.features import SubjectFeatures, TimeFeatures
from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import Span, span
from jointfit.catalog.backend import Array, float64
from jointfit.data.episodes import Intervals
from jointfit.data.study import Study
from jointfit.likelihood.hazard import increments, log_hazards
from jointfit.likelihood.trajectory import Subjects, subjects_given, trajectory, with_centres
from jointfit.quadrature.time import Rule
from jointfit.spec.expression import Association
from jointfit.structure.form import Form
from jointfit.structure.model import FrozenModel

_WORTH_COMPILING = 300  # draws times blocks; below it, NumPy has finished first


def _integrals(form: Form, subjects: Subjects, over: Span) -> list[Array]:
    shares = increments(form, subjects, over).values()
    return [per_subject(own, over.owner, subjects.effects.shape[-1])[None] for own in shares]


def _log_hazards(form: Form, subjects: Subjects, at: TimeFeatures) -> list[Array]:
    return list(log_hazards(form, subjects, at).values())


def _readings(form: Form, subjects: Subjects, at: TimeFeatures) -> list[Array]:
    return [trajectory(form, subjects, a, at.readings[a]) for a in sorted(at.readings)]


def _one(
    form: Form,
    function: Callable[..., Any],
    k: Array,
    values: Array,
    b: Array,
    features: Any,
    data: Any,
) -> Array:
    """`data` has a block axis, which may run over (draw, block)."""
    xp, blocks = (np if isinstance(k, int) else jnp), b.shape[1]
    features, data = jax.tree.map(lambda x: x[k % len(x)], (features, data))
    own = values[k // blocks] if values.ndim == 2 else values[k // blocks, k % blocks]
    results = function(form, subjects_given(form, own, b[k // blocks, k % blocks], features), data)
    return xp.stack(xp.broadcast_arrays(*results, xp.zeros((1, b.shape[-1])))[:-1])


@compiled
def _all(
    static: tuple[Form, Any], values: Array, b: Array, features: SubjectFeatures, data: Any
) -> Array:
    every = jnp.arange(b.shape[0] * b.shape[1])
    return jax.lax.map(lambda k: _one(*static, k, values, b, features, data), every)


class Batch:
    """Results are [draw, hazard or reading, subject].

    Times are [subject] if all the draws share them, and otherwise [draw, subject]. The values
    are [draw, parameter], or have a last axis if each subject has their own.
    """

    def __init__(
        self,
        frozen: FrozenModel,
        study: Study,
        values: np.ndarray,
        b: np.ndarray,
        dense: bool = False,
        calls: int = 1,
    ) -> None:
        """`calls` is about how often it will be asked."""
        self.frozen, self.study, self.values, self.b = frozen, study, values, b
        self.layout = Layout.of(frozen, study, None, dense)
        work = calls * len(values) * max(1, len(study) / 300)
        self.on_host = values.ndim > 2 or (
            work < 3 * _WORTH_COMPILING and not frozen.form.steps and not frozen.form.functions
        )

    def pairs(self, draw: np.ndarray, subject: np.ndarray) -> "Batch":
        """One draw, of a subject for each pair, who carries the pair's values and effects."""
        form, values, b = self.frozen.form, self.values, self.b
        if b.shape[1] < form.varying:
            features = self.layout.features.of(np.arange(len(self.study)))
            b = np.array(
                [with_centres(form, *own, features) for own in zip(values, b, strict=True)]
            )
        own = values[draw, : form.scalars] if values.ndim == 2 else values[draw, :, subject]
        study = replace(self.study.without_visits(), outcomes={}).of(subject)
        return Batch(self.frozen, study, own.T[None], b[draw, :, subject].T[None], dense=True)

    @cached_property
    def _repeated(self) -> Layout:
        blocks = self.layout.blocks
        study = self.study.of(np.tile(blocks.subject.ravel(), len(self.values)))
        return Layout.of(self.frozen, study, blocks.size, blocks.dense)

    def _for(self, *times: np.ndarray) -> tuple[Layout, list[np.ndarray]]:
        if all(t.ndim == 1 for t in times):
            return self.layout, list(times)
        shape, subject = (len(self.values), len(self.study)), self.layout.blocks.subject.ravel()
        return self._repeated, [np.broadcast_to(t, shape)[:, subject].ravel() for t in times]

    def _run(self, function: Callable[..., Any], data: Span | TimeFeatures) -> np.ndarray:
        """[draw, result, node, subject]."""
        blocks, form = self.layout.blocks, self.frozen.form
        values = self.values if self.values.ndim == 2 else blocks.pack(self.values).swapaxes(0, 1)
        arguments = values, blocks.pack(self.b).swapaxes(0, 1), self.layout.subjects, data
        if self.on_host:
            with np.errstate(all="ignore"), float64():
                found = np.array(
                    [
                        _one(form, function, k, *arguments)
                        for k in range(len(self.values) * blocks.count)
                    ]
                )
        else:
            found = np.asarray(_all((form, function), *arguments))
        return blocks.unpack(found.reshape(-1, blocks.count, *found.shape[1:]).swapaxes(0, 1))

    def span(self, low: np.ndarray, high: np.ndarray, rule: Rule) -> Span:
        layout, (low, high) = self._for(low, high)
        return span(layout, self.frozen.spec.events, Intervals.of_everyone(low, high), rule)

    def over(self, own: Span) -> np.ndarray:
        return self._run(_integrals, own)[:, :, 0]

    def cumulative(self, low: np.ndarray, high: np.ndarray, rule: Rule) -> np.ndarray:
        return self.over(self.span(low, high, rule))

    def log_hazards(self, t: np.ndarray) -> np.ndarray:
        layout, (t,) = self._for(t)
        return self._run(_log_hazards, layout.at(t[None], self.frozen.spec.events))[:, :, 0]

    def read(self, readings: Sequence[Association], t: np.ndarray) -> np.ndarray:
        """At times [time, subject], as [draw, reading, time, subject]."""
        found = self._run(_readings, self.layout.at(t, (), readings))
        found = found[:, [sorted(set(readings)).index(reading) for reading in readings]]
        return np.broadcast_to(found, (*found.shape[:2], len(t), len(self.study)))
