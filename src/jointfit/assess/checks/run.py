"""The whole table of checks, after a fit or before one."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from jointfit.arrays.layout import Layout
from jointfit.assess.checks import findings
from jointfit.assess.checks.mixing import mixing_checks
from jointfit.assess.checks.numerics import gradient_checks, hazard_checks, quadrature_checks
from jointfit.assess.checks.verdicts import Check, as_table
from jointfit.catalog.backend import float64
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.latent.draws import evenly
from jointfit.learning.pilot import Pilot
from jointfit.likelihood.population import constrain, unconstrain
from jointfit.posterior.posterior import Posterior
from jointfit.quadrature.time import Rule
from jointfit.sampling.accuracy import Auditor, Paired
from jointfit.sampling.centring import z_of
from jointfit.sampling.kernels.hmc import HMC
from jointfit.sampling.kernels.kernel import Metric
from jointfit.sampling.kernels.metropolis import Metropolis
from jointfit.sampling.settings import Settings
from jointfit.sampling.start import rough_metric, rough_values, settled
from jointfit.sampling.target import Target, build_target
from jointfit.structure.model import FrozenModel

_GRADIENT_POINTS = 3
_HAZARD_DRAWS = 20


def _numerical(
    layout: Layout, target: Target, rule: Rule, points: Paired, sampler: str, is_posterior: bool
) -> Iterator[Check]:
    frozen, gradients = layout.frozen, sampler != "metropolis"
    few, some = (evenly(count, len(points.theta)) for count in (_GRADIENT_POINTS, _HAZARD_DRAWS))
    kernel = HMC(layout, target, is_single=False) if gradients else None
    metric = Metric(np.zeros(frozen.form.size), np.eye(frozen.form.population))
    z = np.array([z_of(kernel, metric, points.theta[k], points.b[k]) for k in few if kernel])
    yield from gradient_checks(
        layout, target, points._replace(theta=points.theta[few]), z, gradients
    )
    values, b = (
        constrain(frozen.form, frozen.coordinates, points.theta[some]).values,
        points.b[some],
    )
    yield from hazard_checks(
        layout, target.blocks.risks, rule, values, layout.blocks.unpack(b.swapaxes(0, 1))
    )
    yield from quadrature_checks(Auditor(layout), rule, points, is_posterior)


def check_fit(posterior: Posterior) -> pd.DataFrame:
    frozen, rule, (values, b) = posterior.frozen, posterior.rule, posterior.paired(200)
    layout, theta = (
        Layout.for_fitting(frozen, posterior.study),
        unconstrain(frozen.form, frozen.coordinates, posterior.pooled)[:, : frozen.form.population],
    )
    points = Paired(
        unconstrain(frozen.form, frozen.coordinates, values),
        layout.blocks.pack(b[..., layout.order]).swapaxes(0, 1),
        np.linalg.cholesky(np.atleast_2d(np.cov(theta.T)) + 1e-12 * np.eye(theta.shape[1])),
    )
    with float64():
        target, sampler = (
            build_target(layout, rule, posterior.pooled.mean(0)),
            posterior.record["settings"]["sampler"],
        )
        checks = list(_numerical(layout, target, rule, points, sampler, is_posterior=True))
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


def check_model(
    frozen: FrozenModel, pilot: Pilot, study: Study, settings: Settings
) -> pd.DataFrame:
    """The numerical checks, at points from a normal approximation instead of posterior draws."""
    layout, rng = Layout.for_fitting(frozen, study), np.random.default_rng(settings.seed or 0)
    rule, values = (
        layout.initial_rule(settings.quadrature, settings.nodes),
        rough_values(frozen, study, pilot),
    )
    target = build_target(layout, rule, values)
    kind = Metropolis if settings.sampler == "metropolis" else partial(HMC, is_single=False)
    with float64():
        kernel, metric = settled(kind(layout, target), rough_metric(frozen, study, values), rng)
        x = rng.standard_normal((_HAZARD_DRAWS, frozen.form.size))
        # Well inside what the markers allow, since the events have not yet had their say.
        b = np.array(
            [kernel.state_at(metric, own, 0.3 * rng.standard_normal(kernel.z_shape)).b for own in x]
        )
        points = Paired(kernel.in_models_coordinates(metric.theta(x)), b, metric.cholesky)
        if settings.nodes is None:
            rule = Auditor(layout).good_rule(rule, points)
            target = build_target(layout, rule, values)
        return as_table(
            _numerical(layout, target, rule, points, settings.sampler, is_posterior=False)
        )
