"""A quick fit of the markers alone, in NumPy: by variational EM where that is safe.

It gives the chains' starting region and the scales of association terms. No prior is centred on it.
"""

from typing import NamedTuple

import numpy as np

from jointfit.arrays.visits import by_subject
from jointfit.data.study import Study
from jointfit.latent.normal import (
    Normal,
    from_values,
    positive_part,
    sandwich,
    stencil,
    times,
    towards,
    transposed,
)
from jointfit.learning.marker_fit import MarkerFit
from jointfit.learning.stochastic import StochasticFit
from jointfit.likelihood.triangles import inverse_cholesky
from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import FrozenMarker

_ITERATIONS = 30


class Pilot(NamedTuple):
    values: np.ndarray  # of the markers' parameters, which come first
    covariance: np.ndarray
    effects: Normal


class _Quadratic(NamedTuple):
    """The markers' log-likelihood near the current effects, in b and in a change d of the values:
    site(b) + d'(grad − zx'b) − d' xx d / 2."""

    site: Normal
    zx: np.ndarray
    xx: np.ndarray
    grad: np.ndarray


class _VariationalFit(MarkerFit):
    def at_visits(
        self, values: np.ndarray, mean: np.ndarray, covariance: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The predictors' mean [predictor, visit], and their covariance."""
        both = list(zip(self.effects, self.z, strict=True))
        own = [
            [
                np.einsum("iv,ijv,jv->v", y, covariance[np.ix_(j, k)][..., self.subject], z)
                for k, z in both
            ]
            for j, y in both
        ]
        return self.predictors(values, mean), own + np.diag(1e-3 * self.sizes)[..., None] ** 2

    def derivatives(
        self, values: np.ndarray, eta: np.ndarray, covariance: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The expected gradient and curvature at each visit, once the extras are refitted."""
        if self.marker.conjugate:
            residual = self.marker.rough(self.observed) - eta
            variance = np.mean(residual**2 + covariance)
            values[self.extras] = variance**0.5
            return residual / variance, np.full(covariance.shape, 1 / variance)
        whiten = transposed(inverse_cholesky(covariance))
        points = eta[:, None] + np.einsum(
            "ijv,pj->ipv", times(covariance, whiten), stencil(len(eta)).points
        )
        with np.errstate(all="ignore"):
            weights = stencil(len(eta)).log_weights
            self.refit_extras(values, lambda own: weights @ self.log_density(own, points).sum(1))
            slope, curvature = from_values(self.log_density(values, points), len(eta))
        floor = 1e-4 * np.diag(self.sizes**-2)[..., None]
        return times(whiten, slope), sandwich(whiten, positive_part(curvature)) + floor

    def rough_derivatives(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """As if each predictor had been measured, roughly, at each visit."""
        aim = self.centres[:, None] + np.zeros(len(self.subject))
        aim[0] = self.marker.rough(self.observed)
        weight = np.diag(4 / self.sizes**2)[..., None] + np.zeros(len(self.subject))
        eta = self.fixed_part(values)
        return eta, times(weight, aim - eta), weight

    def add_to(
        self,
        total: _Quadratic,
        values: np.ndarray,
        eta: np.ndarray,
        grad: np.ndarray,
        weight: np.ndarray,
    ) -> None:
        linear = grad + times(weight, eta - self.fixed_part(values))
        for j, (fixed, effects) in enumerate(zip(self.fixed, self.effects, strict=True)):
            total.grad[fixed] += self.x[j] @ linear[j]
            total.site.linear[effects] += by_subject(
                self.z[j], linear[j][None], self.subject, self.count
            )[:, 0]
            for k in range(len(eta)):
                z = self.z[j] * weight[j, k]
                total.site.precision[np.ix_(effects, self.effects[k])] += by_subject(
                    z, self.z[k], self.subject, self.count
                )
                total.zx[np.ix_(effects, self.fixed[k])] += by_subject(
                    z, self.x[k], self.subject, self.count
                )
                total.xx[np.ix_(fixed, self.fixed[k])] += (self.x[j] * weight[j, k]) @ self.x[k].T


def _is_awkward(marker: FrozenMarker) -> bool:
    named = any(predictor.name and predictor.random for predictor in marker.predictors.values())
    return named or bool(marker.curves) or marker.family.has_plateaus


def fit_pilot(frozen: FrozenModel, study: Study) -> Pilot:
    pilot = _variational(frozen, study)
    for marker in (marker for marker in frozen.markers if _is_awkward(marker)):
        fit = StochasticFit(frozen, marker, study, len(pilot.values))
        values, covariance, effects = fit.run()
        positions, own = (
            np.concatenate([*fit.fixed, fit.extras]).astype(int),
            np.ix_(fit.own, fit.own),
        )
        pilot.values[positions], pilot.covariance[own] = values[positions], covariance
        pilot.effects.precision[own], pilot.effects.linear[fit.own] = effects
    return pilot


def _variational(frozen: FrozenModel, study: Study) -> Pilot:
    fits = [
        _VariationalFit(frozen, marker, study)
        for marker in frozen.markers
        if not _is_awkward(marker)
    ]
    p = sum(own.submodel in frozen.spec.markers for own in frozen.parameters[: frozen.form.scalars])
    n, q = len(study), sum(effect.submodel in frozen.spec.markers for effect in frozen.effects)
    block, basis = [effect.block for effect in frozen.effects[:q]], frozen.effect_basis[:q, :q]
    (values, anchor), ridge, site = np.zeros((2, p)), np.eye(p), Normal.flat(q, n)
    covariance = guess = basis @ basis.T / 4
    prior = Normal(np.linalg.inv(covariance)[..., None], np.zeros((q, 1)))
    # With plain Gaussian markers every step is exact, and needs no limit.
    cautious = not all(marker.conjugate for marker in frozen.markers)
    for fit in fits:
        fit.start(values)
        fit.add_ridge(ridge, anchor)
    for iteration in range(_ITERATIONS * bool(fits)):
        local = _Quadratic(Normal.flat(q, n), np.zeros((q, p, n)), ridge.copy(), np.zeros(p))
        mean, factor = prior.plus(site).moments()
        own = times(factor, transposed(factor))
        if iteration:
            covariance = (
                (mean @ mean.T + own.sum(-1) + 0.1 * guess)
                / (n + 0.1)
                * np.equal.outer(block, block)
            )
            prior = prior._replace(precision=np.linalg.inv(covariance)[..., None])
        for fit in fits:
            if iteration:
                eta, spread = fit.at_visits(values, mean, own)
                fit.add_to(local, values, eta, *fit.derivatives(values, eta, spread))
            else:
                fit.add_to(local, values, *fit.rough_derivatives(values))
        # The effects are eliminated, so that the fixed ones move as far as they should.
        mean, factor = prior.plus(local.site).moments()
        whitened = times(transposed(factor), local.zx).swapaxes(0, 1).reshape(p, q * n)
        grad = local.grad - np.einsum("jpn,jn->p", local.zx, mean) - ridge @ (values - anchor)
        step = np.linalg.solve(local.xx - whitened @ whitened.T, grad)
        for fit in fits:
            step[fit.extras] = 0
            if iteration and cautious:
                largest = np.sqrt((fit.fixed_part(step) ** 2).mean(1)) / fit.sizes
                step[np.concatenate(fit.fixed)] *= 0.7 / max(1, 2 * largest.max())
        values += step
        moved = Normal(0 * site.precision, np.einsum("jpn,p->jn", local.zx, step))
        aim = local.site.plus(moved, -1)
        site = towards(prior, site.plus(moved, -1), aim, 0.7)[0] if iteration and cautious else aim
    return Pilot(values, covariance, prior.plus(site))
