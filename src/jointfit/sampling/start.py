"""Where the chains begin, and their first metric."""

import numpy as np

from jointfit.data.episodes import observed_episodes
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.learning.pilot import Pilot
from jointfit.likelihood.population import unconstrain
from jointfit.sampling.kernels.hmc import HMC
from jointfit.sampling.kernels.kernel import Kernel, Metric, State
from jointfit.sampling.recentring import recentred
from jointfit.sampling.ridges import along_ridges
from jointfit.structure.model import FrozenModel

_MOST_ROUNDS = 8
_DISPERSION = 2.0  # of the starting points, in posterior SDs


def rough_values(frozen: FrozenModel, study: Study, pilot: Pilot) -> np.ndarray:
    """The pilot's markers, with constant hazards that ignore them."""
    form = frozen.form
    values = frozen.typical_values(pilot.values)
    for k, p in enumerate(frozen.parameters[len(pilot.values) :], len(pilot.values)):
        if p.positive and p.kind != "unknown":
            values[k] = 0.3 if p.kind == "shrinkage" else 1.0
    for hazard, own in zip(form.hazards, frozen.hazards, strict=True):
        _, start, stop = observed_episodes(frozen.spec, study, own.name)[0]
        rate = sum(own.constants.events) / (stop - start).sum()
        values[hazard.levels[:: len(hazard.levels) // hazard.strata]] = np.log(rate)
    # Frailties and centres, which the pilot leaves out, start at a moderate size.
    size = [0.3 if effect.submodel in frozen.spec.markers else 1.2 for effect in frozen.all_effects]
    covariance, known = (
        (frozen.effect_basis * size) @ (frozen.effect_basis * size).T,
        len(pilot.covariance),
    )
    covariance[:known, :known] = pilot.covariance
    sd = np.sqrt(np.diag(covariance))
    values[form.scalars : form.population] = [
        *sd,
        *(covariance[i, j] / sd[i] / sd[j] for i, j in form.pairs),
    ]
    return values


def rough_metric(frozen: FrozenModel, study: Study, values: np.ndarray) -> Metric:
    """Standard errors from counts of subjects and events alone."""
    counts = {hazard.name: sum(hazard.constants.events) for hazard in frozen.hazards}
    for name in {effect.submodel for effect in frozen.centre_effects}:
        counts[name] = (counts.get(name, len(study)) * frozen.form.centres) ** 0.5
    sd = [
        0.5 if p.shrunk_by or p.kind == "shrinkage" else counts.get(p.submodel, len(study)) ** -0.5
        for p in frozen.parameters[: frozen.form.population]
    ]
    return Metric(unconstrain(frozen.form, frozen.coordinates, values), np.diag(sd))


def curvature(kernel: Kernel, metric: Metric, x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Minus the log density's Hessian in x, by differences of its gradient."""
    steps = [0, *(kernel.nudge * metric.axes)]
    here, *moved = (metric.axes @ kernel.gradient(metric, x + step, z)[0] for step in steps)
    with np.errstate(all="ignore"):
        change = np.nan_to_num((here - moved) / kernel.nudge, posinf=0, neginf=0)
    return np.asarray((change + change.T) / 2)


def mode_and_curvature(kernel: Kernel, rough: Metric, z: np.ndarray | None = None) -> Metric:
    """Damped Newton steps in theta, with z held fixed, by default at 0.

    The joint mode over theta and z is no use: there, the associations run away.
    """
    z, size = np.zeros(kernel.z_shape) if z is None else z, len(rough.centre)

    def value_at(x: np.ndarray) -> float:
        return float(kernel.state_at(rough, x, z).log_density)

    x = np.zeros(size)
    value, gradient = value_at(x), kernel.gradient(rough, x, z)[0]
    if not np.isfinite([value, *gradient]).all():
        raise InputError(
            "The likelihood or its gradient is not finite at the starting values. "
            "Check that every function in the formulas is defined for all values that it can be "
            "given, and that any offset is on the scale of the link."
        )
    for _ in range(20):
        bends, directions = np.linalg.eigh(curvature(kernel, rough, x, z))
        # No direction is given a spread of over 2 on theta's own scale.
        floor = ((rough.cholesky @ directions) ** 2).sum(0) / 4
        covariance = directions / np.maximum(np.abs(bends), floor) @ directions.T
        move = covariance @ rough.axes @ gradient @ rough.axes
        if move @ gradient < 0.5:
            break
        move /= max(1.0, np.abs(rough.theta(move) - rough.centre).max())
        for length in 0.5 ** np.arange(20):
            if (trial := value_at(x + length * move)) > value and np.isfinite(
                slope := kernel.gradient(rough, x + length * move, z)[0]
            ).all():
                x, value, gradient = x + length * move, trial, slope
                break
        else:
            break
    return Metric(rough.theta(x), rough.cholesky @ np.linalg.cholesky(covariance))


def settled(kernel: Kernel, metric: Metric, rng: np.random.Generator) -> tuple[Kernel, Metric]:
    """Centre the subjects and theta in turn, until theta is within reach of its posterior.

    The mode at z = 0 may be many SDs away. One draw of z stands in for the integral over it, with
    an error of about one SD.
    """
    kernel = _precise_enough(kernel, metric, rng)
    if kernel.layout.frozen.is_nonlinear:  # z is not standard, so the chains find the rest
        kernel, z = along_ridges(
            recentred(kernel, metric, 5) if kernel.form.centres else kernel, metric
        )
        return kernel, mode_and_curvature(kernel, metric, z) if kernel.uses_gradients else metric
    kernel = recentred(kernel, metric, 20, wholly=False)
    if not kernel.uses_gradients:
        return kernel, metric
    metric = mode_and_curvature(kernel, metric)
    if kernel.form.centres:  # their first sites are from before any association was known
        kernel = recentred(kernel, metric, 5)
        metric = mode_and_curvature(kernel, metric)
    z, zero = rng.standard_normal(kernel.z_shape), np.zeros(len(metric.centre))
    for _ in range(_MOST_ROUNDS if kernel.layout.is_large else 0):
        kernel = recentred(kernel, metric, 2)
        slope = metric.axes @ kernel.gradient(metric, zero, z)[0]
        if not np.isfinite(slope).all():
            z = z / 2
        elif slope @ slope < len(slope):
            break
        else:
            metric = mode_and_curvature(kernel, metric, z)
    return kernel, metric


def _precise_enough(kernel: Kernel, metric: Metric, rng: np.random.Generator) -> Kernel:
    """Single precision fails where terms nearly cancel, as raw powers of age do."""
    if not isinstance(kernel, HMC) or not kernel.is_single:
        return kernel
    x, z = np.zeros(len(metric.centre)), 0.3 * rng.standard_normal(kernel.z_shape)
    slope = kernel.gradient(metric, x, z)[0]
    for direction in rng.standard_normal((3, len(metric.cholesky))) @ metric.axes:
        up, down = (kernel.state_at(metric, h * direction, z).log_density for h in (1e-3, -1e-3))
        if not abs((up - down) / 2e-3 - slope @ direction) < 0.05 + 1e-4 * np.linalg.norm(slope):
            return kernel.in_double_precision()
    return kernel


def dispersed_start(kernel: Kernel, metric: Metric, rng: np.random.Generator) -> State:
    x, z = (
        _DISPERSION * rng.standard_normal(len(metric.centre)),
        rng.standard_normal(kernel.z_shape),
    )
    centre = float(np.sum(kernel.state_at(metric, 0 * x, 0 * z).log_density))
    for shrink in 0.7 ** np.arange(30):
        state = kernel.state_at(metric, shrink * x, shrink * z)
        # A steep hazard can make a point thousands of times less likely than its distance suggests.
        if np.sum(state.log_density) > centre - 2 * (x @ x + np.vdot(z, z)):
            return state
    raise InputError(
        "No starting point with a finite likelihood was found. Check the formulas' functions."
    )
