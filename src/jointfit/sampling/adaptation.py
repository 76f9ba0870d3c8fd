"""Estimates of the step size and the metric from warm-up draws."""

import numpy as np

from jointfit.sampling.kernels.kernel import Metric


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


def _covariance(rows: np.ndarray, prior_draws: float) -> np.ndarray:
    centred = rows - rows.mean(0)
    return np.asarray(
        (centred.T @ centred + prior_draws * np.eye(rows.shape[1])) / (len(rows) + prior_draws)
    )


def renewed_metric(
    metric: Metric, x: np.ndarray, grad_x: np.ndarray | None
) -> tuple[Metric, float]:
    """A new metric from whitened draws of all chains, and the widest SD that remains under it.

    With gradients it is the geometric mean of the draws' covariance and the gradients' inverse
    covariance (Seyboldt, Carlson and Carpenter's Fisher divergence criterion). That is exact
    for a normal posterior, however few the draws.
    """
    size = x.shape[1]
    draws = covariance = _covariance(x, 5 + size / 4)
    if grad_x is not None:
        half = _power(_covariance(grad_x, 5 + size / 4), 0.5)
        inverse = np.linalg.inv(half)
        covariance = inverse @ _power(half @ draws @ half, 0.5) @ inverse
    cholesky = np.linalg.cholesky(covariance)
    remaining = np.linalg.solve(cholesky, np.linalg.solve(cholesky, draws).T)
    reach = float(np.clip(np.sqrt(np.linalg.eigvalsh(remaining)[-1]), 1, 4))
    return Metric(metric.centre + metric.cholesky @ x.mean(0), metric.cholesky @ cholesky), reach
