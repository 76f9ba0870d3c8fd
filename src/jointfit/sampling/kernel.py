"""What the three samplers have in common."""

from copy import copy
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jointfit.catalog.backend import Array
from jointfit.density.target import Target
from jointfit.design.blocks import Layout

DIVERGENT_ENERGY = 1000.0


class Metric(NamedTuple):
    """theta = centre + root @ x makes x roughly standard normal, as z already is."""

    centre: Array
    root: Array

    def whiten(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.solve(self.root, (theta - self.centre).T).T)


class Tuning(NamedTuple):
    metric: Metric
    step: np.ndarray  # one for each kind of move
    reach: float = 1.0  # the widest posterior SD of x, which sets the length of a path


class State(NamedTuple):
    x: Array
    z: Array
    log_density: Array
    of_x: Array  # gradients, for the samplers that take them
    of_z: Array
    b: Array


class Draws(NamedTuple):
    """Consecutive draws of one chain, with the draw axis first."""

    x: np.ndarray
    of_x: np.ndarray
    log_density: np.ndarray
    energy: np.ndarray
    diverging: np.ndarray
    evaluations: np.ndarray
    acceptance: np.ndarray  # [draw, kind of move]


class Kernel:
    """A Markov kernel for one target."""

    uses_gradients = True
    initial_step = np.array([0.3])
    largest_step = 1.0
    # The lengths of the warm-up's stages. The metric is renewed after all but the first and last.
    stages: tuple[int, ...] = (25, 50, 60, 40)

    def __init__(self, layout: Layout, target: Target) -> None:
        self.form, placement = layout.form, layout.form.placement
        shared = target.coordinates if placement.mesh else jax.device_put(target.coordinates)
        self.target = Target(shared, placement.put(target.blocks))
        blocks, size = target.blocks.events.real.shape
        self.z_shape = (blocks, self.form.effects, size)
        # How many draws one compiled call may take: their effects are all held until it returns.
        self.batch = int(np.clip(50_000 // np.prod(self.z_shape), 1, 25))

    def with_blocks(self, **parts: Any) -> Self:
        """The same kernel, with some parts of the target's blocks replaced."""
        other, blocks = copy(self), self.target.blocks
        other.target = self.target._replace(
            blocks=blocks._replace(**self.form.placement.put(parts))
        )
        return other

    def acceptance_target(self, caution: int) -> np.ndarray:
        """`caution` counts the adaptations that divergences have caused."""
        return np.array([(0.85, 0.94, 0.98, 0.995)[caution]])

    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        raise NotImplementedError

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Draws, np.ndarray]:
        """Take `count` draws, at most `batch`. Also returns their random effects."""
        raise NotImplementedError

    def advance_together(
        self, states: list[State], tuning: Tuning, rngs: list[np.random.Generator], count: int
    ) -> list[tuple[State, Draws, Array]]:
        return [
            self.advance(state, tuning, rng, count) for state, rng in zip(states, rngs, strict=True)
        ]

    def normals(self, rng: np.random.Generator, count: int, *shape: int) -> np.ndarray:
        """Noise for `count` draws, padded to a batch. NumPy's is cheaper than compiling JAX's."""
        noise = np.zeros((self.batch, *shape))
        rng.standard_normal(out=noise[:count])
        return noise


def record_draws(step: Any, state: Any, inputs: Any, count: Array) -> tuple[Any, Array, Array]:
    """Run `step(state, input) -> (state, row, b)` `count` times, and keep the rows and effects."""
    batch = len(jax.tree.leaves(inputs)[0])

    def draw(k: Array, carried: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        state, rows, effects = carried
        state, row, b = step(state, jax.tree.map(lambda x: x[k], inputs))
        return state, rows.at[k].set(row), effects.at[k].set(b)

    rows = jax.numpy.zeros((batch, 2 * len(state.x) + 4 + inputs[-1].shape[-1]))
    return jax.lax.fori_loop(
        0, count, draw, (state, rows, jax.numpy.zeros((batch, *state.z.shape)))
    )  # type: ignore[no-any-return]


def as_row(
    state: State, energy: Array, diverging: Array, evaluations: Array, acceptance: Array
) -> Array:
    return jax.numpy.hstack(
        [state.x, state.of_x, state.log_density.sum(), energy, diverging, evaluations, acceptance]
    )


def from_rows(
    result: tuple[State, Array, Array], count: int, on_device: bool = False
) -> tuple[State, Draws, Array]:
    state, rows = result[0], np.array(result[1])[:count]
    effects = result[2] if on_device else np.asarray(result[2])[:count]
    x, of_x, rest = np.split(rows, [len(state.x), 2 * len(state.x)], axis=1)
    return (
        state,
        Draws(x, of_x, rest[:, 0], rest[:, 1], rest[:, 2] > 0, rest[:, 3], rest[:, 4:]),
        effects,
    )
