"""What every prediction starts from: a design for the new data, some draws, and the horizons."""

from collections.abc import Sequence

import numpy as np

from jointfit.data.study import Study
from jointfit.density.incidence import Future
from jointfit.density.population import constrain, unconstrain
from jointfit.design.blocks import Layout
from jointfit.design.coordinates import coordinates
from jointfit.design.design import Design
from jointfit.design.learn import changing_columns
from jointfit.design.quadrature import Rule
from jointfit.errors import InputError, listing
from jointfit.posterior.estimates import Estimates
from jointfit.spec.expression import columns_in

DRAWS = 256
_ANYWAY = "To extend the model anyway, set extrapolate=True (or --extrapolate)."


def matched_draws(estimates: Estimates, count: int) -> np.ndarray:
    """Evenly spaced draws, moved slightly so that their mean and covariance are those of all.

    That removes nearly all the Monte Carlo error which using only a few would add.
    """
    if not isinstance(count, int) or count < 16:
        raise InputError("'draws' must be a whole number of at least 16.")
    pooled, design = estimates.pooled, estimates.design
    if count >= len(pooled):
        return pooled
    where = coordinates(design)
    theta = unconstrain(design.form, where, pooled)
    chosen = theta[np.linspace(0, len(theta) - 1, count).astype(int)]
    chosen = chosen - chosen.mean(0)
    if count > 3 * design.form.size:
        few, every = (
            np.linalg.cholesky(np.cov(x.T, ddof=0) + 1e-14 * np.eye(x.shape[1]))
            for x in (chosen, theta)
        )
        chosen = (every @ np.linalg.solve(few, chosen.T)).T
    return np.asarray(constrain(design.form, where, chosen + theta.mean(0)).values)


def design_for(design: Design, study: Study) -> Design:
    """The fitted design, unless a covariate that was fixed in training changes in these data."""
    for node in (node for event in design.spec.events.values() for node in event.strata):
        if set(columns_in(node)) & set(study.covariates.paths):
            raise InputError(
                f"Strata that change with time, as '{node.text}' does, are not supported."
            )
    trained = design.constants["changing"]
    changing = {
        name: sorted({*trained[name], *now})
        for name, now in changing_columns(design.spec, study).items()
    }
    return (
        design
        if changing == trained
        else Design(design.spec, design.constants | {"changing": changing})
    )


def as_times(given: float | Sequence[float] | None, what: str) -> np.ndarray:
    try:
        times = np.array(given, float, ndmin=1)
    except (TypeError, ValueError):
        times = np.array([np.nan])
    if times.ndim != 1 or not 1 <= len(times) <= 1000 or not np.isfinite(times).all():
        raise InputError(f"'{what}' must be a time, or a list of up to 1,000 times.")
    return times


def require_followed(design: Design, times: np.ndarray, ids: np.ndarray | None = None) -> None:
    """With `ids`, there is one time for each subject."""
    if (late := times > design.end).any():
        who = "" if ids is None or late.all() else f" That is so for subjects {listing(ids[late])}."
        raise InputError(
            f"Time {times.max():g} is past the study's last follow-up, {design.end:.4g}, where "
            f"nothing is known of the hazard.{who} {_ANYWAY}"
        )


def initial_rule(design: Design, from_zero: bool) -> Rule:
    """Short panels, since the horizons cut the time into pieces."""
    graded = from_zero and any(hazard.baseline.power_law for hazard in design.hazards)
    return Rule("gauss", 5, 2 if design.form.steps else 1, graded)


def future_of(layout: Layout, start: np.ndarray, horizons: np.ndarray, rule: Rule) -> Future:
    """`horizons` is [horizon, subject]."""
    span = layout.span(start, horizons.max(0), rule, cuts=horizons)
    lengths = span.weights.reshape(layout.count, -1, rule.order, layout.size).sum(2)
    middles = layout.pack(start)[:, None] + np.cumsum(lengths, 1) - lengths / 2
    return Future(span, (middles[:, None] < layout.pack(horizons)[:, :, None]).sum(2))
