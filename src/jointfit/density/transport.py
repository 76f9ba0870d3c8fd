"""The change of variables b = mu + L^-T z, for every subject at once.

With L L' = precision and precision @ mu = pull, z is standard normal if b is normal with that
precision and mean. The subject axis is last: batched LAPACK is slow on tiny matrices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.catalog.backend import Array

_UNROLLED_UP_TO = 3


class Centring(NamedTuple):
    """The mean and a root of the covariance of each subject's z, given all of their data."""

    mean: Array  # [effect, subject]
    root: Array  # [effect, effect, subject]

    def place(self, point: Array) -> Array:
        """From a standard normal point, [effect] or [effect, subject], to z."""
        return self.mean + _times(self.root, point.reshape(len(point), -1))


def inverse_root(precision: Array) -> Array:
    """L^-1, lower triangular, for precision [effect, effect, subject]."""
    q = len(precision)
    if q <= _UNROLLED_UP_TO:
        return _unrolled(precision)

    def eliminate(k: Array, both: Array) -> Array:
        row = both[k] * jax.lax.rsqrt(both[k, k])
        index = jnp.arange(q)[:, None, None]
        return jnp.where(index == k, row, both - jnp.where(index > k, row[:q, None] * row, 0.0))

    identity = jnp.broadcast_to(jnp.eye(q)[..., None], precision.shape)
    return jax.lax.fori_loop(0, q, eliminate, jnp.concatenate([precision, identity], 1))[:, q:]


def _unrolled(precision: Array) -> Array:
    q = len(precision)
    root: dict[tuple[int, int], Array] = {}
    inverse: dict[tuple[int, int], Array] = {}
    for i in range(q):
        for j in range(i):
            root[i, j] = (
                precision[i, j] - sum(root[i, k] * root[j, k] for k in range(j))
            ) * inverse[j, j]
        inverse[i, i] = jax.lax.rsqrt(precision[i, i] - sum(root[i, k] ** 2 for k in range(i)))
        for j in range(i):
            inverse[i, j] = -inverse[i, i] * sum(root[i, k] * inverse[k, j] for k in range(j, i))
    zero = jnp.zeros_like(precision[0, 0])
    return jnp.stack([inverse.get(index, zero) for index in np.ndindex(q, q)]).reshape(
        precision.shape
    )


# Written as sums of rows, these get fused into their users and recomputed, at twice the cost.
def _times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector).sum(1)


def _transposed_times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[:, None]).sum(0)


@jax.custom_vjp
def transport(precision: Array, pull: Array, z: Array) -> tuple[Array, Array]:
    """b, and the log of the integral of exp(pull'b - b' precision b / 2) over b.

    The integral leaves out its factor (2 pi)^(q/2).
    """
    return _forward(precision, pull, z)[0]


def _forward(
    precision: Array, pull: Array, z: Array
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    inverse = inverse_root(precision)
    u = _times(inverse, pull)
    determinant = inverse[0, 0]
    for k in range(1, len(z)):
        determinant = determinant * inverse[k, k]
    return (_transposed_times(inverse, u + z), 0.5 * sum(u * u) + jnp.log(determinant)), (
        inverse,
        u,
        z,
    )


def _backward(
    saved: tuple[Array, ...], cotangents: tuple[Array, Array]
) -> tuple[Array, Array, Array]:
    """Uses dL = L Phi(L^-1 dP L^-T), where Phi keeps the lower triangle and halves the diagonal."""
    (inverse, u, z), (of_b, of_log), q = saved, cotangents, len(saved[2])
    of_z = _times(inverse, of_b)
    of_u = of_z + of_log * u
    outer = (u + z)[:, None] * of_z + of_u[:, None] * u + np.eye(q)[..., None] * of_log
    inner = jnp.where(np.tri(q, dtype=bool)[..., None], outer, outer.swapaxes(0, 1))
    right = (inner[:, :, None] * inverse).sum(1)
    of_precision = -0.5 * (inverse[:, :, None] * right[:, None]).sum(0)
    return of_precision, _transposed_times(inverse, of_u), of_z


transport.defvjp(_forward, _backward)
