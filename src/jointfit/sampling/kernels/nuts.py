"""BlackJAX's No-U-Turn sampler, on the same whitened and transported target."""

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import hmc, nuts

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.sampling.kernels.hmc import GradientKernel, state_at
from jointfit.sampling.kernels.kernel import (
    Info,
    Metric,
    State,
    Tuning,
    record_draws,
    taken,
)
from jointfit.sampling.target import Program, Target

_state_at = compiled(state_at)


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
        at = state_at(program, target, metric, *position)
        return at.log_density, (at.grad_x, at.grad_z)

    log_density.defvjp(
        forward, lambda gradient, scale: ((scale * gradient[0], scale * gradient[1]),)
    )
    kernel, mass = nuts.build_kernel(), jnp.ones(state.x.size + state.z.size)

    def transition(start: State, noise: tuple[Array, ...]) -> tuple[State, Info]:
        key, (step,) = noise
        before = hmc.HMCState((start.x, start.z), start.log_density, (start.grad_x, start.grad_z))
        after, info = kernel(
            jax.random.wrap_key_data(key, impl="threefry2x32"), before, log_density, step, mass
        )
        state = state_at(program, target, metric, *after.position)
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
    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        state: State = _state_at(self.program, self.target, metric, x, z)
        return state

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        inputs = (
            rng.integers(2**32, size=(self.batch, 2), dtype=np.uint32),
            np.tile(tuning.step, (self.batch, 1)),
        )
        return taken(
            _advance(self.program, self.target, tuning.metric, state, inputs, count), count
        )
