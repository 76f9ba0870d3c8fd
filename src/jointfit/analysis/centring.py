"""Centre a rule on each subject's own posterior in z, by matching its moments."""

from collections.abc import Callable

import numpy as np

from jointfit.density.transport import Centring

_MOST_STEPS = 80


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights over the second last axis. They are equal where all have underflowed."""
    floored = np.maximum(np.nan_to_num(log_weights, nan=-1e300), -1e300)
    weights = np.exp(floored - floored.max(-2, keepdims=True))
    return np.asarray(weights / weights.sum(-2, keepdims=True))


def centre(
    weights_under: Callable[[Centring], np.ndarray], points: np.ndarray, subjects: int
) -> Centring:
    """`weights_under` gives the normalised weights [point, subject] of a rule so centred.

    Each subject stops when their own moments settle, so nobody's result depends on the others.
    It takes no derivative, and so serves steps too.
    """
    q = points.shape[1]
    # Importance sampling needs a proposal with room to spare; a Gauss rule does not.
    wider = 1.0 if q <= 3 else 1.1
    mean, root = np.zeros((q, subjects)), np.tile(np.eye(q), (subjects, 1, 1))
    moving = np.ones(subjects, bool)
    for _ in range(_MOST_STEPS):
        weights = weights_under(Centring(mean, wider * root.transpose(1, 2, 0)))
        shift = wider * weights.T @ points
        found = (
            wider**2 * np.einsum("pn,pi,pj->nij", weights, points, points)
            - shift[:, :, None] * shift[:, None]
        )
        # Few effective points say little about the spread, so then the old one mostly stays.
        trust = 1 / (1 + (q if wider == 1 else 5 * q) * (weights**2).sum(0))
        change = trust[:, None, None] * (found - np.eye(q))
        mean = np.where(moving, mean + np.einsum("nij,nj->in", root, shift), mean)
        root = np.where(moving[:, None, None], root @ np.linalg.cholesky(np.eye(q) + change), root)
        moving &= (np.abs(shift).max(1) > 0.1) | (np.abs(change).max((1, 2)) > 0.1)
        if not moving.any():
            break
    return Centring(mean, wider * root.transpose(1, 2, 0))
