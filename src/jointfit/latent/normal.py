"""A normal approximation of each subject's random effects, given their data.

It is a precision and a linear term for each subject: an exact part, plus a site that stands in for
the rest. Arrays have the subject axis last, and each subject's result depends on their data alone.
"""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import combinations, product
from typing import NamedTuple, TypeAlias

import numpy as np

from jointfit.likelihood.triangles import inverse_cholesky
from jointfit.quadrature.effects import Points, gauss_hermite

_SETTLED = 0.05  # posterior SDs
_MOST_NARROWING = 6.0  # of a precision, in one step
_LONGEST_MOVE = 2.0
_STEEPER = 4.0
_MOST_CURVATURE = 1e6


def times(matrix: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ijn,j...n->i...n", matrix, other))


def transposed(matrix: np.ndarray) -> np.ndarray:
    return matrix.swapaxes(0, 1)


def sandwich(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """outer @ inner @ outer', for a symmetric `inner`."""
    return times(outer, transposed(times(outer, inner)))


def positive_part(matrix: np.ndarray) -> np.ndarray:
    """With its negative eigenvalues set to 0."""
    if len(matrix) <= 2:  # LAPACK takes a microsecond for each subject
        identity = np.eye(len(matrix))[..., None]
        middle = np.trace(matrix) / max(len(matrix), 1)
        rest = matrix - middle * identity
        half = np.sqrt((rest**2).sum((0, 1)) / 2)
        high, low = np.maximum(middle + half, 0), np.maximum(middle - half, 0)
        return np.asarray((high + low) / 2 * identity + (high - low) / (2 * half + 1e-300) * rest)
    values, vectors = np.linalg.eigh(matrix.T)
    return np.asarray((vectors * np.maximum(values, 0)[:, None] @ vectors.swapaxes(1, 2)).T)


class Normal(NamedTuple):
    """exp(linear'b − b' precision b / 2)."""

    precision: np.ndarray
    linear: np.ndarray

    @classmethod
    def flat(cls, effects: int, subjects: int) -> "Normal":
        return cls(np.zeros((effects, effects, subjects)), np.zeros((effects, subjects)))

    def plus(self, other: "Normal", sign: float = 1.0) -> "Normal":
        return Normal(self.precision + sign * other.precision, self.linear + sign * other.linear)

    def tiled(self, copies: int) -> "Normal":
        return Normal(np.tile(self.precision, copies), np.tile(self.linear, copies))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and the factor with which b = mean + factor @ z."""
        inverse = inverse_cholesky(self.precision)
        return times(transposed(inverse), times(inverse, self.linear)), transposed(inverse)


Expansion: TypeAlias = tuple[np.ndarray, np.ndarray]
"""A log density's slope and curvature in z, averaged over a standard normal."""


@cache
def stencil(dimension: int) -> Points:
    """A rule of degree 5. Its weights can be negative, so they are not logarithms."""
    if dimension <= 2:
        points, log_weights = gauss_hermite(dimension, (1, 9, 3)[dimension])
        return Points(points, np.exp(log_weights))
    axes, q = 3**0.5 * np.eye(dimension), dimension
    pairs = [s * a + t * b for a, b in combinations(axes, 2) for s, t in product((1, -1), repeat=2)]
    weights = [1 + (q**2 - 7 * q) / 18] + [(4 - q) / 18] * 2 * q + [1 / 36] * len(pairs)
    return Points(np.vstack([np.zeros(q), axes, -axes, pairs]), np.array(weights))


def from_values(values: np.ndarray, dimension: int) -> Expansion:
    """From the log density at the stencil, by Stein's identity. It serves steps too."""
    z, weights = stencil(dimension)
    with np.errstate(invalid="ignore"):
        # Where a hazard explodes, only the direction away from it is worth knowing.
        fall = np.nan_to_num(np.nanmax(np.nan_to_num(values, nan=-np.inf), 0) - values, nan=1e300)
        fall = np.where(fall > 40, 40 + 20 * np.log(np.maximum(fall, 40) / 40), fall)
    second = weights[:, None, None] * (z[:, :, None] * z[:, None] - np.eye(dimension))
    return -(weights[:, None] * z).T @ fall, np.tensordot(second, fall, (0, 0))


def from_gradients(gradients: np.ndarray, z: np.ndarray) -> Expansion:
    """From the gradients [point, effect, subject] at equally weighted points."""
    with np.errstate(all="ignore"):
        slope, curvature = gradients.mean(0), -np.tensordot(z, gradients, (0, 0)) / len(z)
        sound = np.abs(gradients).max((0, 1)) < 1e100
    narrower = (1 + _MOST_NARROWING) * np.eye(len(slope))[..., None]
    return np.where(sound, slope, 0), np.where(
        sound, (curvature + transposed(curvature)) / 2, narrower
    )


def site_from(exact: Normal, site: Normal, expansion: Expansion) -> Normal:
    """The site that an expansion of the whole density implies. It never lowers a precision, so
    the sum is positive definite at any parameters."""
    total = exact.plus(site)
    (mean, factor), (slope, curvature) = total.moments(), expansion
    # Against a wall, one direction's curvature would round the others' away.
    excess = np.maximum(1, np.abs(curvature).max((0, 1), initial=0) / _MOST_CURVATURE)
    slope, curvature, cholesky = slope / excess, curvature / excess, times(total.precision, factor)
    precision = sandwich(
        cholesky, positive_part(curvature - sandwich(transposed(factor), exact.precision))
    )
    return Normal(
        precision, times(cholesky, slope) + times(exact.precision + precision, mean) - exact.linear
    )


def towards(
    exact: Normal,
    site: Normal,
    aim: Normal,
    pace: np.ndarray | float,
    reach: np.ndarray | float = _LONGEST_MOVE,
) -> tuple[Normal, np.ndarray, np.ndarray]:
    """A limited step from one site to another; the whole move in z; and the change of precision."""
    total = exact.plus(site)
    (mean, factor), gap = total.moments(), aim.precision - site.precision
    change = np.abs(sandwich(transposed(factor), gap)).max((0, 1), initial=0)
    shift = exact.plus(aim).moments()[0] - mean
    move = times(transposed(factor), times(total.precision, shift))
    precision = site.precision + pace * gap / np.maximum(1, change / _MOST_NARROWING)
    mean = mean + pace * shift / np.maximum(1, np.linalg.norm(move, axis=0) / reach)
    return Normal(precision, times(exact.precision + precision, mean) - exact.linear), move, change


def _where(
    chosen: np.ndarray, these: Iterable[np.ndarray], others: Iterable[np.ndarray]
) -> list[np.ndarray]:
    return [np.where(chosen, a, b) for a, b in zip(these, others, strict=True)]


def _hit_a_wall(
    exact: Normal, old: Normal, slope: np.ndarray, new: Normal, later: np.ndarray
) -> np.ndarray:
    """Whether a step made the slope much steeper, with both in the z of the old site."""
    total = exact.plus(new)
    in_b = times(total.precision, times(total.moments()[1], later))
    steepness = np.linalg.norm(times(transposed(exact.plus(old).moments()[1]), in_b), axis=0)
    return np.asarray(steepness > _STEEPER * np.maximum(np.linalg.norm(slope, axis=0), 2))


def approximate(
    exact: Normal, site: Normal, expand: Callable[[Normal], Expansion], steps: int = 40
) -> Normal:
    """The site at which each subject's expansion agrees with their approximation: the nearest
    variational optimum. `expand` is of the whole log density, in the z of the site that it gets."""
    n = site.linear.shape[-1]
    pace, reach, last = np.ones(n), np.full(n, _LONGEST_MOVE), 0 * site.linear
    moving, (wary, back) = np.ones(n, bool), np.zeros((2, n), bool)
    old, known = site, (0 * site.linear, 0 * site.precision)
    for step in range(steps if len(site.linear) else 0):
        found = expand(site)
        if step:  # one into a wall is taken back, since walking out of an exponential takes dozens
            back = moving & _hit_a_wall(exact, old, known[0], site, found[0])
        old, (slope, curvature) = Normal(*_where(back, old, site)), _where(back, known, found)
        known = slope, curvature
        pace, reach = np.where(back, pace / 3, pace), np.where(back, _LONGEST_MOVE, reach)
        new, move, change = towards(exact, old, site_from(exact, old, known), pace, reach)
        site, wary = Normal(*_where(moving, new, old)), wary | back
        length, turn = np.linalg.norm(move, axis=0), (move * last).sum(0)
        pace = np.where(turn < -0.5 * (last**2).sum(0), pace / 2, np.minimum(1.2 * pace, 1))
        reach = np.where((turn > 0) & (length > reach) & ~back, 2 * reach, _LONGEST_MOVE)
        moving, last = moving & (np.maximum(length, change) > _SETTLED), move
        if not moving.any():
            break
    return Normal(*_where(moving & wary, old, site))


def cross_terms(total: Normal, slopes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """How a site's linear term must move with each parameter, for z to stay centred.

    `slopes` holds the slope at the anchor, and then after each of the `steps`.
    """
    with np.errstate(invalid="ignore"):
        change = np.nan_to_num((slopes[1:] - slopes[0]) / steps[:, None, None], posinf=0, neginf=0)
    cholesky = times(total.precision, total.moments()[1])
    return np.asarray(np.einsum("ijn,cjn->cin", cholesky, change))


def newtons_rule(total: Normal, hessian: np.ndarray) -> np.ndarray:
    """What turns a change of the slope in z into the change of the linear term that follows it."""
    curvature, axes = np.linalg.eigh(-(hessian + transposed(hessian)).T / 2)
    inverse = (axes / np.maximum(abs(curvature), 0.7)[:, None] @ axes.mT).T
    return times(times(total.precision, total.moments()[1]), inverse)
