"""Cubature rules for a standard normal in several dimensions.

Each gives points zₖ and weights wₖ that sum to 1, so that E f(z) ≈ Σₖ wₖ f(zₖ). A product of
Gauss-Hermite rules converges fastest, but its size is exponential in the dimension. Sobol points,
a quasi-Monte Carlo rule, take over from there.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from jointfit.quadrature.sobol import uniform_points
from jointfit.structure.effects import PRODUCT_UP_TO

# A product rule's corners carry nothing, so points are dropped where the log weight is below
# −(11 + order / 3). A finer rule thus reaches further into the tails too.
_DROPPED_BELOW = -11
_ORDERS_PER_LOG_UNIT = 3
_HIGHEST_NUMPY_ORDER = 300  # Its weights overflow soon after, but SciPy is slow to import.
# By dimension, the orders of product rules. They fall as each order gets dearer.
_SIGMA_ORDERS = {0: 1, 1: 9, 2: 3}
_ENTRY_ORDERS = {0: 1, 1: 15, 2: 9, 3: 7}
_ORDER_GROWTH = 1.5  # From level to level, it about doubles the points in two dimensions.
_FEWEST_ENTRY_SOBOL = 128  # It is about the size of the coarsest grid in three dimensions.
# A subject's rules. Few subjects need the last, so they can go far.
_SUBJECT_ORDERS = {
    1: (14, 21, 32, 48, 72, 108),
    2: (5, 8, 12, 18, 27, 40, 60),
    3: (3, 5, 8, 12, 18, 27),
}
_FEWEST_IF_LOG_CONCAVE, _FEWEST_OTHERWISE, _MOST_POINTS = (
    32,
    128,
    2**15,
)  # of a subject's Sobol points
_FEWEST_PER_EFFECT = 4  # since their covariance is made exact
_SOBOL_GROWTH = 4  # which halves the error even of plain Monte Carlo


class Points(NamedTuple):
    points: np.ndarray  # [point, dimension]
    log_weights: np.ndarray  # [point]


def _equally_weighted(points: np.ndarray) -> Points:
    return Points(points, np.full(len(points), -np.log(len(points))))


@cache
def gauss_hermite(dimension: int, order: int) -> Points:
    """The product of rules of `order` nodes, without its corners."""
    if order <= _HIGHEST_NUMPY_ORDER:
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    else:
        from scipy.special import roots_hermitenorm

        nodes, weights = roots_hermitenorm(order)
    index = np.indices((order,) * dimension).reshape(dimension, order**dimension).T
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights / weights.sum())[index].sum(1)
    kept = log_weights > _DROPPED_BELOW - order / _ORDERS_PER_LOG_UNIT
    return Points(nodes[index][kept], log_weights[kept] - np.log(np.exp(log_weights[kept]).sum()))


@cache
def sigma_points(dimension: int) -> Points:
    """The smallest rule that is worth taking. It is exact for cubics.

    From three dimensions it has a pair of points on each of some orthogonal axes, as in the
    unscented transform.
    """
    if dimension in _SIGMA_ORDERS:
        return gauss_hermite(dimension, _SIGMA_ORDERS[dimension])
    # The axes are those of the discrete cosine transform, so that no point is far out along one of
    # the first effects, which the data pin down.
    k = np.arange(dimension)
    axes = np.cos(np.pi * (k[:, None] + 0.5) * k / dimension) * np.where(k, 2**0.5, 1)
    return _equally_weighted(np.vstack([axes, -axes]))


@cache
def sobol(dimension: int, count: int, variant: int = 0) -> Points:
    """In opposite pairs and with exactly the right covariance, so it is exact for cubics."""
    from scipy.special import ndtri

    half = ndtri(uniform_points(dimension, count // 2, variant))
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return _equally_weighted(np.stack([half, -half], 1).reshape(count, dimension))


def entry_rule(dimension: int, level: int) -> Points:
    """For the chance of surviving to entry. Each level has about twice the points of the last."""
    if dimension <= PRODUCT_UP_TO:
        return gauss_hermite(dimension, round(_ENTRY_ORDERS[dimension] * _ORDER_GROWTH**level))
    return sobol(dimension, _FEWEST_ENTRY_SOBOL * 2**level)


def subject_rules(dimension: int, are_products: bool, is_log_concave: bool) -> list[Points | int]:
    """Ever larger rules for a subject's posterior: its centre alone, the sigma points, and then
    product rules or numbers of points to take from the subject's proposal."""
    if not dimension:
        return [sigma_points(0)]
    rules: list[Points | int] = [gauss_hermite(dimension, 1), sigma_points(dimension)]
    if are_products:
        return rules + [gauss_hermite(dimension, order) for order in _SUBJECT_ORDERS[dimension]]
    count = _FEWEST_IF_LOG_CONCAVE if is_log_concave else _FEWEST_OTHERWISE
    count = max(count, _FEWEST_PER_EFFECT * 2 ** dimension.bit_length())
    while count <= _MOST_POINTS:
        rules.append(count)
        count *= _SOBOL_GROWTH
    return rules
