"""A Metropolis sampler that takes no derivative.

Subjects are independent given theta, so all of z is proposed at once and accepted subject by
subject. Then theta moves, block by block. Each proposal is a partial rotation towards fresh
normal noise (Crank-Nicolson), which leaves the whitened posterior's normal part invariant.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.latent.normal import Expansion, from_values, stencil
from jointfit.sampling.kernels.kernel import (
    Info,
    Kernel,
    Metric,
    State,
    Tuning,
    record_draws,
    taken,
)
from jointfit.sampling.target import Program, Target, log_density

_SWEEPS = 4  # for each kept draw
_BLOCK = 6
_WIDER = 1.3  # theta's proposals are wider than its posterior, or chains would stick in the tails


def _state_at(program: Program, target: Target, metric: Metric, x: Array, z: Array) -> State:
    """`log_density` holds each subject's share, with the rest in a last column of its own."""
    own, rest, b = log_density(program, target, metric.theta(x), z)
    shares = jnp.concatenate([own, jnp.full((len(own), 1), rest / len(own))], 1)
    return State(x, z, shares, jnp.zeros_like(x), jnp.zeros(()), b)


@compiled
def _advance(
    program: Program,
    target: Target,
    metric: Metric,
    masks: Array,
    state: State,
    inputs: tuple[Array, ...],
    count: Array,
) -> tuple[State, Info, Array]:
    moves = len(masks)  # the first has an empty mask, and moves z

    def draw(state: State, noise: tuple[Array, ...]) -> tuple[State, Info]:
        grad_x, grad_z, subject_thresholds, thresholds, angles = noise

        def move(k: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
            (old, rates), (sweep, kind) = carried, divmod(k, moves)
            cos, sin, on_z = jnp.cos(angles[kind]), jnp.sin(angles[kind]), kind == 0
            x = jnp.where(masks[kind], cos * old.x + sin * _WIDER * grad_x[sweep], old.x)
            z = jnp.where(on_z, cos * old.z + sin * grad_z[sweep], old.z)
            new = _state_at(program, target, metric, x, z)
            change = new.log_density - old.log_density
            each = change[:, :-1] + 0.5 * (z**2 - old.z**2).sum(1) > subject_thresholds[sweep]
            whole = (
                change.sum() + 0.5 * (x @ x - old.x @ old.x) / _WIDER**2 > thresholds[sweep, kind]
            )
            taken = jnp.where(on_z, each, whole)
            shares = jnp.concatenate([taken, jnp.full((len(taken), 1), whole & ~on_z)], 1)
            state = old._replace(
                x=jnp.where(whole, x, old.x),
                z=jnp.where(taken[:, None], z, old.z),
                b=jnp.where(taken[:, None], new.b, old.b),
                log_density=jnp.where(shares, new.log_density, old.log_density),
            )
            return state, rates.at[kind].add(taken.mean(dtype=float) / _SWEEPS)

        state, rates = jax.lax.fori_loop(0, _SWEEPS * moves, move, (state, jnp.zeros(moves)))
        return state, Info.of(state, jnp.nan, False, _SWEEPS * moves, rates)

    return record_draws(draw, state, inputs, count, moves)


class Metropolis(Kernel):
    uses_gradients = False
    largest_step = np.pi / 2
    stages = (60, 60, 100, 150, 250, 400, 80)
    _start = staticmethod(compiled(_state_at))

    def __init__(self, layout: Layout, target: Target) -> None:
        super().__init__(layout, target)
        blocks = np.array_split(np.arange(self.form.size), -(-self.form.size // _BLOCK))
        self.masks = np.array(
            [np.isin(np.arange(self.form.size), block) for block in [np.arange(0), *blocks]]
        )
        self.initial_step = np.full(len(self.masks), 0.3)

    def acceptance_target(self, caution: int) -> np.ndarray:
        return np.array([0.6] + [0.3] * (len(self.masks) - 1))

    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        state: State = self._start(self.program, self.target, metric, x, z)
        return state

    def expansion(self, metric: Metric, x: np.ndarray) -> Expansion:
        points, zeros = stencil(self.form.effects).points, np.zeros(self.z_shape)
        shares = [
            np.asarray(self.state_at(metric, x, zeros + z[:, None]).log_density) for z in points
        ]
        return from_values(np.array(shares)[..., :-1].reshape(len(points), -1), self.form.effects)

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        blocks, _, size = self.z_shape
        subject_thresholds = np.zeros((self.batch, _SWEEPS, blocks, size))
        rng.standard_exponential(out=subject_thresholds[:count])
        inputs = (
            self.normals(rng, count, _SWEEPS, self.form.size),
            self.normals(rng, count, _SWEEPS, *self.z_shape),
            -subject_thresholds,
            -rng.standard_exponential((self.batch, _SWEEPS, len(self.masks))),
            # Some short moves let a subject or a block that is far from normal keep moving.
            tuning.step * np.minimum(rng.uniform(0.2, 2, (self.batch, len(self.masks))), 1),
        )
        return taken(
            _advance(self.program, self.target, tuning.metric, self.masks, state, inputs, count),
            count,
        )
