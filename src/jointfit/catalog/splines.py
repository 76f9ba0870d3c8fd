"""Spline arithmetic shared by formulas, baselines and smooth associations."""

import numpy as np

from jointfit.catalog.backend import Array, namespace


def rounded(x: Array, width: float, direction: Array = np.round) -> Array:
    """To about three digits of a range's width. A knot is stored in exported models, so it must
    not be one subject's own value."""
    digits = 2 - int(np.floor(np.log10(width)))
    return np.round(direction(np.round(np.multiply(x, 10.0**digits), 8)) / 10.0**digits, digits)


def b_splines(x: np.ndarray, knots: np.ndarray, degree: int, derivative: int = 0) -> np.ndarray:
    """The B-splines on `knots`, or a derivative, as [function, *x.shape].

    The outermost polynomial pieces continue beyond the ends.
    """
    count = len(knots) - degree - 1
    if derivative > degree:
        return np.zeros((count, *x.shape))
    span = np.clip(np.searchsorted(knots, x, side="right") - 1, degree, count - 1)
    local = [np.ones(x.shape)]  # the functions that are not zero on each point's span
    for order in range(1, degree + 1):
        raised, carried = [], np.zeros(x.shape)
        for j, lower in enumerate(local):
            left, right = knots[span + j + 1 - order], knots[span + j + 1]
            share = lower / (right - left)
            falling, rising = (
                (-order, order) if order > degree - derivative else (right - x, x - left)
            )
            raised.append(carried + falling * share)
            carried = rising * share
        local = [*raised, carried]
    basis = np.zeros((count, *x.shape))
    for j, values in enumerate(local):
        np.put_along_axis(basis, (span - degree + j)[None], values[None], axis=0)
    return basis


def penalised_basis(penalty: np.ndarray, basis: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Recombine a penalised basis so that its prior and its information are both diagonal.

    `basis` [function, point] is evaluated where the information lies, and `free` holds the
    coefficient vectors that the penalty ignores. Returns a matrix [new, function]. Over the
    points, the new ones are orthogonal to each other and to the free curves, and their mean
    squares sum to 1: with independent N(0, s²) coefficients, s is the curve's typical distance
    from the free curves.
    """
    strength, directions = np.linalg.eigh(penalty)
    whitened = (directions[:, len(free) :] / np.sqrt(strength[len(free) :])).T
    overlap = np.linalg.lstsq((free @ basis).T, (whitened @ basis).T, rcond=None)[0]
    whitened = whitened - overlap.T @ free
    values = whitened @ basis
    power, rotation = np.linalg.eigh(values @ values.T / basis.shape[1])
    return np.asarray(rotation[:, ::-1].T @ whitened / np.sqrt(power.sum()))


def truncated_cubics(x: Array, knots: Array, weights: Array) -> Array:
    """weights[0] + weights[1] x + the sum of weights[2 + k] (x - knots[k])³ beyond each knot."""
    xp = namespace(x, weights)
    total = weights[0] + weights[1] * x
    for k in range(len(knots)):
        total = total + weights[2 + k] * xp.maximum(x - knots[k], 0.0) ** 3
    return total
