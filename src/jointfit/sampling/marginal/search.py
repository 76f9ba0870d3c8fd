"""Climb to a mode of a log density of θ, and measure its curvature there.

The method is BFGS with a backtracking line search (Nocedal and Wright, "Numerical Optimization",
chapter 6). It keeps a guess B of the posterior covariance, steps by B × gradient, and improves B
from how the gradient changed. A cohort's value is rounded in single precision, so a step is also
accepted on the evidence of its slopes, as in Hager and Zhang (2005). That is why this is not
SciPy's, whose line search would fail there.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jointfit.sampling.metric import Metric
from jointfit.sampling.newton import bounded_inverse

LogDensity: TypeAlias = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""The value and the gradient."""

_MOST_STEPS = 200
_MOST_TRIES, _SHORTER = 12, 3.0  # of one step, and the factor between them
_LONGEST_STEP = 0.5  # in any coordinate. They are standardised, and a site is good only so far.
_ROUNDING = 1e-6  # of a value, relative to its size
_OVERSHOOT = 0.8  # On a parabola, a step has gained if its slope has not reversed by this share.
_NUDGE = 0.01  # of a posterior SD, for a curvature by differences


class Summit(NamedTuple):
    theta: np.ndarray
    value: float
    covariance: np.ndarray  # B


def climbed(
    log_density: LogDensity,
    theta: np.ndarray,
    covariance: np.ndarray,
    near_enough: float,
    stop: Callable[[np.ndarray], bool] | None = None,
) -> Summit:
    """Until the squared distance left, in posterior SDs, is `near_enough`. Whatever has no variance
    in the `covariance` stays as it is."""
    value, gradient = log_density(theta)
    for _ in range(_MOST_STEPS):
        step = covariance @ gradient
        if not step @ gradient > near_enough or (stop and stop(theta)):
            break
        step /= max(1.0, abs(step).max() / _LONGEST_STEP)
        for _ in range(_MOST_TRIES):
            new_value, new_gradient = log_density(theta + step)
            is_level = new_value > value - _ROUNDING * abs(value)
            has_gained = new_gradient @ step > -_OVERSHOOT * gradient @ step
            if np.isfinite(new_gradient).all() and (new_value > value or (is_level and has_gained)):
                break
            step /= _SHORTER
        else:
            break
        fall = gradient - new_gradient
        if (bend := fall @ step) > 0:
            kept = np.eye(len(theta)) - np.outer(step, fall) / bend
            covariance = kept @ covariance @ kept.T + np.outer(step, step) / bend
        theta, value, gradient = theta + step, new_value, new_gradient
    return Summit(theta, value, covariance)


def laplace(log_densities: Callable[[np.ndarray], np.ndarray], near: Metric) -> Metric:
    """The normal with the curvature at this origin, of a density that is cheap at many points."""
    steps = _NUDGE * near.cholesky.T
    sums = steps[:, None] + steps
    differences = steps[:, None] - steps
    with np.errstate(all="ignore"):
        at = [log_densities(near.origin + x) for x in (sums, -sums, differences)]
        curvature = np.nan_to_num(at[2] + at[2].T - at[0] - at[1]) / (2 * _NUDGE) ** 2
    factor = np.linalg.cholesky(bounded_inverse(curvature, near))
    return Metric(near.origin, near.cholesky @ factor)
