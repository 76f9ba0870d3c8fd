"""The Cox model that validation compares with, and that it weighs censoring by.

It maximises the partial likelihood with Efron's (1977) rule for ties. With sampling weights w, and
risks rⱼ = wⱼ exp(xⱼ'β), the d events at one time contribute

    Σᵢ wᵢ xᵢ'β − w̄ Σₖ log(Σ_at risk rⱼ − (k / d) Σ_events rⱼ),    k = 0, ..., d − 1,

where w̄ is their mean weight (Therneau and Grambsch 2000, section 7.3).
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

_LARGEST_LOG_RATIO = 50  # keeps a risk finite where the events are separated from the rest
_FLAT = 1e-7  # of the gradient, for each event
_MOST_ITERATIONS = 200  # Under separation there is no maximum, which is no harm to a prediction.


class Cox(NamedTuple):
    """A fitted Cox model with Breslow's baseline."""

    centre: np.ndarray
    coefficients: np.ndarray
    times: np.ndarray
    jumps: np.ndarray

    @classmethod
    def fit(
        cls, time: np.ndarray, has_event: np.ndarray, x: np.ndarray, weights: np.ndarray | None
    ) -> "Cox":
        weights = np.ones(len(time)) if weights is None else weights
        order = np.argsort(time)
        time = time[order]
        has_event = has_event[order]
        x = x[order]
        weights = weights[order]
        # Principal components drop constant and repeated columns, and make the search easy.
        centre = x.mean(0)
        scale = np.where(x.std(0) > 1e-12 * np.abs(x).max(0), x.std(0), np.inf)
        _, size, axes = np.linalg.svd((x - centre) / scale / np.sqrt(len(x)), full_matrices=False)
        basis = (axes[size > 1e-6] / size[size > 1e-6, None] / scale).T
        coefficients = np.zeros(x.shape[1])
        if basis.size and has_event.any():
            coefficients = basis @ _maximum(time, has_event, (x - centre) @ basis, weights)
        times, tie = np.unique(time[has_event], return_inverse=True)
        risks = weights * _relative((x - centre) @ coefficients)
        at_risk = _from_the_end(risks)[np.searchsorted(time, times)]
        return cls(centre, coefficients, times, np.bincount(tie, weights[has_event]) / at_risk)

    def relative(self, x: np.ndarray) -> np.ndarray:
        return _relative((x - self.centre) @ self.coefficients)


def _relative(log_ratios: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(np.clip(log_ratios, -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)))


def _from_the_end(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1])[::-1]


def _maximum(
    time: np.ndarray, has_event: np.ndarray, x: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The coefficients. The subjects are in the order of their times."""
    weights = weights / weights[has_event].sum()
    times, first, tie, sizes = np.unique(
        time[has_event], return_index=True, return_inverse=True, return_counts=True
    )
    share_gone = (np.arange(len(tie)) - first[tie]) / sizes[tie]
    mean_weight = (np.bincount(tie, weights[has_event]) / sizes)[tie]
    first_at_risk = np.searchsorted(time, times)
    times_passed = np.searchsorted(times, time, "right")

    def loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        relative = _relative(x @ coefficients)
        risks = weights * relative
        tied = np.bincount(tie, risks[has_event])
        at_risk = _from_the_end(risks)[first_at_risk][tie] - share_gone * tied[tie]
        jumps = mean_weight / at_risk
        cumulative = np.append(0, np.cumsum(np.bincount(tie, jumps)))[times_passed]
        cumulative[has_event] -= np.bincount(tie, share_gone * jumps)[tie]
        loss = mean_weight @ np.log(at_risk) - weights[has_event] @ np.log(relative[has_event])
        return loss, (risks * cumulative - weights * has_event) @ x

    options = {"gtol": _FLAT, "maxiter": _MOST_ITERATIONS}
    start = np.zeros(x.shape[1])
    return np.asarray(minimize(loss_and_gradient, start, jac=True, options=options).x)
