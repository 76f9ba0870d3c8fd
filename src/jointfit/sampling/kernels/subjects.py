"""The move of every subject at once, which each accepts or rejects alone.

Subjects are independent given theta, so its cost does not depend on how many or how stiff they are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jointfit.catalog.backend import Array
from jointfit.latent.mixture import Mixture


class SubjectMoves(NamedTuple):
    pace: Array | None  # [block, 1, subject]: how fast each moves along a path. None is not at all.
    mixture: Mixture | None  # by block, where a standard normal could miss a mode or a tail


def proposed(
    mixture: Mixture | None, z: Array, normal: Array, uniform: Array, angle: Array
) -> tuple[Array, Array]:
    """New z, and the log ratio of the reverse proposal's density to its own.

    It is a turn towards fresh noise (Crank-Nicolson). A quarter turn is a draw from the mixture.
    """
    new = jnp.cos(angle) * z + jnp.sin(angle) * normal
    ratio = 0.5 * (new**2 - z**2).sum(1)
    if mixture is None:
        return new, ratio
    drawn = jax.vmap(Mixture.drawn)(mixture, normal, uniform)
    before, after = (jax.vmap(Mixture.log_density)(mixture, point) for point in (z, drawn))
    is_fresh = angle > 1.5
    return jnp.where(is_fresh, drawn, new), jnp.where(is_fresh, before - after, ratio)
