"""What the samplers have in common."""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array, namespace
from jointfit.latent.mixture import COVERING, EXPLORED, FITTED, Mixture
from jointfit.latent.normal import Expansion
from jointfit.likelihood.population import constrain, recoded
from jointfit.sampling.kernels.subjects import SubjectMoves
from jointfit.sampling.target import Program, Target, log_density
from jointfit.structure.coordinates import CentreSite

DIVERGENT_ENERGY = 1000.0


class Metric(NamedTuple):
    """theta = centre + cholesky @ x makes x roughly standard normal, as z already is. So are the
    centres' coordinates, which come last and which the cholesky leaves out."""

    centre: Array
    cholesky: Array

    def theta(self, x: Array) -> Array:
        return self.centre + _leading(x, self.cholesky.T)

    def in_x(self, grad_theta: Array) -> Array:
        return _leading(grad_theta, self.cholesky)

    def whiten(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(_leading(theta - self.centre, np.linalg.inv(self.cholesky).T))

    @property
    def axes(self) -> np.ndarray:
        """Unit steps in x, for the population's parameters."""
        return np.eye(len(self.cholesky), len(self.centre))


def _leading(x: Array, matrix: Array) -> Array:
    if x.shape[-1] == (count := len(matrix)):
        return x @ matrix
    return namespace(x, matrix).concatenate([x[..., :count] @ matrix, x[..., count:]], -1)


class Tuning(NamedTuple):
    metric: Metric
    step: np.ndarray  # one for each kind of move
    reach: float = 1.0  # the widest posterior SD of x, which sets the length of a path
    side: np.ndarray | float = 0.0  # the sign that each part of theta must keep, or 0 for either


def is_on_side(side: Array, theta: Array) -> Array:
    return (side * theta >= 0).all(-1)


class State(NamedTuple):
    x: Array
    z: Array
    own: Array  # [block, subject]: each one's share of the log density
    rest: Array
    b: Array
    grad_x: Array  # near x, for the samplers that take gradients
    grad_z: Array

    @property
    def log_density(self) -> Array:
        return self.own.sum() + self.rest

    def moved_to(self, new: "State", subjects: Array, whole: Array) -> "State":
        """With the shares of some subjects from another state, or the `whole` of it."""
        each = subjects | whole
        chosen = (whole, each[:, None], each, whole, each[:, None], whole, whole)
        return State(*(jnp.where(*parts) for parts in zip(chosen, new, self, strict=True)))


def state_at(program: Program, target: Target, metric: Metric, x: Array, z: Array) -> State:
    """With no gradient."""
    own, rest, b = log_density(program, target, metric.theta(x), z)
    return State(x, z, jnp.where(jnp.isnan(own), -jnp.inf, own), rest, b, 0 * x, jnp.zeros(()))


class Info(NamedTuple):
    """What is kept of a draw, or of consecutive draws with the draw axis first."""

    x: Array
    grad_x: Array
    log_density: Array
    energy: Array
    diverging: Array
    evaluations: Array
    acceptance: Array  # for each kind of move

    @classmethod
    def of(
        cls, state: State, energy: Array, diverging: Array, evaluations: Array, acceptance: Array
    ) -> "Info":
        counted = (
            jnp.asarray(diverging),
            jnp.asarray(evaluations, float),
            jnp.atleast_1d(acceptance),
        )
        return cls(state.x, state.grad_x, state.log_density, jnp.asarray(energy, float), *counted)


def side_by_side(blocks: Array) -> np.ndarray:
    """[block, ..., subject] to [..., subject]."""
    return np.concatenate(np.asarray(blocks), -1)


class Kernel:
    """A Markov kernel for one target."""

    uses_gradients = True
    has_paces = False
    nudge = 0.02  # posterior SDs, for differences. Single precision rules out much less.
    initial_step = np.array([0.3])
    largest_step = 2.3
    # The lengths of the warm-up's stages. The metric is renewed after all but the first and last.
    stages: tuple[int, ...] = (25, 50, 60, 40)

    def __init__(self, layout: Layout, target: Target) -> None:
        self.layout, self.form, self.placement = layout, layout.frozen.form, layout.blocks.placement
        self.program = Program(self.form, self.placement)
        self.coordinates = target.coordinates
        self.target = Target(self._shared(), *self.placement.put(target[1:]))
        self.z_shape = (layout.blocks.count, self.form.effects, layout.blocks.size)
        pace = None if layout.is_large or not self.has_paces else layout.blocks.real[:, None] * 1.0
        mixture, frozen = None, layout.frozen
        if self.form.effects and (not frozen.is_log_concave or frozen.has_curved_hazard):
            count = (
                FITTED if frozen.is_nonlinear else EXPLORED if frozen.may_have_modes else COVERING
            )
            mixture = Mixture.standard(*self.z_shape, count)
        # These two are also kept whole and on the host, for warm-up and for checkpoints.
        self.site, self.whole_moves = target.site, SubjectMoves(pace, mixture)
        self.moves = self.placement.put(self.whole_moves)
        # How many draws one compiled call may take: their effects are all held until it returns.
        self.batch = int(np.clip(50_000 // (np.prod(self.z_shape) or 1), 1, 25))

    def _shared(self) -> Any:
        return self.coordinates if self.placement.mesh else jax.device_put(self.coordinates)

    def with_centres(self, site: CentreSite | None) -> Self:
        other = copy(self)
        other.coordinates = self.coordinates._replace(centres=site)
        other.target = self.target._replace(coordinates=other._shared())
        return other

    def values(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(constrain(self.form, self.coordinates, theta).values)

    def in_models_coordinates(self, theta: np.ndarray) -> np.ndarray:
        return recoded(self.form, self.coordinates, self.layout.frozen.coordinates, theta)

    def with_target(self, **parts: Any) -> Self:
        other = copy(self)
        other.site = parts.get("site", self.site)
        other.target = self.target._replace(**self.placement.put(parts))
        return other

    def with_moves(self, moves: SubjectMoves) -> Self:
        other = copy(self)
        other.whole_moves, other.moves = moves, self.placement.put(moves)
        return other

    def moving_z(self) -> Self:
        """With every subject moving along theta's paths."""
        pace = self.layout.blocks.real[:, None] * 1.0
        return self.with_moves(self.whole_moves._replace(pace=pace))

    @property
    def holds_z(self) -> bool:
        """Whether theta moves alone, with z held."""
        return self.has_paces and self.moves.pace is None

    @property
    def thinning(self) -> int:
        """Transitions for each draw that is kept. Along ridges they are cheap, but short."""
        return (
            (8 if self.holds_z else 3) if self.layout.frozen.is_nonlinear and self.has_paces else 1
        )

    def acceptance_target(self, caution: int) -> np.ndarray:
        """`caution` counts the adaptations that divergences have caused."""
        return np.array([(0.85, 0.94, 0.98, 0.995)[caution]])

    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        raise NotImplementedError

    def gradient(self, metric: Metric, x: np.ndarray, z: Array) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def expansion(self, metric: Metric, x: np.ndarray) -> Expansion:
        """Of each subject's log density in z."""
        raise NotImplementedError

    def slope(self, metric: Metric, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Of each subject's log density, at or around z [effect, subject or 1]."""
        raise NotImplementedError

    def in_blocks(self, values: np.ndarray) -> np.ndarray:
        """[..., subject or 1] to [block, ..., subject]."""
        count, _, size = self.z_shape
        whole = np.broadcast_to(values, (*values.shape[:-1], count * size))
        return np.stack(np.split(whole, count, -1))

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        """Take `count` draws, at most `batch`. Also returns their random effects."""
        raise NotImplementedError

    def advance_together(
        self, states: list[State], tuning: Tuning, rngs: list[np.random.Generator], count: int
    ) -> list[tuple[State, Info, Array]]:
        return [
            self.advance(state, tuning, rng, count) for state, rng in zip(states, rngs, strict=True)
        ]

    def sides(self, tuning: Tuning) -> np.ndarray:
        """The signs to keep, for each draw of a batch."""
        return np.full((self.batch, self.form.size), tuning.side)

    def noise(self, draw: Callable[..., Any], count: int, *shape: int) -> np.ndarray:
        """For `count` draws, padded to a batch. NumPy's is cheaper than compiling JAX's."""
        noise = np.zeros((self.batch, *shape))
        draw(out=noise[:count])
        return noise


def record_draws(
    step: Callable[[State, Any], tuple[State, Info]],
    state: State,
    inputs: Any,
    count: Array,
    moves: int = 1,
) -> tuple[State, Info, Array]:
    """Run `step` on the first `count` of the inputs, and keep each draw's record and effects."""

    def draw(k: Array, carried: tuple[State, Any]) -> tuple[State, Any]:
        state, info = step(carried[0], jax.tree.map(lambda x: x[k], inputs))
        return state, jax.tree.map(
            lambda kept, new: kept.at[k].set(new), carried[1], (info, state.b)
        )

    batch, blank = (
        len(jax.tree.leaves(inputs)[0]),
        (Info.of(state, 0.0, False, 0, jnp.zeros(moves)), state.b),
    )
    empty = jax.tree.map(lambda x: jnp.zeros((batch, *x.shape), x.dtype), blank)
    state, (info, effects) = jax.lax.fori_loop(0, count, draw, (state, empty))
    return state, info, effects


def taken(
    result: tuple[State, Info, Array], count: int, on_device: bool = False
) -> tuple[State, Info, Array]:
    state, info, effects = result
    info = Info(*(np.array(part)[:count] for part in info))
    return state, info, effects if on_device else np.asarray(effects)[:count]
