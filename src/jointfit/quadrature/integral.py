"""The integral over random effects: one weighted sum, wherever its points come from.

With points zₖ and weights wₖ, a density p and any quantity g,

    L = Σₖ wₖ p(zₖ)     and     E[g] = Σₖ wₖ p(zₖ) g(zₖ) / L.

If p is the density of a subject's data and effects, L is their marginal likelihood, and E[g] is a
prediction such as their risk. A population is the case with no data, where p is 1. Gauss-Hermite
points make this adaptive quadrature (Pinheiro and Bates 1995), and random ones importance sampling.

The points stay fixed while the parameters move, so both results are smooth in the parameters, and
JAX can differentiate them. The arrays may be NumPy's or JAX's.
"""

from typing import NamedTuple

import jax
import numpy as np

from jointfit.catalog.backend import Array, namespace

NOTHING = -1e30  # the log of a term that is padding or impossible. Single precision can hold it.


class Integral(NamedTuple):
    log_value: Array  # [..., subject]
    mean: Array = None  # of the quantity, as [..., quantity, subject]


def integral(log_terms: Array, quantity: Array = None) -> Integral:
    """From log wₖ p(zₖ) as [..., point, subject], and g as [..., point, quantity, subject]."""
    xp = namespace(log_terms, quantity)
    log_terms = xp.maximum(log_terms, NOTHING)
    largest = log_terms.max(-2, keepdims=True)
    if xp is not np:
        largest = jax.lax.stop_gradient(largest)  # It cancels, so its derivative is only work.
    terms = xp.exp(log_terms - largest)
    total = terms.sum(-2, keepdims=True)
    log_value = (largest + xp.log(total))[..., 0, :]
    if quantity is None:
        return Integral(log_value)
    shares = (terms / total)[..., None, :]
    # A quantity may overflow where the density has vanished.
    return Integral(log_value, (shares * xp.where(shares > 0, quantity, 0.0)).sum(-3))
