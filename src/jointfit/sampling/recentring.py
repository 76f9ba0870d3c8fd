"""A second change of variables for large studies, which takes in each subject's event record.

The transport knows only the markers, so the event leaves each z a little off a standard normal.
Those errors add up over subjects and shorten the step. In a large study theta hardly moves, so a
normal approximation of each z at one theta removes most of them. It is frozen after warm-up, and
the posterior stays exact however poor it is.
"""

from collections.abc import Callable

import numpy as np

from jointfit.density.transport import Centring

_NODE = 3**0.5  # of the three-point Gauss-Hermite rule
_PRECISIONS = (0.5, 6.0)  # how far one update may widen or narrow a subject's spread
_LONGEST_MOVE = 2.0


def standard(shape: tuple[int, ...]) -> Centring:
    blocks, effects, size = shape
    return Centring(np.zeros(shape), np.tile(np.eye(effects)[..., None], (blocks, 1, 1, size)))


def improved(centring: Centring, gradient_at: Callable[[np.ndarray], np.ndarray]) -> Centring:
    """One Newton step for every subject at once, with derivatives averaged over their spread."""
    zero = np.zeros(centring.mean.shape)
    middle = gradient_at(zero)
    slope, columns = middle, []
    with np.errstate(all="ignore"):
        for step in _NODE * np.eye(zero.shape[1])[..., None]:
            up, down = gradient_at(zero + step), gradient_at(zero - step)
            slope = slope + (up + down - 2 * middle) / (2 * _NODE**2)
            columns.append((down - up) / (2 * _NODE))
    slope, precision = slope.swapaxes(1, 2), np.stack(columns, -1).swapaxes(1, 2)
    overflowed = ~np.isfinite(slope + precision.sum(-1)).all(-1)
    slope[overflowed], precision[overflowed] = 0, 4 * np.eye(zero.shape[1])
    values, vectors = np.linalg.eigh((precision + precision.swapaxes(-1, -2)) / 2)
    values = values[..., None, :]

    def power(exponent: float, most: float) -> np.ndarray:
        scaled = vectors * np.clip(values, _PRECISIONS[0], most) ** exponent
        return np.asarray(scaled @ vectors.swapaxes(-1, -2))

    move = np.einsum("bnij,bnj->bin", power(-1, np.inf), slope)
    move /= np.maximum(1, np.linalg.norm(move, axis=1, keepdims=True) / _LONGEST_MOVE)
    root = np.einsum("bijn,bnjk->bikn", centring.root, power(-0.5, _PRECISIONS[1]), order="C")
    return Centring(_placed(centring, move), root)


def carried_over(z: np.ndarray, old: Centring, new: Centring) -> np.ndarray:
    """The same random effects, in the new variables."""
    gap = (_placed(old, z) - new.mean).swapaxes(1, 2)[..., None]
    solved = np.linalg.solve(new.root.transpose(0, 3, 1, 2), gap)
    return np.ascontiguousarray(solved[..., 0].swapaxes(1, 2))


def _placed(centring: Centring, z: np.ndarray) -> np.ndarray:
    return np.asarray(centring.mean + (centring.root * z[:, None]).sum(2))
