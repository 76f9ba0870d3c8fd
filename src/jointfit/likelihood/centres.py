"""The centres' effects: from sampled coordinates to values, and from centres to their subjects.

A centre is a group of subjects, such as a hospital. As for a subject, its effects are

    u = μ + L⁻ᵀ w,

where L L' and μ are the precision and the mean of a normal approximation to their posterior. So the
sampled w is nearly standard normal and needs no metric, however many centres there are. These
functions take NumPy or JAX arrays.
"""

from typing import NamedTuple

import numpy as np

from jointfit.arrays.blocks import per_row
from jointfit.arrays.features import SubjectFeatures
from jointfit.catalog.backend import Array, namespace
from jointfit.likelihood.triangles import inverse_cholesky, times, transposed_times
from jointfit.structure.coordinates import CentreSite
from jointfit.structure.form import Form


class _Approximation(NamedTuple):
    """The last axis of each runs over the draws and the centres."""

    precision: Array  # L L'
    inverse_factor: Array  # L⁻¹
    whitened_mean: Array  # L' μ


def of_subjects(form: Form, values: Array, features: SubjectFeatures) -> Array:
    """The effects of each one's centre, as [effect, subject]."""
    by_centre = values[form.population :].reshape(-1, form.centres)
    shape = (len(by_centre), len(features.centre))
    return namespace(by_centre).broadcast_to(per_row(by_centre, features.centre), shape)


def transported(site: CentreSite, precision: Array, x: Array, w: Array) -> tuple[Array, Array]:
    """The effects, and the log of their density's kernel times the Jacobian. `precision` is that of
    their prior, and `x` holds the other parameters' coordinates."""
    xp = namespace(x, precision)
    effects, centres = site.linear.shape
    _, inverse, mean = _approximation(site, precision, x)
    flat = transposed_times(inverse, mean + _flat(w.reshape(-1, effects, centres), 1))
    log_diagonal = xp.log(xp.stack([inverse[k, k] for k in range(effects)]))
    values = _as_parameters(flat, w, centres)
    u = values.reshape(*w.shape[:-1], effects, centres)
    log_jacobian = _as_parameters(log_diagonal, w, centres).sum(-1)
    return values, log_jacobian - 0.5 * (u * (precision @ u)).sum((-2, -1))


def whitened(site: CentreSite, precision: np.ndarray, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The inverse of `transported`: w = L'(u − μ)."""
    effects, centres = site.linear.shape
    normal = _approximation(site, precision, x)
    flat = _flat(u.reshape(-1, effects, centres), 1)
    w = times(normal.inverse_factor, times(normal.precision, flat)) - normal.whitened_mean
    return np.asarray(_as_parameters(w, u, centres))


def _approximation(site: CentreSite, prior_precision: Array, x: Array) -> _Approximation:
    precision = _flat(prior_precision[..., None] + site.precision, 2)
    linear = site.linear + namespace(x, site.cross).tensordot(x - site.anchor, site.cross, 1)
    inverse = inverse_cholesky(precision)
    return _Approximation(precision, inverse, times(inverse, _flat(linear, 1)))


def _flat(x: Array, axes: int) -> Array:
    """From [..., effect (each of `axes`), centre] to [effect (each of them), draw and centre]."""
    moved = namespace(x).moveaxis(x.reshape(-1, *x.shape[-axes - 1 :]), 0, -2)
    return moved.reshape(*moved.shape[:-2], -1)


def _as_parameters(flat: Array, like: Array, centres: int) -> Array:
    """From [effect, draw and centre] to [..., effect and centre]."""
    return flat.reshape(len(flat), -1, centres).swapaxes(0, 1).reshape(like.shape)
