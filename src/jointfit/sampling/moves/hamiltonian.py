"""A move along a path of split Hamiltonian Monte Carlo.

The whitened posterior of q = (x, z) is close to a standard normal. So the energy is split as

    H(q, p) = (|q|² + |p|²) / 2 + U(q),    U(q) = −log density(q) − |q|² / 2,

where U is small. The first part's flow is a rotation of (q, p), which is taken exactly. A step of
size h rotates by h / 2, kicks p by −∇U, and rotates by h / 2 again: the order that Casas,
Sanz-Serna and Shaw (2022) recommend in "Split Hamiltonian Monte Carlo revisited". The kick's length
is 2 sin(h / 2), which is h for a short step.

Any gradient gives a path that is reversible and keeps volume. So the kicks may be in single
precision: the path is only a proposal, and the exact density decides on it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jointfit.catalog.backend import Array
from jointfit.sampling.density import State
from jointfit.sampling.moves.acceptance import Proposal


class Momentum(NamedTuple):
    x: Array
    z: Array


class _HalfStep(NamedTuple):
    """The cosine and sine of h / 2."""

    cos: Array
    sin: Array

    @classmethod
    def of(cls, step: Array) -> "_HalfStep":
        # Without the barrier, XLA would compute them anew wherever they are used.
        return cls(*jax.lax.optimization_barrier((jnp.cos(step / 2), jnp.sin(step / 2))))

    def rotated(self, position: Array, momentum: Array) -> tuple[Array, Array]:
        return self.cos * position + self.sin * momentum, self.cos * momentum - self.sin * position

    def kicked(self, position: Array, momentum: Array, gradient: Array) -> Array:
        # Whatever has a step of 0 stays still, even where its gradient is not finite.
        length = 2 * self.sin
        return momentum + jnp.where(length != 0, length * (gradient + position), 0)


def move_along_path(
    state: State,
    *,
    gradient: Callable[[Array, Array], tuple[Array, Array]],
    momentum: Momentum,
    step: Array,
    steps: Array,
    pace: Array | None,
) -> Proposal:
    """`pace` [block, 1, subject] scales each subject's step. With none, z is held."""
    half_x = _HalfStep.of(step)
    half_z = None if pace is None else _HalfStep.of(step * pace)

    def take_step(_: Array, carried: tuple[State, Momentum]) -> tuple[State, Momentum]:
        here, (momentum_x, momentum_z) = carried
        x, momentum_x = half_x.rotated(here.x, momentum_x)
        z = here.z
        if half_z is not None:
            z, momentum_z = half_z.rotated(z, momentum_z)
        grad_x, grad_z = gradient(x, z)
        x, momentum_x = half_x.rotated(x, half_x.kicked(x, momentum_x, grad_x))
        if half_z is not None:
            z, momentum_z = half_z.rotated(z, half_z.kicked(z, momentum_z, grad_z))
        moved = here._replace(x=x, z=z, grad_x=grad_x, grad_z=grad_z)
        return moved, Momentum(momentum_x, momentum_z)

    end, last = jax.lax.fori_loop(0, steps, take_step, (state, momentum))
    kinetic_gain = 0.5 * ((last.x**2 - momentum.x**2).sum() + (last.z**2 - momentum.z**2).sum())
    return Proposal.joint(end, -kinetic_gain)
