"""A few of a large rule's points, weighted to give the same means under any likely parameters.

This is empirical cubature (Hernández, Caicedo and Ferrer, 2017): the integrands at some draws span
nearly all of them, and a positive rule that is exact for n functions needs only n points.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jointfit.quadrature.effects import Points

KEPT = 36
MOST_EFFECTS = 5  # with more, so few points do not do
_DIRECTIONS = 8  # among the quantities, which are mostly one curve at many times
_OF_THE_DENSITY = 0.5  # how much its integral counts, beside a quantity in its posterior SDs


class Thinned(NamedTuple):
    level: Points | int


def thinned(weights: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions among the points, and log factors for their weights. `weights` [draw, point] sum
    to 1 at each draw, and `values` are [draw, point, quantity]."""
    from scipy.optimize import nnls

    means = np.einsum("dp,dpk->dk", weights, values)
    scale = means.std(0) + 1e-6 * abs(means).mean(0) + 1e-12
    gaps = (values - means[:, None]) / scale
    usual, factors = weights.mean(0) + 1e-12, np.zeros(weights.shape[1])
    with suppress(RuntimeError, ValueError):  # the rule is then useless, as its check will show
        directions = np.linalg.eigh((gaps[0].T * usual) @ gaps[0])[1][:, -_DIRECTIONS:]
        shares = weights * (gaps @ directions).transpose(2, 0, 1)
        rows = np.concatenate([*shares, _OF_THE_DENSITY * weights]) / usual
        sizes, axes = np.linalg.eigh((rows * usual) @ rows.T)
        main = (axes / np.sqrt(np.maximum(sizes, 1e-10 * sizes[-1])))[:, -KEPT:].T @ rows
        some = np.flatnonzero(usual >= np.quantile(usual, 0.2))[:: 1 + len(usual) // 1500]
        factors[some] = nnls(main[:, some], main @ usual)[0] / usual[some]
    kept = np.argsort(-factors, kind="stable")[:KEPT]
    return kept, np.log(factors[kept] + 1e-300)
