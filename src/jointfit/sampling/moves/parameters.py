"""A move of some of the parameters that takes no derivative.

Like the subjects' move, it is a Crank–Nicolson turn towards fresh noise, here of SD s:

    x' = x cos(angle) + s ε sin(angle),    ε ~ N(0, I).

It leaves N(0, s²) as it is, so log q(x | x') − log q(x' | x) = (|x'|² − |x|²) / 2s².
"""

import jax.numpy as jnp

from jointfit.catalog.backend import Array
from jointfit.sampling.density import State
from jointfit.sampling.moves.acceptance import Proposal

# This is s. Proposals that were no wider than the posterior would leave chains stuck in its tails.
_NOISE_SD = 1.3


def move_parameters(state: State, *, members: Array, angle: Array, normal: Array) -> Proposal:
    """`members` is true for the coordinates of x that move."""
    turned = jnp.cos(angle) * state.x + jnp.sin(angle) * _NOISE_SD * normal
    x = jnp.where(members, turned, state.x)
    log_ratio = 0.5 * (x @ x - state.x @ state.x) / _NOISE_SD**2
    return Proposal.joint(state._replace(x=x), log_ratio)
