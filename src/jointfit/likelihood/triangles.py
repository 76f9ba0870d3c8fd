"""Cholesky factors of many small matrices. The subject axis is last: LAPACK is slow on these."""

import numpy as np

from jointfit.catalog.backend import Array, namespace, stored, total


def inverse_cholesky(precision: Array) -> Array:
    """L^-1, lower triangular, for L L' = precision [effect, effect, subject].

    It is elimination in place: each column that is cleared takes that of the inverse.
    """
    xp, q, rest, rows = namespace(precision), len(precision), precision, []
    column = np.arange(q)[:, None]
    for k in range(q):
        scale = stored(1 / xp.sqrt(rest[0, k]))
        row = xp.where(column == k, 1, rest[0]) * scale
        rows.append(xp.where(column <= k, row, 0))
        if k < q - 1:
            rest = stored(xp.where(column == k, 0, rest[1:]) - (rest[1:, k] * scale)[:, None] * row)
    return stored(xp.stack(rows)) if q else precision


def times(matrix: Array, vector: Array) -> Array:
    return stored(total(matrix[:, j] * vector[j] for j in range(len(vector))))


def transposed_times(matrix: Array, vector: Array) -> Array:
    return stored(total(matrix[j] * vector[j] for j in range(len(vector))))
