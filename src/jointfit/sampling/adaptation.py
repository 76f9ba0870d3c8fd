"""Estimates of the step size and the metric from warm-up draws."""

import numpy as np


class StepSize:
    """Dual averaging (Hoffman and Gelman 2014), for each kind of move."""

    def __init__(self, step: np.ndarray, target: np.ndarray, largest: float) -> None:
        self.target, self.largest = target, np.log(largest)
        self.anchor = self.current = self.average = np.log(step)
        self.shortfall, self.count = np.zeros(len(step)), 0

    def update(self, acceptance: np.ndarray) -> None:
        self.count += 1
        self.shortfall += (self.target - acceptance - self.shortfall) / (self.count + 10)
        # Gentler than the published gain: every stage after the first starts near its answer.
        self.current = np.minimum(
            self.anchor - self.shortfall * np.sqrt(self.count) / 0.15, self.largest
        )
        self.average = self.average + (self.current - self.average) * self.count**-0.75


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.maximum(values, 1e-12) ** exponent @ vectors.T)


def _covariance(rows: np.ndarray, prior: np.ndarray, prior_draws: float) -> np.ndarray:
    centred = rows - rows.mean(0)
    return np.asarray((centred.T @ centred + prior_draws * prior) / (len(rows) + prior_draws))


def from_draws(x: np.ndarray, prior_draws: float = 0) -> np.ndarray:
    """The factor that whitens these draws further, as if some more were white already."""
    size = x.shape[1]
    return np.linalg.cholesky(_covariance(x, np.eye(size), 5 + size / 4 + prior_draws))


def from_curvature(
    x: np.ndarray, grad_x: np.ndarray, curvature: np.ndarray, holds_z: bool
) -> tuple[np.ndarray, float]:
    """The factor that whitens these draws further, and the widest SD that then remains.

    It gives the geometric mean of the draws' covariance and the inverse curvature (Seyboldt,
    Carlson and Carpenter's Fisher divergence criterion). With z held, the curvature alone shows
    how far theta can move.
    """
    count, size = x.shape
    values, vectors = np.linalg.eigh(curvature)
    curvature = vectors * np.maximum(abs(values), 0.1) @ vectors.T
    # The gradients' covariance is the mean curvature too. One at a wall would swamp the rest.
    lengths = np.linalg.norm(grad_x, axis=1, keepdims=True)
    tame = grad_x / np.maximum(1, lengths / (3 * np.median(lengths) + 1e-9))
    factor = _power(_covariance(tame, curvature, 10 * size), -0.5)
    if holds_z:
        return factor, 1.0
    widths, axes = np.linalg.eigh(_covariance(np.linalg.solve(factor, x.T).T, np.eye(size), 5))
    # Noise alone would give variances up to this (Marchenko and Pastur).
    widths = np.maximum(widths / (1 + 0.7 * (size / count) ** 0.5) ** 2, 1) ** 0.25
    return factor @ (axes * widths), float(min(widths.max(), 4))
