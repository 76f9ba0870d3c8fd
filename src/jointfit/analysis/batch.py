"""The hazard function, evaluated for a study's subjects under several draws at once."""

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array, float64
from jointfit.data.study import Study
from jointfit.density.hazard import increments, log_hazards, reader, subjects_given
from jointfit.density.markers import per_subject
from jointfit.design.blocks import Layout, Span
from jointfit.design.design import Design
from jointfit.design.features import SubjectFeatures, TimeFeatures
from jointfit.design.form import Form
from jointfit.design.quadrature import Rule
from jointfit.spec.syntax import Node


def _over_draws_and_blocks(
    function: Array, values: Array, b: Array, data: Array, by_draw: bool
) -> Array:
    """`data` has a block axis, which runs over (draw, block) when `by_draw`."""
    draws, blocks = b.shape[:2]

    def one(k: Array) -> Array:
        own = (
            jax.tree.map(lambda x: x[k % blocks], data[0]),
            jax.tree.map(lambda x: x[k if by_draw else k % blocks], data[1]),
        )
        return function(values[k // blocks], b[k // blocks, k % blocks], *own)

    results = jax.lax.map(one, jnp.arange(draws * blocks))
    return results.reshape(draws, blocks, *results.shape[1:])


@compiled
def _cumulative(
    form: Form, values: Array, b: Array, features: SubjectFeatures, span: Span
) -> Array:
    def one(values: Array, b: Array, features: SubjectFeatures, span: Span) -> Array:
        shares = increments(form, subjects_given(form, values, b, features), span)
        return jnp.stack([per_subject(share, span.owner, b.shape[-1]) for share in shares])

    return _over_draws_and_blocks(one, values, b, (features, span), len(span.weights) > b.shape[1])


@compiled
def _at(
    static: tuple[Form, tuple[Node, ...]],
    values: Array,
    b: Array,
    features: SubjectFeatures,
    at: TimeFeatures,
) -> Array:
    form, nodes = static

    def one(values: Array, b: Array, features: SubjectFeatures, at: TimeFeatures) -> Array:
        subjects = subjects_given(form, values, b, features)
        results = (
            map(reader(form, subjects, at, True, {}), nodes)
            if nodes
            else log_hazards(form, subjects, at)
        )
        return jnp.stack([jnp.broadcast_to(result, (1, b.shape[-1]))[0] for result in results])

    return _over_draws_and_blocks(one, values, b, (features, at), len(at.baselines[0]) > b.shape[1])


class Batch:
    """Results are [draw, hazard or expression, subject].

    Times are [subject] if all the draws share them, and otherwise [draw, subject].
    """

    def __init__(
        self, design: Design, study: Study, values: np.ndarray, b: np.ndarray, dense: bool = False
    ) -> None:
        self.design, self.study, self.values, self.b = design, study, values, b
        self.layout = Layout(design, study, dense=dense)
        self.features = self.layout.subjects()
        self._repeated: Layout | None = None

    def _for(self, *times: np.ndarray) -> tuple[Layout, list[np.ndarray]]:
        if all(t.ndim == 1 for t in times):
            return self.layout, list(times)
        subject, draws = self.layout.subject.ravel(), len(self.values)
        if self._repeated is None:
            self._repeated = Layout(
                self.design,
                self.study.of(np.tile(subject, draws)),
                self.layout.size,
                self.layout.dense,
            )
        return self._repeated, [
            np.broadcast_to(t, (draws, len(self.study)))[:, subject].ravel() for t in times
        ]

    def _run(self, function: Array, static: object, data: Span | TimeFeatures) -> np.ndarray:
        with float64():
            b = self.layout.pack(self.b).swapaxes(0, 1)
            return self.layout.unpack(
                np.asarray(function(static, self.values, b, self.features, data)).swapaxes(0, 1)
            )

    def span(self, low: np.ndarray, high: np.ndarray, rule: Rule) -> Span:
        layout, (low, high) = self._for(low, high)
        return layout.span(low, high, rule)

    def over(self, span: Span) -> np.ndarray:
        return self._run(_cumulative, self.design.form, span)

    def cumulative(self, low: np.ndarray, high: np.ndarray, rule: Rule) -> np.ndarray:
        return self.over(self.span(low, high, rule))

    def read(self, nodes: tuple[Node, ...], t: np.ndarray) -> np.ndarray:
        """Expressions of the trajectories, at times t."""
        layout, (t,) = self._for(t)
        return self._run(_at, (self.design.form, nodes), layout.at(t[None]))

    def log_hazards(self, t: np.ndarray) -> np.ndarray:
        return self.read((), t)
