"""The No-U-Turn sampler (Hoffman and Gelman 2014), as BlackJAX implements it.

A transition is one move of x and z together, which chooses its own length and its own end. It sees
the same whitened density as the other samplers, so its mass matrix is the identity.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import hmc, nuts

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.sampling.density import State, WhitenedDensity
from jointfit.sampling.kernels.kernel import Kernel, Tuning
from jointfit.sampling.kernels.records import Record, Segment, take_transitions
from jointfit.sampling.metric import Metric
from jointfit.sampling.moves.acceptance import is_on_side
from jointfit.sampling.target import Program, Target

Position = tuple[Array, Array]
"""x and z."""


class Inputs(NamedTuple):
    key_data: Array
    step: Array
    side: Array


def _with_gradient(density: WhitenedDensity, x: Array, z: Array) -> State:
    grad_x, grad_z = density.gradient(x, z)
    return density.state_at(x, z)._replace(grad_x=grad_x, grad_z=grad_z)


def _transition(density: WhitenedDensity, start: State, inputs: Inputs) -> tuple[State, Record]:
    # BlackJAX differentiates the function that it is given, so that is taught our own gradient.
    @jax.custom_vjp
    def log_density(position: Position) -> Array:
        value, _ = forward(position)
        return value

    def forward(position: Position) -> tuple[Array, Position]:
        state = _with_gradient(density, *position)
        return state.log_density, (state.grad_x, state.grad_z)

    def backward(gradient: Position, scale: Array) -> tuple[Position]:
        grad_x, grad_z = gradient
        return ((scale * grad_x, scale * grad_z),)

    log_density.defvjp(forward, backward)
    key = jax.random.wrap_key_data(inputs.key_data, impl="threefry2x32")
    before = hmc.HMCState((start.x, start.z), start.log_density, (start.grad_x, start.grad_z))
    masses = jnp.ones(start.x.size + start.z.size)
    after, info = nuts.build_kernel()(key, before, log_density, inputs.step, masses)

    proposed_x, _ = after.position
    is_allowed = is_on_side(inputs.side, density.metric.theta(proposed_x))
    x, z = jax.tree.map(partial(jnp.where, is_allowed), after.position, before.position)
    state = _with_gradient(density, x, z)
    return state, Record.of(
        state,
        energy=info.energy,
        diverging=info.is_divergent,
        evaluations=info.num_integration_steps + 1,
        acceptance=info.acceptance_rate,
    )


@compiled
def _advance(
    program: Program, target: Target, metric: Metric, state: State, inputs: Inputs, count: Array
) -> Segment:
    transition = partial(_transition, WhitenedDensity(program, target, target, metric))
    return take_transitions(transition, state, inputs, count)


@compiled
def _state_at(program: Program, target: Target, metric: Metric, x: Array, z: Array) -> State:
    return _with_gradient(WhitenedDensity(program, target, target, metric), x, z)


class NUTS(Kernel):
    largest_step = 1.0  # Leapfrog steps on a standard normal become unstable at twice this.

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> Segment:
        inputs = Inputs(
            key_data=rng.integers(2**32, size=(self.batch, 2), dtype=np.uint32),
            step=np.full(self.batch, tuning.step.item()),
            side=self._sides(tuning),
        )
        segment: Segment = _advance(
            self.density.program, self.density.exact, tuning.metric, state, inputs, count
        )
        return segment.first(count)

    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        state: State = _state_at(self.density.program, self.density.exact, metric, x, z)
        return state

    def gradient(self, metric: Metric, x: np.ndarray, z: Array) -> tuple[np.ndarray, np.ndarray]:
        state = self.state_at(metric, x, z)
        return np.asarray(state.grad_x), np.asarray(state.grad_z)
