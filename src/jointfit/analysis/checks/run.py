"""The whole table of checks, after a fit or before one."""

import jax
import numpy as np
import pandas as pd

from jointfit.analysis.checks import findings
from jointfit.analysis.checks.mixing import mixing_checks
from jointfit.analysis.checks.numerics import gradient_checks, hazard_checks, quadrature_checks
from jointfit.analysis.checks.verdicts import Check, as_table
from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array, float64
from jointfit.data.study import Study
from jointfit.density.build import build_target
from jointfit.density.population import constrain, unconstrain
from jointfit.density.target import Target, log_density
from jointfit.design.blocks import Layout
from jointfit.design.design import Design
from jointfit.design.pilot import Pilot, fit_pilot
from jointfit.errors import InputError
from jointfit.posterior.posterior import Posterior
from jointfit.sampling.accuracy import Auditor, Points
from jointfit.sampling.hmc import HMC
from jointfit.sampling.kernel import Metric
from jointfit.sampling.settings import Settings
from jointfit.sampling.start import mode_and_curvature, rough_metric

_GRADIENT_POINTS = 3
_HAZARD_DRAWS = 20
_log_density = compiled(log_density)


def _z_of(kernel: HMC, theta: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Invert the transport, which is linear in z."""
    metric, shape = Metric(theta, np.eye(len(theta))), kernel.z_shape

    def effects(z: Array) -> np.ndarray:
        return np.asarray(kernel.state_at(metric, 0 * theta, z + np.zeros(shape)).b).swapaxes(1, 2)

    centre = effects(0.0)
    matrix = np.stack([effects(axis[:, None]) - centre for axis in np.eye(shape[1])], -1)
    return (
        np.linalg.solve(matrix, (b.swapaxes(1, 2) - centre)[..., None])[..., 0]
        .swapaxes(1, 2)
        .copy()
    )


def check_fit(posterior: Posterior) -> pd.DataFrame:
    design, study, rule = posterior.design, posterior.study, posterior.rule
    layout = Layout.for_fitting(design, study)
    target = build_target(layout, fit_pilot(design.markers, design.blocks, layout.study), rule)
    values, b = posterior.paired(200)
    b, some = b[..., layout.order], slice(None, None, -(-len(values) // _HAZARD_DRAWS))
    theta = unconstrain(design.form, target.coordinates, posterior.pooled)
    spread = np.linalg.cholesky(np.cov(theta.T) + 1e-12 * np.eye(design.form.size))
    points = Points(
        unconstrain(design.form, target.coordinates, values), layout.pack(b).swapaxes(0, 1), spread
    )
    gradients = posterior.record["settings"]["sampler"] != "metropolis"
    few = np.linspace(0, len(values) - 1, _GRADIENT_POINTS).astype(int)
    with float64():
        kernel = HMC(layout, target)
        z = np.array([_z_of(kernel, points.theta[k], points.b[k]) for k in few if gradients])
        checks = [
            *gradient_checks(
                layout, target, points._replace(theta=points.theta[few]), z, gradients
            ),
            *hazard_checks(layout, target.blocks.events, rule, values[some], b[some]),
            *quadrature_checks(
                Auditor(layout), kernel.target.blocks.events, rule, points, is_posterior=True
            ),
        ]
    checks += [
        *mixing_checks(posterior),
        *findings.identification(posterior),
        *findings.prior_sensitivity(posterior),
    ]
    try:
        checks += findings.kaplan_meier_fit(
            posterior, np.random.default_rng([posterior.record["settings"]["seed"], 1])
        )
    except InputError as error:  # the fitted model cannot be simulated, which is a finding itself
        checks.append(
            Check(
                "Kaplan-Meier against replicates",
                "warning",
                np.nan,
                "",
                "No replicate could be drawn.",
                str(error),
            )
        )
    return as_table(checks)


def check_model(design: Design, pilot: Pilot, study: Study, settings: Settings) -> pd.DataFrame:
    """The numerical checks, at points from a normal approximation instead of posterior draws."""
    layout, rng, form = (
        Layout.for_fitting(design, study),
        np.random.default_rng(settings.seed or 0),
        design.form,
    )
    rule, gradients = (
        layout.initial_rule(settings.quadrature, settings.nodes),
        settings.sampler != "metropolis",
    )
    pilot = pilot.reordered(study, layout.order)
    target: Target = build_target(layout, pilot, rule)
    with float64():
        kernel, metric = HMC(layout, target), rough_metric(design, study, pilot)
        if gradients:
            metric = mode_and_curvature(kernel, metric)
        theta = metric.centre + rng.standard_normal((_HAZARD_DRAWS, form.size)) @ metric.root.T
        # Well inside what the markers allow, since the events have not yet had their say.
        z = 0.3 * rng.standard_normal((_HAZARD_DRAWS, *kernel.z_shape))
        b = np.array(
            [_log_density(form, kernel.target, *point)[2] for point in zip(theta, z, strict=True)]
        )
        auditor, points = Auditor(layout), Points(theta, b, metric.root)
        if settings.nodes is None:
            rule = auditor.refine(rule, kernel.target.blocks.events, points)
            target = build_target(layout, pilot, rule)
        values, events = constrain(form, target.coordinates, theta).values, target.blocks.events
        return as_table(
            [
                *gradient_checks(layout, target, points, z[:_GRADIENT_POINTS], gradients),
                *hazard_checks(layout, events, rule, values, layout.unpack(b.swapaxes(0, 1))),
                *quadrature_checks(
                    auditor, jax.device_put(events), rule, points, is_posterior=False
                ),
            ]
        )
