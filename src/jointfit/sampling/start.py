"""Where the chains begin, and their first metric."""

import numpy as np

from jointfit.data.study import Study
from jointfit.density.population import unconstrain
from jointfit.density.transport import Centring
from jointfit.design.coordinates import coordinates
from jointfit.design.design import Design
from jointfit.design.pilot import Pilot
from jointfit.errors import InputError
from jointfit.sampling.kernel import Kernel, Metric, State
from jointfit.sampling.recentring import improved

_MOST_ROUNDS = 8
_DISPERSION = 2.0  # of the starting points, in posterior SDs


def rough_values(design: Design, study: Study, pilot: Pilot) -> np.ndarray:
    """The pilot's markers, with constant hazards that ignore them."""
    form, records = design.form, study.records
    values = np.array([0.3 if p.kind == "spread" else float(p.positive) for p in design.parameters])
    for marker, fixed, extras in zip(form.markers, pilot.fixed, pilot.extras, strict=True):
        values[marker.fixed], values[marker.extras] = fixed, extras
    for hazard, own in zip(form.hazards, design.hazards, strict=True):
        rate = sum(own.constants["events"]) / (records.upper - records.entry).sum()
        values[hazard.levels[:: len(hazard.levels) // hazard.strata]] = np.log(rate)
    sd = np.sqrt(np.diag(pilot.covariance))
    values[form.scalars :] = [*sd, *(pilot.covariance[i, j] / sd[i] / sd[j] for i, j in form.pairs)]
    return values


def rough_metric(design: Design, study: Study, pilot: Pilot) -> Metric:
    """Standard errors from counts of subjects and events alone."""
    counts = dict.fromkeys([*design.spec.markers, "shared"], len(study))
    counts |= {hazard.name: sum(hazard.constants["events"]) for hazard in design.hazards}
    sd = [
        0.5 if p.spread or p.kind == "spread" else counts[p.submodel] ** -0.5
        for p in design.parameters
    ]
    centre = unconstrain(design.form, coordinates(design), rough_values(design, study, pilot))
    return Metric(centre, np.diag(sd))


def mode_and_curvature(kernel: Kernel, rough: Metric, z: np.ndarray | None = None) -> Metric:
    """Damped Newton steps in theta, with z held fixed, by default at 0.

    The joint mode over theta and z is no use: there, the associations run away.
    """
    z, size = np.zeros(kernel.z_shape) if z is None else z, len(rough.centre)

    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        state = kernel.state_at(rough, x, z)
        return float(state.log_density), np.asarray(state.of_x)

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
        floor = ((rough.root @ directions) ** 2).sum(0) / 4
        covariance = directions / np.maximum(np.abs(curvature), floor) @ directions.T
        move = covariance @ gradient
        if move @ gradient < 0.5:
            break
        move /= max(1.0, np.abs(rough.root @ move).max())
        for length in 0.5 ** np.arange(20):
            trial = evaluate(x + length * move)
            if trial[0] > value and np.isfinite([trial[0], *trial[1]]).all():
                x, (value, gradient) = x + length * move, trial
                break
        else:
            break
    return Metric(rough.centre + rough.root @ x, rough.root @ np.linalg.cholesky(covariance))


def recentred(kernel: Kernel, metric: Metric, centring: Centring) -> tuple[Kernel, Centring]:
    """A better centring of the subjects, at the metric's centre, and the kernel that uses it."""
    x = np.zeros(len(metric.centre))
    centring = improved(centring, lambda z: np.asarray(kernel.state_at(metric, x, z).of_z))
    return kernel.with_blocks(centring=centring), centring


def settled(
    kernel: Kernel, metric: Metric, centring: Centring, rng: np.random.Generator
) -> tuple[Kernel, Metric, Centring]:
    """Centre the subjects and theta in turn, until theta is within reach of its posterior.

    In a large study, the mode at z = 0 is many SDs away. One draw of z stands in for the integral
    over it, with an error of about one SD.
    """
    z, zero = rng.standard_normal(kernel.z_shape), np.zeros(len(metric.centre))
    for _ in range(_MOST_ROUNDS):
        kernel, centring = recentred(kernel, metric, centring)
        state = kernel.state_at(metric, zero, z)
        slope = np.asarray(state.of_x)
        if not np.isfinite([float(state.log_density), *slope]).all():
            z = z / 2
        elif slope @ slope < len(slope):
            break
        else:
            metric = mode_and_curvature(kernel, metric, z)
    return kernel, metric, centring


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
            and np.isfinite(state.of_x).all()
        ):
            return state
    raise InputError(
        "No starting point with a finite likelihood was found. Check the hazard's functions."
    )
