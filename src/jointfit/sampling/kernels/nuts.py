"""BlackJAX's No-U-Turn sampler, on the same whitened and transported target."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import hmc, nuts

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.sampling.kernels.hmc import GradientKernel
from jointfit.sampling.kernels.kernel import (
    Info,
    Metric,
    State,
    Tuning,
    is_on_side,
    record_draws,
    state_at,
    taken,
)
from jointfit.sampling.target import Program, Target, gradient


def _with_gradient(program: Program, target: Target, metric: Metric, x: Array, z: Array) -> State:
    grad_theta, grad_z = gradient(program, target, metric.theta(x), z)
    state = state_at(program, target, metric, x, z)
    return state._replace(grad_x=metric.in_x(grad_theta), grad_z=grad_z)


_state_at = compiled(_with_gradient)


@compiled
def _advance(
    program: Program,
    target: Target,
    metric: Metric,
    state: State,
    inputs: tuple[Array, ...],
    count: Array,
) -> tuple[State, Info, Array]:
    @jax.custom_vjp
    def log_density(position: tuple[Array, Array]) -> Array:
        return forward(position)[0]

    def forward(position: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        at = _with_gradient(program, target, metric, *position)
        return at.log_density, (at.grad_x, at.grad_z)

    log_density.defvjp(
        forward, lambda gradient, scale: ((scale * gradient[0], scale * gradient[1]),)
    )
    kernel, mass = nuts.build_kernel(), jnp.ones(state.x.size + state.z.size)

    def transition(start: State, noise: tuple[Array, ...]) -> tuple[State, Info]:
        key, (step,), side = noise
        before = hmc.HMCState((start.x, start.z), start.log_density, (start.grad_x, start.grad_z))
        after, info = kernel(
            jax.random.wrap_key_data(key, impl="threefry2x32"), before, log_density, step, mass
        )
        allowed = is_on_side(side, metric.theta(after.position[0]))
        x, z = jax.tree.map(partial(jnp.where, allowed), after.position, before.position)
        state = _with_gradient(program, target, metric, x, z)
        return (
            state,
            Info.of(
                state,
                info.energy,
                info.is_divergent,
                info.num_integration_steps + 1,
                info.acceptance_rate,
            ),
        )

    return record_draws(transition, state, inputs, count)


class NUTS(GradientKernel):
    largest_step = 1.0

    def gradient(self, metric: Metric, x: np.ndarray, z: Array) -> tuple[np.ndarray, np.ndarray]:
        state = self.state_at(metric, x, z)
        return np.asarray(state.grad_x), np.asarray(state.grad_z)

    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        state: State = _state_at(self.program, self.target, metric, x, z)
        return state

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        inputs = (
            rng.integers(2**32, size=(self.batch, 2), dtype=np.uint32),
            np.tile(tuning.step, (self.batch, 1)),
            self.sides(tuning),
        )
        return taken(
            _advance(self.program, self.target, tuning.metric, state, inputs, count), count
        )
