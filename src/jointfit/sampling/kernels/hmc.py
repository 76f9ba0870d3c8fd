"""Split Hamiltonian Monte Carlo.

The whitened posterior is close to a standard normal, whose flow is a rotation. The integrator
takes that rotation exactly, and its kicks come only from the rest of the density.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.latent.normal import Expansion, from_gradients
from jointfit.quadrature.effects import sigma_points
from jointfit.sampling.kernels.kernel import (
    DIVERGENT_ENERGY,
    Info,
    Kernel,
    Metric,
    State,
    Tuning,
    record_draws,
    taken,
)
from jointfit.sampling.target import Program, Target, value_and_gradient

# A quarter turn gives independent draws of a normal. Near a half turn, draws only change sign,
# which flatters the bulk ESS while the tails stop mixing.
_PATH = (0.9, 2.3)
_MOST_STEPS = 200


def state_at(program: Program, target: Target, metric: Metric, x: Array, z: Array) -> State:
    value, grad_theta, grad_z, b = value_and_gradient(program, target, metric.theta(x), z)
    return State(x, z, value, grad_theta @ metric.cholesky, grad_z, b)


def _transitions(
    program: Program,
    target: Target,
    metric: Metric,
    state: State,
    inputs: tuple[Array, ...],
    count: Array,
) -> tuple[State, Info, Array]:
    def energy(state: State, px: Array, pz: Array) -> Array:
        return 0.5 * (px @ px + jnp.vdot(pz, pz)) - state.log_density

    def transition(start: State, noise: tuple[Array, ...]) -> tuple[State, Info]:
        px, pz, (step, steps), (log_uniform,) = noise
        cos, sin = jnp.cos(step), jnp.sin(step)

        def kicked(state: State, px: Array, pz: Array) -> tuple[Array, Array]:
            return px + step / 2 * (state.grad_x + state.x), pz + step / 2 * (
                state.grad_z + state.z
            )

        def leap(_: Array, carried: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            (x, z, *_), (px, pz) = carried[0], kicked(*carried)
            moved = state_at(program, target, metric, cos * x + sin * px, cos * z + sin * pz)
            return moved, *kicked(moved, cos * px - sin * x, cos * pz - sin * z)

        end = jax.lax.fori_loop(0, steps.astype(int), leap, (start, px, pz))
        before, after = energy(start, px, pz), energy(*end)
        sound = jnp.abs(after - before) < DIVERGENT_ENERGY  # false for NaN
        accepted = (sound & (log_uniform < before - after)) | (step == 0)
        state = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), end[0], start)
        chance = jnp.where(sound, jnp.exp(jnp.minimum(before - after, 0)), 0.0)
        return (
            state,
            Info.of(state, jnp.where(accepted, after, before), ~sound, steps, chance),
        )

    return record_draws(transition, state, inputs, count)


_advance = compiled(_transitions)


@compiled
def _advance_batched(
    program: Program,
    target: Target,
    metric: Metric,
    states: list[State],
    paths: Array,
    keys: Array,
    count: Array,
) -> list[tuple[State, Info, Array]]:
    """All the chains in one program, along the same paths, with noise made on the device."""

    def one(state: State, key: Array) -> tuple[State, Array, Array]:
        grad_x, grad_z, of_accept = jax.random.split(
            jax.random.wrap_key_data(key, impl="threefry2x32"), 3
        )
        inputs = (
            jax.random.normal(grad_x, (len(paths), *state.x.shape)),
            jax.random.normal(grad_z, (len(paths), *state.z.shape)),
            paths,
            -jax.random.exponential(of_accept, (len(paths), 1)),
        )
        return _transitions(program, target, metric, state, inputs, count)

    results = jax.vmap(one)(jax.tree.map(lambda *parts: jnp.stack(parts), *states), keys)
    return [jax.tree.map(lambda x, k=k: x[k], results) for k in range(len(states))]


class GradientKernel(Kernel):
    def expansion(self, metric: Metric, x: np.ndarray) -> Expansion:
        q, zeros = self.form.effects, np.zeros(self.z_shape)
        points = sigma_points(q).points if q > 2 else q**0.5 * np.vstack([np.eye(q), -np.eye(q)])
        gradients = [
            np.hstack(list(np.asarray(self.state_at(metric, x, zeros + z[:, None]).grad_z)))
            for z in points
        ]
        return from_gradients(np.array(gradients), points)


class HMC(GradientKernel):
    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        """One step of length zero, so that the gradient is compiled only once."""
        zeros = np.zeros(self.z_shape)
        blank = State(x, np.asarray(z), np.zeros(()), np.zeros(len(x)), zeros, zeros)
        inputs = (
            np.zeros((self.batch, len(x))),
            np.zeros((self.batch, *self.z_shape)),
            np.tile([0.0, 1.0], (self.batch, 1)),
            np.zeros((self.batch, 1)),
        )
        state: State = _advance(self.program, self.target, metric, blank, inputs, 1)[0]
        return state

    def _paths(self, tuning: Tuning, rng: np.random.Generator) -> np.ndarray:
        """The length and the number of the steps, for each draw of a batch."""
        path = tuning.reach * rng.uniform(*_PATH, self.batch)
        steps = np.minimum(np.ceil(path / tuning.step), _MOST_STEPS)
        return np.stack([np.minimum(path / steps, tuning.step), steps], 1)

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        paths = self._paths(tuning, rng)
        inputs = (
            self.normals(rng, count, self.form.size),
            self.normals(rng, count, *self.z_shape),
            paths,
            -rng.standard_exponential((self.batch, 1)),
        )
        return taken(
            _advance(self.program, self.target, tuning.metric, state, inputs, count), count
        )

    def advance_together(
        self, states: list[State], tuning: Tuning, rngs: list[np.random.Generator], count: int
    ) -> list[tuple[State, Info, Array]]:
        if not self.placement.batched:
            return super().advance_together(states, tuning, rngs, count)
        keys = np.array([rng.integers(2**32, size=2, dtype=np.uint32) for rng in rngs])
        results = _advance_batched(
            self.program,
            self.target,
            tuning.metric,
            states,
            self._paths(tuning, rngs[0]),
            keys,
            count,
        )
        return [taken(result, count, on_device=self.batch == 1) for result in results]
