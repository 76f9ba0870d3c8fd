"""The marginal log posterior of θ, and the few things that are asked of it.

    log p(θ | data) = log p(θ) + ℓ(v(θ)),

where ℓ is a `Marginal` likelihood and v are the plain coordinates.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from jointfit.sampling.marginal.coordinates import Plain, with_derivatives
from jointfit.sampling.marginal.likelihood import Marginal
from jointfit.sampling.marginal.search import Summit, climbed, laplace
from jointfit.sampling.marginal.stand_in import StandIn, pairs_around
from jointfit.sampling.metric import Metric

# The squared distance from the mode, in posterior SDs, at which a climb ends.
_NEAR_THE_MODE, _AT_THE_MODE = 0.25, 0.01


class Refused(Exception):
    """The marginal sampler cannot vouch for its draws. The text says why, after "since"."""


def log_posterior(marginal: Marginal, theta: np.ndarray) -> tuple[float, np.ndarray]:
    """The value and the gradient."""
    here, slopes = marginal.plain.linearised(theta)
    if not np.isfinite(slopes.log_prior).all():
        return -np.inf, np.full(len(theta), np.nan)
    value, gradient = marginal.at(here.plain)
    return value + here.log_prior, slopes.plain @ gradient + slopes.log_prior


def summit_from(
    marginal: Marginal,
    theta: np.ndarray,
    covariance: np.ndarray,
    stop: Callable[[np.ndarray], bool] | None = None,
) -> Summit:
    """A pilot's mode is only good to its own SDs, which are wider by the root of its scale."""
    near_enough = _NEAR_THE_MODE * marginal.scale
    return climbed(partial(log_posterior, marginal), theta, covariance, near_enough, stop)


def gradients_at(marginal: Marginal, points: np.ndarray) -> np.ndarray:
    """Of the log-likelihood. Both are [point, plain coordinate]."""
    if not marginal.afford(len(points)):
        raise Refused("it would have taken longer")
    gradients = np.reshape([marginal.at(point)[1] for point in points], points.shape)
    if not np.isfinite(gradients).all():
        raise Refused("the likelihood has no gradient at some likely values")
    return gradients


def design(plain: Plain, near: Metric, rng: np.random.Generator) -> np.ndarray:
    """Points in v that are spread as this normal in θ is."""
    here, slopes = plain.linearised(near.origin)
    return pairs_around(here.plain, slopes.plain.T @ near.cholesky, rng)


def approximated(plain: Plain, stand_in: StandIn, near: Metric) -> Metric:
    """Laplace's approximation of the prior times the stand-in, from a normal that is `near` it."""

    def log_densities(theta: np.ndarray) -> np.ndarray:
        point = plain.of(theta)
        return np.asarray(point.log_prior + stand_in.log_likelihood(point.plain))

    def log_density(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = with_derivatives(log_densities, theta)
        return float(value), gradient

    summit = climbed(log_density, near.origin, near.covariance, _AT_THE_MODE)
    return laplace(log_densities, near._replace(origin=summit.theta))
