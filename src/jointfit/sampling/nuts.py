"""BlackJAX's No-U-Turn sampler, on the same whitened and transported target."""

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import hmc, nuts

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.density.target import Target
from jointfit.design.form import Form
from jointfit.sampling.hmc import state_at
from jointfit.sampling.kernel import (
    Draws,
    Kernel,
    Metric,
    State,
    Tuning,
    as_row,
    from_rows,
    record_draws,
)

_state_at = compiled(state_at)


@compiled
def _advance(
    form: Form,
    target: Target,
    metric: Metric,
    state: State,
    inputs: tuple[Array, ...],
    count: Array,
) -> tuple[State, Array, Array]:
    @jax.custom_vjp
    def log_density(position: tuple[Array, Array]) -> Array:
        return forward(position)[0]

    def forward(position: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        at = state_at(form, target, metric, *position)
        return at.log_density, (at.of_x, at.of_z)

    log_density.defvjp(
        forward, lambda gradient, scale: ((scale * gradient[0], scale * gradient[1]),)
    )
    kernel, mass = nuts.build_kernel(), jnp.ones(state.x.size + state.z.size)

    def transition(start: State, noise: tuple[Array, ...]) -> tuple[State, Array, Array]:
        key, (step,) = noise
        before = hmc.HMCState((start.x, start.z), start.log_density, (start.of_x, start.of_z))
        after, info = kernel(
            jax.random.wrap_key_data(key, impl="threefry2x32"), before, log_density, step, mass
        )
        state = state_at(form, target, metric, *after.position)
        return (
            state,
            as_row(
                state,
                info.energy,
                info.is_divergent,
                info.num_integration_steps + 1,
                info.acceptance_rate,
            ),
            state.b,
        )

    return record_draws(transition, state, inputs, count)


class NUTS(Kernel):
    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        state: State = _state_at(self.form, self.target, metric, x, z)
        return state

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Draws, np.ndarray]:
        inputs = (
            rng.integers(2**32, size=(self.batch, 2), dtype=np.uint32),
            np.tile(tuning.step, (self.batch, 1)),
        )
        return from_rows(
            _advance(self.form, self.target, tuning.metric, state, inputs, count), count
        )
