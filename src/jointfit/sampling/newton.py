"""The mode and the curvature of the log density in θ, with z held.

The method is Newton's, with a backtracking line search (Nocedal and Wright, "Numerical
Optimization", chapter 3):

    x ← x + length × H⁻¹ gradient,

where H is minus the Hessian, with its eigenvalues made positive. z is held because the joint mode
over θ and z is no use: there, the associations run away.
"""

import numpy as np

from jointfit.errors import InputError
from jointfit.sampling.kernels.kernel import Kernel
from jointfit.sampling.metric import Metric

_MOST_STEPS = 20  # The answer is only a start, and the chains do whatever is left.
_NEAR_ENOUGH = 0.5  # the squared distance to the mode, in posterior SDs
_LENGTHS = 0.5 ** np.arange(20)  # of a step, which are tried in turn
# θ is standardised, so on its own scale these are wide. They keep a flat direction in bounds.
_WIDEST_SD = 2.0
_LONGEST_STEP = 1.0


def curvature(kernel: Kernel, metric: Metric, x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Minus the Hessian in x, for the population's parameters, by differences of the gradient."""

    def slope(point: np.ndarray) -> np.ndarray:
        grad_x, _ = kernel.gradient(metric, point, z)
        return np.asarray(metric.axes @ grad_x)

    here = slope(x)
    moved = np.array([slope(x + kernel.nudge * axis) for axis in metric.axes])
    with np.errstate(all="ignore"):
        change = np.nan_to_num((here - moved) / kernel.nudge, posinf=0, neginf=0)
    return np.asarray((change + change.T) / 2)


def mode_and_curvature(kernel: Kernel, rough: Metric, z: np.ndarray) -> Metric:
    """The metric whose origin is the mode at this z, and whose covariance is H⁻¹ there."""

    def value_at(x: np.ndarray) -> float:
        return float(kernel.state_at(rough, x, z).log_density)

    def gradient_at(x: np.ndarray) -> np.ndarray:
        grad_x, _ = kernel.gradient(rough, x, z)
        return grad_x

    def uphill(
        x: np.ndarray, step: np.ndarray, value: float
    ) -> tuple[np.ndarray, float, np.ndarray] | None:
        """The farthest trial point that is higher and has a gradient, with its value and that."""
        for length in _LENGTHS:
            trial = x + length * step
            trial_value = value_at(trial)
            if trial_value > value and np.isfinite(trial_gradient := gradient_at(trial)).all():
                return trial, trial_value, trial_gradient
        return None

    x = np.zeros(len(rough.origin))
    value = value_at(x)
    gradient = gradient_at(x)
    if not np.isfinite([value, *gradient]).all():
        raise InputError(
            "The likelihood or its gradient is not finite at the starting values. "
            "Check that every function in the formulas is defined for all values that it can be "
            "given, and that any offset is on the scale of the link."
        )
    for _ in range(_MOST_STEPS):
        covariance = bounded_inverse(curvature(kernel, rough, x, z), rough)
        step = covariance @ rough.axes @ gradient @ rough.axes
        if step @ gradient < _NEAR_ENOUGH:
            break
        step /= max(1.0, np.abs(rough.theta(step) - rough.origin).max() / _LONGEST_STEP)
        higher = uphill(x, step, value)
        if higher is None:
            break
        x, value, gradient = higher
    return Metric(rough.theta(x), rough.cholesky @ np.linalg.cholesky(covariance))


def bounded_inverse(curvature: np.ndarray, metric: Metric) -> np.ndarray:
    """A covariance of x, even where the density is flat or bends upwards."""
    bends, directions = np.linalg.eigh(curvature)
    least_bends = ((metric.cholesky @ directions) ** 2).sum(0) / _WIDEST_SD**2
    return np.asarray(directions / np.maximum(np.abs(bends), least_bends) @ directions.T)
