"""The change of variables b = mu + L^-T z, for every subject at once.

L L' and mu are the precision and the mean of an approximation to b's posterior, so z is nearly
standard normal whatever the parameters are. The density stays exact however poor that is.

The approximation is the normal part of the likelihood times a site s(b), which stands in for the
other part: see `latent.normal`. With P and h the precision and the linear term of that product,

    log p(data, z) = log ∫ exp(h′b − b′Pb / 2) db − z′z / 2 + other(b) − log s(b),

up to terms that do not depend on z. The integral holds the Jacobian. If the site were exact, the
last two terms would cancel, and z would be exactly standard normal.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.catalog.backend import Array, stored, total, weighted_rows
from jointfit.likelihood import centres
from jointfit.likelihood.population import Population
from jointfit.likelihood.target import Block, normal_part, other_part
from jointfit.likelihood.trajectory import Subjects, fixed_parts, subjects_given
from jointfit.likelihood.triangles import inverse_cholesky, times, transposed_times
from jointfit.structure.form import Form

# With up to this many effects, a product of matrices is written out as a sum, which the compiler
# can fuse with the work around it.
_MOST_WRITTEN_OUT = 3


class Site(NamedTuple):
    """A quadratic in b that stands in for the part of a subject's likelihood that is not one."""

    precision: Array  # [effect, effect, subject]
    linear: Array  # [effect, subject], at the anchor
    cross: Array  # [parameter, effect, subject]: how the linear term moves with some of them
    anchor: Array
    position: Array  # of those parameters
    by_centre: Array = None  # [centre's effect, effect, subject]: the same for those, from 0

    def of(self, subjects: np.ndarray) -> "Site":
        return self._replace(
            precision=self.precision[..., subjects],
            linear=self.linear[..., subjects],
            cross=self.cross[..., subjects],
        )


class Density(NamedTuple):
    own: Array  # each subject's log density of their data and z
    constant: Array  # what the conjugate markers add, for each subject or for the block
    subjects: Subjects


def transported(
    form: Form,
    population: Population,
    block: Block,
    site: Site,
    z: Array,
    is_one_of_many: bool = False,
) -> Density:
    """`is_one_of_many` must be set if a gradient is taken through a `jax.vmap` over z alone. Those
    points share a Cholesky factor, whose part `transport`'s own derivative would count for each."""
    precision, linear, constant = normal_part(form, population, block)
    b = z
    log_density = -population.log_determinant
    if form.effects:
        # By a mask, since JAX cannot index a shared array with one that is sharded.
        followed = site.position[:, None] == np.arange(form.scalars)
        change = (followed * population.values[: form.scalars]).sum(1) - site.anchor
        moved = site.linear + weighted_rows(change, site.cross)
        if site.by_centre is not None:
            u = centres.of_subjects(form, population.values, block.features)
            moved += total(site.by_centre * u[:, None])
        arguments = precision + site.precision, linear + moved, z
        b, log_integral = _forward(*arguments)[0] if is_one_of_many else transport(*arguments)
        log_density += (
            log_integral - total(0.5 * z * z + b * moved) + _half_square(site.precision, b)
        )
    subjects = subjects_given(form, population.values, b, block.features)
    return Density(log_density + other_part(form, subjects, block), constant, subjects)


def centred(form: Form, population: Population, block: Block, sums: Array) -> Density:
    """With no transport, at the sums of the effects and their fixed parts. What the markers say of
    these sums hardly depends on the parameters."""
    precision, linear, constant = normal_part(form, population, block)
    b = sums - fixed_parts(form, population.values, block.features, sums.shape[-1])
    log_density = total(b * linear) - _half_square(precision, b) - population.log_determinant
    subjects = subjects_given(form, population.values, b, block.features)
    return Density(log_density + other_part(form, subjects, block), constant, subjects)


@jax.custom_vjp
def _half_square(matrix: Array, b: Array) -> Array:
    """b′ matrix b / 2, for a symmetric matrix. Its gradient is given in b alone."""
    return 0.5 * total(b * times(matrix, b))


_half_square.defvjp(
    lambda matrix, b: (_half_square(matrix, b), times(matrix, b)),
    lambda slope, grad: (None, grad * slope),
)


@jax.custom_vjp
def transport(precision: Array, linear: Array, z: Array) -> tuple[Array, Array]:
    """b, and the log of the integral of exp(linear'b - b' precision b / 2) over b.

    The integral leaves out its factor (2 pi)^(q/2).
    """
    return _forward(precision, linear, z)[0]


def _forward(
    precision: Array, linear: Array, z: Array
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    inverse = inverse_cholesky(stored(precision))
    u = times(inverse, stored(linear))
    determinant = math.prod(inverse[k, k] for k in range(len(z)))
    log_integral = 0.5 * total(u * u) + jnp.log(determinant)
    return (transposed_times(inverse, u + z), log_integral), (inverse, u, z)


def _backward(
    saved: tuple[Array, ...], cotangents: tuple[Array, Array]
) -> tuple[Array, Array, Array]:
    """Uses dL = L Phi(L^-1 dP L^-T), where Phi keeps the lower triangle and halves the diagonal.
    The precision is symmetric, so only the symmetric part of its gradient has to be right."""
    inverse, u, z = saved
    grad_b, grad_log = cotangents
    q = len(z)
    grad_z = times(inverse, stored(grad_b))
    mean = transposed_times(inverse, u)
    moved = transposed_times(inverse, grad_z)
    phi = (np.tri(q) - np.eye(q) / 2).astype(z.dtype)
    scaled = inverse * grad_z[:, None]
    if q > _MOST_WRITTEN_OUT:
        running = (phi @ stored(scaled).reshape(q, -1)).reshape(inverse.shape)
    else:
        running = total(phi[:, j, None, None] * scaled[j] for j in range(q))
    right = stored(z[:, None] * running + 0.5 * grad_log * inverse)
    products = [
        mean[:, None] * (moved + 0.5 * grad_log * mean),
        *(inverse[j][:, None] * right[j] for j in range(q)),
    ]
    return stored(-total(products)), moved + grad_log * mean, grad_z


transport.defvjp(_forward, _backward)
