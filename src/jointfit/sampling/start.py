"""Where the chains begin, and their first metric."""

import numpy as np

from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.latent.transport import Site
from jointfit.learning.pilot import Pilot
from jointfit.likelihood.population import unconstrain
from jointfit.sampling.centring import recentred
from jointfit.sampling.kernels.kernel import Kernel, Metric, State
from jointfit.structure.model import FrozenModel

_MOST_ROUNDS = 8
_DISPERSION = 2.0  # of the starting points, in posterior SDs


def rough_values(frozen: FrozenModel, study: Study, pilot: Pilot) -> np.ndarray:
    """The pilot's markers, with constant hazards that ignore them."""
    form, records = frozen.form, study.records
    values = np.array(
        [0.3 if p.kind == "shrinkage" else float(p.positive) for p in frozen.parameters]
    )
    values[: len(pilot.values)] = pilot.values
    for hazard, own in zip(form.hazards, frozen.hazards, strict=True):
        rate = sum(own.constants.events) / (records.upper - records.entry).sum()
        values[hazard.levels[:: len(hazard.levels) // hazard.strata]] = np.log(rate)
    sd = np.sqrt(np.diag(pilot.covariance))
    values[form.scalars :] = [*sd, *(pilot.covariance[i, j] / sd[i] / sd[j] for i, j in form.pairs)]
    return values


def rough_metric(frozen: FrozenModel, study: Study, values: np.ndarray) -> Metric:
    """Standard errors from counts of subjects and events alone."""
    counts = {hazard.name: sum(hazard.constants.events) for hazard in frozen.hazards}
    sd = [
        0.5 if p.shrunk_by or p.kind == "shrinkage" else counts.get(p.submodel, len(study)) ** -0.5
        for p in frozen.parameters
    ]
    return Metric(unconstrain(frozen.form, frozen.coordinates, values), np.diag(sd))


def mode_and_curvature(kernel: Kernel, rough: Metric, z: np.ndarray | None = None) -> Metric:
    """Damped Newton steps in theta, with z held fixed, by default at 0.

    The joint mode over theta and z is no use: there, the associations run away.
    """
    z, size = np.zeros(kernel.z_shape) if z is None else z, len(rough.centre)

    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        state = kernel.state_at(rough, x, z)
        return float(state.log_density), np.asarray(state.grad_x)

    x = np.zeros(size)
    value, gradient = evaluate(x)
    if not np.isfinite([value, *gradient]).all():
        raise InputError(
            "The likelihood or its gradient is not finite at the starting values. "
            "Check that every function in the hazard is defined for all values of the trajectory."
        )
    for _ in range(20):
        hessian = (
            np.array([evaluate(x + step)[1] - gradient for step in 1e-4 * np.eye(size)]) / 1e-4
        )
        curvature, directions = np.linalg.eigh(
            np.nan_to_num(-(hessian + hessian.T) / 2, posinf=0, neginf=0)
        )
        # No direction is given a spread of over 2 on theta's own scale.
        floor = ((rough.cholesky @ directions) ** 2).sum(0) / 4
        covariance = directions / np.maximum(np.abs(curvature), floor) @ directions.T
        move = covariance @ gradient
        if move @ gradient < 0.5:
            break
        move /= max(1.0, np.abs(rough.cholesky @ move).max())
        for length in 0.5 ** np.arange(20):
            trial = evaluate(x + length * move)
            if trial[0] > value and np.isfinite([trial[0], *trial[1]]).all():
                x, (value, gradient) = x + length * move, trial
                break
        else:
            break
    return Metric(
        rough.centre + rough.cholesky @ x, rough.cholesky @ np.linalg.cholesky(covariance)
    )


def settled(
    kernel: Kernel, metric: Metric, site: Site, rng: np.random.Generator
) -> tuple[Kernel, Metric, Site]:
    """Centre the subjects and theta in turn, until theta is within reach of its posterior.

    The mode at z = 0 may be many SDs away. One draw of z stands in for the integral over it, with
    an error of about one SD.
    """
    kernel, site = recentred(kernel, metric, site, 20, crossed=False)
    if not kernel.uses_gradients:
        return kernel, metric, site
    metric = mode_and_curvature(kernel, metric)
    z, zero = rng.standard_normal(kernel.z_shape), np.zeros(len(metric.centre))
    for _ in range(_MOST_ROUNDS if kernel.layout.is_large else 0):
        kernel, site = recentred(kernel, metric, site, 2)
        state = kernel.state_at(metric, zero, z)
        slope = np.asarray(state.grad_x)
        if not np.isfinite([float(state.log_density), *slope]).all():
            z = z / 2
        elif slope @ slope < len(slope):
            break
        else:
            metric = mode_and_curvature(kernel, metric, z)
    return kernel, metric, site


def dispersed_start(kernel: Kernel, metric: Metric, rng: np.random.Generator) -> State:
    x, z = (
        _DISPERSION * rng.standard_normal(len(metric.centre)),
        rng.standard_normal(kernel.z_shape),
    )
    centre = float(np.sum(kernel.state_at(metric, 0 * x, 0 * z).log_density))
    for shrink in 0.7 ** np.arange(30):
        state = kernel.state_at(metric, shrink * x, shrink * z)
        # A steep hazard can make a point thousands of times less likely than its distance suggests.
        if (
            np.sum(state.log_density) > centre - 2 * (x @ x + np.vdot(z, z))
            and np.isfinite(state.grad_x).all()
        ):
            return state
    raise InputError(
        "No starting point with a finite likelihood was found. Check the hazard's functions."
    )
