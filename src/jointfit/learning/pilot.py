"""A quick fit of the markers alone, by variational EM, in NumPy.

It gives the chains' starting region and the scales of association terms. No prior is centred on it.
"""

from typing import NamedTuple

import numpy as np

from jointfit.arrays.visits import by_subject, one_by_one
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
from jointfit.learning.curves import Pooled
from jointfit.likelihood.trajectory import family_parameters
from jointfit.likelihood.triangles import inverse_cholesky
from jointfit.spec.predictor import MAIN
from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import FrozenMarker
from jointfit.terms.scaling import to_users_units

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


class _MarkerFit:
    def __init__(self, frozen: FrozenModel, marker: FrozenMarker, study: Study) -> None:
        visits, own = study.markers[marker.name].visits, marker.predictors.values()
        self.marker, self.form, self.subject = (
            marker,
            frozen.form.marker(marker.name),
            visits.subject,
        )
        self.whole = frozen.form
        self.observed, self.count = marker.observed(visits, study.ids), len(study)
        self.x = [p.matrix(p.fixed, visits, study.ids) for p in own]
        self.z = [p.matrix(p.random, visits, study.ids) for p in own]
        forms = [frozen.form.predictor(*p.key) for p in own]
        self.fixed = [np.array(form.fixed, int) for form in forms]
        # The subjects' effects absorb their centres'.
        self.effects = [
            np.array(f.effects[: len(z)], int) for f, z in zip(forms, self.z, strict=True)
        ]
        self.extras = [k for k in self.form.extras if isinstance(k, int)]
        self.centres, self.sizes = np.array([marker.typical(name) for name in marker.predictors]).T
        self.leaves = (
            {
                name: own[0]
                for name, own in one_by_one(marker, visits, study.ids).parts.items()
                if name not in marker.predictors
            }
            if marker.curves
            else {}
        )
        if marker.curves:
            self.centres[: len(marker.spec.parameters)] = Pooled(frozen, marker, study).start()

    def start(self, values: np.ndarray) -> None:
        family, size = self.marker.family, self.marker.constants.response[1]
        if family.ordered:
            below = np.cumsum(
                np.bincount(self.observed.y.astype(int), minlength=len(self.extras) + 2)[1:] + 0.5
            )
            values[self.extras] = np.log(below[:-1] / (below[-1] - below[:-1]))
        for extra, k in zip(family.extras, self.form.extras, strict=False):
            if isinstance(k, int):
                values[k] = extra.start * (1 if extra.prior else size)

    def fixed_part(self, values: np.ndarray) -> np.ndarray:
        return np.array([values[k] @ x for k, x in zip(self.fixed, self.x, strict=True)])

    def at_visits(
        self, values: np.ndarray, mean: np.ndarray, covariance: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The predictors' mean [predictor, visit], and their covariance."""
        both = list(zip(self.effects, self.z, strict=True))
        eta = self.fixed_part(values) + [(mean[k][:, self.subject] * z).sum(0) for k, z in both]
        own = [
            [
                np.einsum("iv,ijv,jv->v", y, covariance[np.ix_(j, k)][..., self.subject], z)
                for k, z in both
            ]
            for j, y in both
        ]
        return eta, own + np.diag(1e-3 * self.sizes)[..., None] ** 2

    def log_density(self, values: np.ndarray, eta: np.ndarray) -> np.ndarray:
        variables = self.leaves | dict(zip(self.marker.predictors, eta, strict=True))
        m, extras = family_parameters(self.whole, self.form, values, variables)
        y, offset, known = self.observed
        return np.asarray(self.marker.family.log_density(y, m + offset, extras, known))

    def refit_extras(self, values: np.ndarray, points: np.ndarray) -> None:
        """One Newton step in each, for the expected log-likelihood."""
        weights = stencil(len(points)).log_weights
        for position, k in enumerate(self.extras):

            def moved(step: float, k: int = k, position: int = position) -> np.ndarray:
                new = values.copy()
                if not self.marker.family.ordered:
                    new[k] *= np.exp(step)
                else:  # a gap between cutpoints stays positive
                    gap = (values[k] - values[k - 1]) * np.expm1(step) if position else step
                    new[self.extras[position:]] += gap
                return new

            low, here, high = (
                weights @ self.log_density(moved(s), points).sum(1) for s in (-0.05, 0, 0.05)
            )
            values[:] = moved(
                np.clip(0.025 * (high - low) / max(2 * here - low - high, 1e-9), -0.25, 0.25)
            )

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
            self.refit_extras(values, points)
            slope, curvature = from_values(self.log_density(values, points), len(eta))
        floor = 1e-4 * np.diag(self.sizes**-2)[..., None]
        return times(whiten, slope), sandwich(whiten, positive_part(curvature)) + floor

    def rough_derivatives(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """As if each predictor had been measured, roughly, at each visit."""
        aim = self.centres[:, None] + np.zeros(len(self.subject))
        sds = self.sizes / 2 * (len(self.subject) / self.count) ** 0.5  # of a mere guess
        if MAIN in self.marker.predictors:
            aim[0], sds[0] = self.marker.rough(self.observed), self.sizes[0] / 2
        weight = np.diag(sds**-2)[..., None] + np.zeros(len(self.subject))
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


def _ridge(fits: list[_MarkerFit], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Its precision and centre. It keeps finite a separated binary marker, and a parameter that
    the data bound on one side only."""
    ridge, anchor = np.zeros((size, size)), np.zeros(size)
    for fit in fits:
        ridge[fit.extras, fit.extras] = 1
        for predictor, own, centre, scale in zip(
            fit.marker.predictors.values(), fit.fixed, fit.centres, fit.sizes, strict=True
        ):
            standard = np.linalg.inv(to_users_units(predictor.fixed, fit.marker.constants.scaling))
            if predictor.name == MAIN:
                standard = standard[[bool(c.pieces) for c in predictor.fixed]] / (10 * scale)
            else:
                standard, anchor[own[0]] = standard / (2 * scale), centre
            ridge[np.ix_(own, own)] = standard.T @ standard
    return ridge, anchor


def fit_pilot(frozen: FrozenModel, study: Study) -> Pilot:
    fits = [_MarkerFit(frozen, marker, study) for marker in frozen.markers]
    p = sum(len(fit.extras) + sum(map(len, fit.fixed)) for fit in fits)
    n, q = len(study), sum(effect.submodel in frozen.spec.markers for effect in frozen.effects)
    block, basis = [effect.block for effect in frozen.effects[:q]], frozen.effect_basis[:q, :q]
    values, (ridge, anchor), site = np.zeros(p), _ridge(fits, p), Normal.flat(q, n)
    covariance = guess = basis @ basis.T / 4
    prior = Normal(np.linalg.inv(covariance)[..., None], np.zeros((q, 1)))
    # With plain Gaussian markers every step is exact, and needs no limit.
    cautious = not all(marker.conjugate for marker in frozen.markers)
    # Effects with no rough measurement of their own first have to spread out.
    waiting = 4 * any(effect.predictor != MAIN for effect in frozen.effects[:q])
    positive = np.flatnonzero(
        [own.kind == "unknown" and own.positive for own in frozen.parameters[:p]]
    )
    for fit in fits:
        fit.start(values)
    for iteration in range(_ITERATIONS * bool(fits)):
        local = _Quadratic(Normal.flat(q, n), np.zeros((q, p, n)), ridge.copy(), np.zeros(p))
        mean, factor = prior.plus(site).moments()
        own = times(factor, transposed(factor))
        if iteration > waiting:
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
        step[positive] = np.maximum(step[positive], -values[positive] / 2)
        values += step
        moved = Normal(0 * site.precision, np.einsum("jpn,p->jn", local.zx, step))
        aim = local.site.plus(moved, -1)
        site = towards(prior, site.plus(moved, -1), aim, 0.7)[0] if iteration and cautious else aim
    return Pilot(values, covariance, prior.plus(site))
