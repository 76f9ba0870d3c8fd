"""`fitting`, for a study with sampling weights or clusters.

Two things differ. The likelihood is first adjusted to have the `sandwich` covariance. And HMC in
(θ, z) cannot take over, since a weight belongs on a subject's integral and not inside it. So where
no stand-in is accurate enough, the draws are `exact`.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.data.design import cluster_numbers
from jointfit.sampling.marginal.by_subject import BySubject
from jointfit.sampling.marginal.coordinates import with_derivatives
from jointfit.sampling.marginal.exact import exact_chains
from jointfit.sampling.marginal.fitting import Fitted, fitted, rules_errors
from jointfit.sampling.marginal.likelihood import Marginal
from jointfit.sampling.marginal.posterior import Refused, approximated, summit_from
from jointfit.sampling.marginal.sandwich import Adjustment, Design, Sandwich
from jointfit.sampling.marginal.stand_in import StandIn
from jointfit.sampling.metric import Metric
from jointfit.sampling.settings import Settings

# The adjustment changes the prior's share, and so moves the mode. The sandwich is taken again
# there, until the move is under this many SDs in each parameter.
_SETTLED = 0.25
_MOST_SANDWICHES = 6
# Chains on a poor stand-in may never converge, so each gets no more draws than good ones need.
_MOST_DRAWS_ON_TRIAL = 2000


class _Adjusted(Marginal):
    """ℓ*, which leaves all the work and all the state to ℓ."""

    def __init__(self, marginal: Marginal, adjustment: Adjustment) -> None:
        self.unadjusted = marginal
        self.adjustment = adjustment

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unadjusted, name)

    def at(self, plain: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.unadjusted.at(self.adjustment.moved(plain))
        return self.adjustment.value(plain, value), self.adjustment.gradient(gradient)

    def adapt(self, theta: np.ndarray) -> None:
        self.unadjusted.adapt(theta)  # This is at the mode, which the adjustment hardly moves.

    def separate_rough_subjects(self, theta: np.ndarray) -> None:
        self.unadjusted.separate_rough_subjects(theta)

    def _of_unadjusted(self, moves: np.ndarray) -> np.ndarray:
        """The parameters' moves for an error in the gradient of ℓ, from those for ℓ*."""
        return np.asarray(self.adjustment.scale * moves @ self.adjustment.stretch.T)

    def correct(self, plain: np.ndarray, moves: np.ndarray, tolerance: float) -> float:
        moved = self.adjustment.moved(plain)
        return self.unadjusted.correct(moved, self._of_unadjusted(moves), tolerance)

    def choose_working_rules(
        self, plain: np.ndarray, others: np.ndarray, moves: np.ndarray, tolerance: float
    ) -> float:
        moved = self.adjustment.moved
        return self.unadjusted.choose_working_rules(
            moved(plain), moved(others), self._of_unadjusted(moves), tolerance
        )


def robustly_fitted(
    marginal: Marginal, near: Metric, settings: Settings, rng: np.random.Generator
) -> tuple[Fitted, dict[str, Any]]:
    """Also what the fit's record says of the sandwich."""
    sandwich, near = _at_its_own_mode(marginal, near)
    adjusted = _Adjusted(marginal, sandwich.adjustment())
    findings = {
        "design_effects": np.quantile(sandwich.design_effects, [0, 1]).tolist(),
        "effective_clusters": _effective_clusters(marginal, sandwich, near.origin),
    }
    on_trial = replace(settings, max_draws=min(settings.max_draws, _MOST_DRAWS_ON_TRIAL))
    with suppress(Refused, np.linalg.LinAlgError):
        result = fitted(adjusted, near, on_trial, rng)
        has_mixed = result.drawn.diagnostics.converged or settings.draws
        if has_mixed and not result.drawn.stats["diverging"].any():
            return result, findings | {"exact": False}

    if jax.process_count() > 1:
        raise Refused("its draws need the exact likelihood, which needs a single process")
    marginal.adapt(near.origin)
    over_effects = float(np.hypot(*rules_errors(adjusted, near, rng)))
    drawn = exact_chains(marginal, adjusted.adjustment, near, settings.chains, rng).drawn(settings)
    return Fitted(drawn, 0.0, over_effects), findings | {"exact": True}


def _design_of(layout: Layout, weights: np.ndarray) -> Design:
    frozen, study = layout.frozen, layout.study
    of_events = {
        name: weights[subjects].max()
        for k, name in enumerate(frozen.spec.events)
        if len(subjects := study.events_of(k).subject)
    }
    heaviest = [of_events.get(p.submodel, weights.max()) for p in frozen.parameters]
    return Design(weights, cluster_numbers(study), np.array(heaviest))


def _at_its_own_mode(marginal: Marginal, near: Metric) -> tuple[Sandwich, Metric]:
    """The sandwich at the mode of its own posterior, and Laplace's approximation there."""
    design = _design_of(marginal.layout, marginal.weights)
    by_subject = BySubject(marginal)
    marginal.adapt(near.origin)
    near = near._replace(origin=summit_from(marginal, near.origin, near.covariance).theta)
    for _ in range(_MOST_SANDWICHES):
        marginal.adapt(near.origin)
        here, slopes = marginal.plain.linearised(near.origin)
        root = slopes.plain.T @ near.cholesky
        try:
            with np.errstate(all="ignore"):
                sandwich = Sandwich(
                    lambda v: marginal.at(v)[1], by_subject, design, here.plain, root
                )
        except ValueError:  # which the linear algebra raises at a NaN
            raise Refused("the likelihood is not finite at some likely values") from None
        slope, curvature = sandwich.quadratic()
        zeros = np.zeros(len(root))
        quadratic = StandIn(here.plain, np.ones(len(root)), slope, curvature, np.diag(zeros), zeros)
        before, near = near, approximated(marginal.plain, quadratic, near)
        if (abs(near.origin - before.origin) < _SETTLED * np.sqrt(np.diag(near.covariance))).all():
            break
    return sandwich, near


def _effective_clusters(
    marginal: Marginal, sandwich: Sandwich, theta: np.ndarray
) -> dict[str, float]:
    """Of each coefficient, if a cluster may hold dependence that the model knows nothing of."""
    frozen, spec = marginal.layout.frozen, marginal.layout.frozen.spec
    can_repeat = any(map(spec.states.can_repeat, range(len(spec.events))))
    if not (spec.cluster or can_repeat):
        return {}
    _, slopes = marginal.plain.linearised(theta)
    _, of_values = with_derivatives(marginal.plain.values, theta)
    gradients = np.linalg.solve(slopes.plain, of_values).T
    return {
        f"{parameter.submodel}: {parameter.term}": sandwich.effective_clusters(gradient)
        for parameter, gradient in zip(frozen.parameters, gradients, strict=True)
        if parameter.kind in ("coefficient", "association") and not parameter.shrunk_by
    }
