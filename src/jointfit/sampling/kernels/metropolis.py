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
from jointfit.latent.mixture import Mixture
from jointfit.latent.normal import Expansion, from_values, stencil
from jointfit.sampling.kernels.kernel import (
    Info,
    Kernel,
    Metric,
    State,
    Tuning,
    is_on_side,
    record_draws,
    state_at,
    taken,
)
from jointfit.sampling.kernels.subjects import proposed
from jointfit.sampling.target import Program, Target

_SWEEPS = 4  # for each kept draw
_BLOCK = 6
_WIDER = 1.3  # theta's proposals are wider than its posterior, or chains would stick in the tails


@compiled
def _advance(
    program: Program,
    target: Target,
    metric: Metric,
    masks: Array,
    mixture: Mixture | None,
    state: State,
    inputs: tuple[Array, ...],
    count: Array,
) -> tuple[State, Info, Array]:
    moves = len(masks)  # the first has an empty mask, and moves z

    def draw(state: State, noise: tuple[Array, ...]) -> tuple[State, Info]:
        for_x, for_z, choices, subject_thresholds, thresholds, angles, side = noise

        def move(k: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
            (old, rates), (sweep, kind) = carried, divmod(k, moves)
            angle, on_z = angles[kind], kind == 0
            turned = jnp.cos(angle) * old.x + jnp.sin(angle) * _WIDER * for_x[sweep]
            x = jnp.where(masks[kind], turned, old.x)
            angle = jnp.where(sweep == 0, np.pi / 2, angle)
            z, ratio = proposed(mixture, old.z, for_z[sweep], choices[sweep], angle)
            new = state_at(program, target, metric, x, jnp.where(on_z, z, old.z))
            each = on_z & (new.own - old.own + ratio + subject_thresholds[sweep] > 0)
            change = (new.own - old.own).sum() + new.rest - old.rest
            change += 0.5 * (x @ x - old.x @ old.x) / _WIDER**2
            whole = ~on_z & (change + thresholds[sweep, kind] > 0)
            whole &= is_on_side(side, metric.theta(x))
            rate = (each | whole).mean(dtype=float) / _SWEEPS
            return old.moved_to(new, each, whole), rates.at[kind].add(rate)

        state, rates = jax.lax.fori_loop(0, _SWEEPS * moves, move, (state, jnp.zeros(moves)))
        return state, Info.of(state, jnp.nan, False, _SWEEPS * moves, rates)

    return record_draws(draw, state, inputs, count, moves)


class Metropolis(Kernel):
    uses_gradients = False
    nudge = 0.5  # a step in a trajectory has no slope at any smaller scale
    largest_step = np.pi / 2
    stages = (60, 60, 100, 150, 250, 400, 80)
    _start = staticmethod(compiled(state_at))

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

    def expansion(self, metric: Metric, x: np.ndarray, z: Array = 0.0) -> Expansion:
        points = stencil(self.form.effects).points[..., None]
        shares = [self.state_at(metric, x, self.in_blocks(z + own)).own for own in points]
        return from_values(np.reshape(shares, (len(points), -1)), self.form.effects)

    def slope(self, metric: Metric, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self.expansion(metric, x, z)[0]

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        inputs = (
            self.noise(rng.standard_normal, count, _SWEEPS, self.form.size),
            self.noise(rng.standard_normal, count, _SWEEPS, *self.z_shape),
            self.noise(rng.random, count, _SWEEPS, *self.z_shape[::2]),
            self.noise(rng.standard_exponential, count, _SWEEPS, *self.z_shape[::2]),
            self.noise(rng.standard_exponential, count, _SWEEPS, len(self.masks)),
            # Some short moves let a subject or a block that is far from normal keep moving.
            tuning.step * np.minimum(rng.uniform(0.2, 2, (self.batch, len(self.masks))), 1),
            self.sides(tuning),
        )
        given = self.target, tuning.metric, self.masks, self.moves.mixture
        return taken(_advance(self.program, *given, state, inputs, count), count)
