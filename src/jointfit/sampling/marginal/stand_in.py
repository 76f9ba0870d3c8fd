"""A polynomial that stands in for the marginal log-likelihood, and its error over θ.

With y the plain coordinates' distances from a centre, in their posterior SDs,

    ℓ(y) ≈ slope′ y − y′ curvature y / 2 + Σⱼ skewⱼ tⱼ³ / 3.

The cubes give the skewness that comes from a modest count of events. Each tⱼ is the direction in
which parameter j's score changes, in its SDs: for a level of a factor, that is the level's own log
hazard. They level off far out, so that the density stays proper. All is fitted by least squares to
the exact *gradients* at some points, each of which gives a number for every parameter.

The error is measured at fresh posterior draws. Let Δ be the exact log-likelihood less the stand-in.
For a parameter x in its posterior SDs, let u = cov(x, y) ∇Δ be Δ's slope along it. By Stein's
lemma, to first order in Δ, the quantile of x at the normal score z is off by

    E[u] + E[x u] z / 2 + E[(x² − 1) u] (z² − 1) / 6.

The three terms are the errors of its mean, its SD and its skewness. The root mean square of u
bounds them together, and needs far fewer draws to measure, so it serves when it is small.
"""

from typing import NamedTuple

import numpy as np

from jointfit.catalog.backend import Array, namespace

_LEVELS_OFF = 8.0  # the SDs at which a cube has mostly stopped growing
_RIDGE = 1e-3  # keeps the skews of two directions that are nearly the same from being huge
_NO_INFORMATION = 1e-3  # A score that varies less is of a parameter that the data do not touch.
_END = 2.0  # the normal score of the end of a 95% interval, which may be off by twice as much
_MARGIN = 2  # standard errors, since a fit looks at its error several times
_FOR_PROJECTIONS = 24  # draws. With fewer, the three means are too noisy to trust.


def _levelled(y: Array) -> Array:
    return _LEVELS_OFF * namespace(y).tanh(y / _LEVELS_OFF)


def _slopes_of_cubes(y: np.ndarray) -> np.ndarray:
    levelled = _levelled(y)
    return np.asarray(levelled**2 * (1 - (levelled / _LEVELS_OFF) ** 2))


class StandIn(NamedTuple):
    centre: Array
    sds: Array
    slope: Array
    curvature: Array
    directions: Array  # [coordinate, cube]: t = y @ directions
    skew: Array

    def log_likelihood(self, plain: Array) -> Array:
        """For NumPy or JAX, with any leading axes."""
        y = (plain - self.centre) / self.sds
        quadratic = y @ self.slope - 0.5 * (y * (y @ self.curvature)).sum(-1)
        return quadratic + _levelled(y @ self.directions) ** 3 @ self.skew / 3

    def gradient(self, plain: np.ndarray) -> np.ndarray:
        y = (plain - self.centre) / self.sds
        of_cubes = self.skew * _slopes_of_cubes(y @ self.directions) @ self.directions.T
        return np.asarray((self.slope - y @ self.curvature + of_cubes) / self.sds)


def fitted_stand_in(points: np.ndarray, gradients: np.ndarray, with_cubes: bool = True) -> StandIn:
    """Through the gradients at points [point, coordinate]. Cubes go wild beyond the points, so they
    are only for points that are spread as widely as the posterior is."""
    centre = points.mean(0)
    sds = points.std(0)
    y = (points - centre) / sds
    slopes = gradients * sds
    plane = np.column_stack([np.ones(len(y)), y])
    least_squares = np.linalg.pinv(plane)

    def beyond_the_plane(values: np.ndarray) -> np.ndarray:
        return np.asarray(values - plane @ (least_squares @ values))

    # A gradient's residual r is as large as the move that it causes, whose square is r′ Σ r.
    covariance = y.T @ y / len(y)
    rough = _curvature(least_squares[1:] @ slopes, covariance)
    spreads = (y @ rough).std(0)
    directions = rough / np.where(spreads > _NO_INFORMATION, spreads, np.inf)
    of_cubes = _slopes_of_cubes(y @ directions)
    cubes, left = beyond_the_plane(of_cubes), beyond_the_plane(slopes)
    normal_matrix = directions.T @ covariance @ directions * (cubes.T @ cubes)
    normal_matrix += _RIDGE * len(y) * np.eye(len(sds))
    skew = np.linalg.solve(normal_matrix, (cubes * (left @ covariance @ directions)).sum(0))

    skew *= with_cubes
    coefficients = least_squares @ (slopes - skew * of_cubes @ directions.T)
    curvature = _curvature(coefficients[1:], covariance)
    return StandIn(centre, sds, coefficients[0], curvature, directions, skew)


def _curvature(hessian: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Symmetric, and made flat where noise has bent it upwards."""
    root = np.linalg.cholesky(covariance)
    whitened = -root.T @ hessian @ root
    bends, axes = np.linalg.eigh((whitened + whitened.T) / 2)
    axes = np.linalg.solve(root.T, axes)
    return np.asarray(axes * np.maximum(bends, 0) @ axes.T)


def pairs_around(centre: np.ndarray, root: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Points with this mean and the covariance root root′: a pair on each of some random axes."""
    size = len(centre)
    axes = np.sqrt(size) * np.linalg.qr(rng.standard_normal((size, size)))[0] @ root.T
    return np.asarray(centre + np.vstack([axes, -axes]))


class ThetaError(NamedTuple):
    """For each parameter, in its posterior SDs."""

    measured: np.ndarray
    noise: np.ndarray  # about how much of that more draws would take away


def error_over_theta(scores: np.ndarray, slopes: np.ndarray) -> ThetaError:
    """From x and u of the module's equation, each as [draw, parameter]."""
    bound = np.sqrt((slopes**2).mean(0))
    if len(scores) < _FOR_PROJECTIONS:
        return ThetaError(bound, bound)
    mean = slopes.mean(0)
    of_sd = (scores * slopes).mean(0) / 2
    of_skew = ((scores**2 - 1) * slopes).mean(0) / 6
    at_the_ends = abs(mean + of_skew * (_END**2 - 1)) + _END * abs(of_sd)
    standard_error = bound / np.sqrt(len(scores))
    # What does not follow x still scatters it, which is of the second order in Δ.
    projected = np.maximum(abs(mean), at_the_ends / _END) + _MARGIN * standard_error + bound**2 / 2
    return ThetaError(np.minimum(bound, projected), 2 * _MARGIN * standard_error)
