"""Rules for a standard normal: points [point, dimension] and their log weights."""

from functools import cache
from typing import NamedTuple

import numpy as np

from jointfit.structure.effects import PRODUCT_UP_TO


class Points(NamedTuple):
    points: np.ndarray
    log_weights: np.ndarray


def _equal(points: np.ndarray) -> Points:
    return Points(points, np.full(len(points), -np.log(len(points))))


@cache
def gauss_hermite(dimension: int, order: int) -> Points:
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    index = np.indices((order,) * dimension).reshape(dimension, order**dimension).T
    log_weights = np.log(weights / weights.sum())[index].sum(1)
    kept = log_weights > -11 - order / 3  # the corners of the grid carry nothing
    return Points(nodes[index][kept], log_weights[kept] - np.log(np.exp(log_weights[kept]).sum()))


@cache
def sigma_points(dimension: int) -> Points:
    """The smallest rule that is worth taking. It is exact for cubics."""
    if dimension <= 2:
        return gauss_hermite(dimension, (1, 9, 3)[dimension])
    # Turned, so that no point is far out along one of the first axes, where the data are.
    k = np.arange(dimension)
    turn = np.cos(np.pi * (k[:, None] + 0.5) * k / dimension) * np.where(k, 2**0.5, 1)
    return _equal(np.vstack([turn, -turn]))


@cache
def uniform_points(dimension: int, count: int, variant: int = 0) -> np.ndarray:
    """Scrambled Sobol points. `count` is a power of 2."""
    from scipy.stats import qmc

    return np.asarray(qmc.Sobol(dimension, seed=variant).random(count))


@cache
def sobol(dimension: int, count: int, variant: int = 0) -> Points:
    """In opposite pairs, with exactly the right covariance."""
    from scipy.special import ndtri

    half = ndtri(uniform_points(dimension, count // 2, variant))
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return _equal(np.stack([half, -half], 1).reshape(count, dimension))


def entry_rule(dimension: int, level: int) -> Points:
    """Over the population's random effects, for the chance of surviving to entry."""
    if dimension <= PRODUCT_UP_TO:
        return gauss_hermite(dimension, round((1, 15, 9, 7)[dimension] * 1.5**level))
    return sobol(dimension, 128 * 2**level)
