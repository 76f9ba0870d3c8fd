"""The centres' effects: from sampled coordinates to values, and from centres to their subjects.

As for a subject, the effects are mu + L^-T w, where L L' and mu come from an approximation to
their posterior. So w is nearly standard normal and needs no metric, however many centres there are.
These functions take NumPy or JAX arrays.
"""

import numpy as np

from jointfit.arrays.blocks import per_row
from jointfit.arrays.features import SubjectFeatures
from jointfit.catalog.backend import Array, namespace
from jointfit.likelihood.triangles import inverse_cholesky, times, transposed_times
from jointfit.structure.coordinates import CentreSite
from jointfit.structure.form import Form


def of_subjects(form: Form, values: Array, features: SubjectFeatures) -> Array:
    """The effects of each one's centre, as [effect, subject]."""
    own = values[form.population :].reshape(-1, form.centres)
    return namespace(own).broadcast_to(
        per_row(own, features.centre), (len(own), len(features.centre))
    )


def _flat(x: Array, axes: int) -> Array:
    """From [..., effect (each of `axes`), centre] to [effect, draw and centre]."""
    moved = namespace(x).moveaxis(x.reshape(-1, *x.shape[-axes - 1 :]), 0, -2)
    return moved.reshape(*moved.shape[:-2], -1)


def _approximation(site: CentreSite, precision: Array, x: Array) -> tuple[Array, Array, Array]:
    """L L', L^-1, and L' mu. `x` holds the other parameters' coordinates."""
    total = _flat(precision[..., None] + site.precision, 2)
    linear = site.linear + namespace(x, site.cross).tensordot(x - site.anchor, site.cross, 1)
    inverse = inverse_cholesky(total)
    return total, inverse, times(inverse, _flat(linear, 1))


def _as_parameters(flat: Array, like: Array, centres: int) -> Array:
    return flat.reshape(len(flat), -1, centres).swapaxes(0, 1).reshape(like.shape)


def transported(site: CentreSite, precision: Array, x: Array, w: Array) -> tuple[Array, Array]:
    """The effects, and the log of their density's kernel times the Jacobian."""
    xp, (effects, centres) = namespace(x, precision), site.linear.shape
    _, inverse, mean = _approximation(site, precision, x)
    flat = transposed_times(inverse, mean + _flat(w.reshape(-1, effects, centres), 1))
    logs = xp.log(xp.stack([inverse[k, k] for k in range(effects)]))
    own = _as_parameters(flat, w, centres)
    u = own.reshape(*w.shape[:-1], effects, centres)
    return own, _as_parameters(logs, w, centres).sum(-1) - 0.5 * (u * (precision @ u)).sum((-2, -1))


def whitened(site: CentreSite, precision: np.ndarray, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The inverse of `transported`."""
    total, inverse, mean = _approximation(site, precision, x)
    flat = _flat(u.reshape(-1, *site.linear.shape), 1)
    return np.asarray(
        _as_parameters(times(inverse, times(total, flat)) - mean, u, site.linear.shape[1])
    )
