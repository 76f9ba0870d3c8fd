"""A mixture of normals for each subject, as a proposal for importance sampling.

    q(z) = Σₖ wₖ N(z; meanₖ, factorₖ factorₖ′).

This module gives its density, its points, and the EM algorithm that fits it to weighted points
(Dempster, Laird and Rubin 1977). `proposal` decides what each subject's mixture should be.

Densities here leave out the factor (2π)^(−q/2), as the subjects' own densities do.
"""

from typing import NamedTuple

import numpy as np

from jointfit.catalog.backend import Array, namespace
from jointfit.quadrature.effects import Points, sobol

_LEAST_WEIGHT = 1e-300  # It stands in for 0, so that an unused component has a finite logarithm.
_LOG_OF_ZERO = -1e300  # It is finite, so that differences of logs are never NaN.
_EM_STEPS = 4  # More would only fit the noise in these points. New points do more good.
# In EM, the old component counts as this many points, and one more for each effect. So the new
# covariance is never singular, and a few effective points do not move it far.
_PRIOR_POINTS = 2


class Mixture(NamedTuple):
    """A component with no weight is unused, so subjects can have different numbers of them."""

    weights: Array  # [component, subject]
    means: Array  # [component, effect, subject]
    factors: Array  # [component, effect, effect, subject]: z = mean + factor @ normal
    inverses: Array  # of the factors
    log_volumes: Array  # [component, subject]: the factors' log determinants

    @classmethod
    def of(cls, weights: np.ndarray, means: np.ndarray, factors: np.ndarray) -> "Mixture":
        """The `weights` need not sum to 1."""
        matrices = _subject_first(factors)
        inverses = np.moveaxis(np.linalg.inv(matrices), 0, -1)
        log_volumes = np.linalg.slogdet(matrices).logabsdet.T
        return cls(weights / weights.sum(0), means, factors, inverses, log_volumes)

    @classmethod
    def standard(cls, blocks: int, effects: int, subjects: int, components: int) -> "Mixture":
        """Standard normals, with a first axis for the sampler's blocks of subjects."""
        weights = np.full((blocks, components, subjects), 1 / components)
        means = np.zeros((blocks, components, effects, subjects))
        identities = np.broadcast_to(
            np.eye(effects)[..., None], (blocks, components, effects, effects, subjects)
        )
        return cls(weights, means, identities, identities, np.zeros_like(weights))

    def members(self, subjects: np.ndarray) -> "Mixture":
        return Mixture(*(field[..., subjects] for field in self))

    def components(self, chosen: np.ndarray | slice) -> "Mixture":
        """Some of them, with their weights as they are. `chosen` may be [component, subject]."""
        if isinstance(chosen, slice):
            return Mixture(*(field[chosen] for field in self))
        subjects = np.arange(chosen.shape[1])
        return Mixture(*(np.moveaxis(field[chosen, ..., subjects], 1, -1) for field in self))

    def mapped(self, shift: np.ndarray, factor: np.ndarray) -> "Mixture":
        """The distribution of shift + factor @ z."""
        means = shift + np.einsum("ijn,kjn->kin", factor, self.means)
        factors = np.einsum("ijn,kjln->kiln", factor, self.factors)
        return Mixture.of(self.weights, means, factors)

    # For compiled code, which has one point for each subject.

    def log_density(self, z: Array) -> Array:
        """At z [effect, subject]."""
        xp = namespace(z)
        whitened = (self.inverses * (z - self.means)[:, None]).sum(2)
        log_heights = xp.log(self.weights + _LEAST_WEIGHT) - self.log_volumes
        return _log_sum_exp(log_heights - 0.5 * (whitened**2).sum(1))

    def drawn(self, normal: Array, uniform: Array) -> Array:
        """A draw [effect, subject], where `uniform` [subject] picks the component."""
        xp = namespace(normal)
        chosen = (xp.cumsum(self.weights, 0)[:-1] < uniform).sum(0)
        placed = self.means + (self.factors * normal).sum(2)
        return xp.where(chosen == np.arange(len(placed))[:, None, None], placed, 0).sum(0)

    # For NumPy, with many points for each subject. Inside these methods the points are
    # [subject, effect, point], so that each subject's sums are products of matrices.

    def rule(self, count: int, variants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points z [point, effect, subject] and log weights, with ∫ f ≈ Σ exp(log weight) f(z).

        Each component gets a run of Sobol points, in proportion to its weight. Subjects with
        different `variants` get independent errors.
        """
        effects = self.means.shape[1]
        distinct, which = np.unique(variants, return_inverse=True)
        normals = np.stack([sobol(effects, count, int(variant)).points.T for variant in distinct])
        # The points come in opposite pairs, and no run splits a pair.
        ends = 2 * np.round(np.cumsum(self.weights, 0) * count / 2).astype(int)
        lengths = np.diff(ends, axis=0, prepend=0)
        starts = ends - lengths
        points = np.empty((len(variants), effects, count))
        for k in np.flatnonzero(lengths.any(1)):
            # This spans every subject's run. What lies past a run's end is written over later.
            span = slice(starts[k].min(), ends[k].max())
            placed = _subject_first(self.factors[k]) @ normals[which, :, span]
            placed += self.means[k].T[..., None]
            has_begun = np.arange(count)[span] >= starts[k, :, None, None]
            np.copyto(points[..., span], placed, where=has_begun)
        as_drawn = self._replace(weights=lengths / count)._in_use()
        log_densities = _log_sum_exp(as_drawn._log_terms(points))
        return points.T, -np.log(count) - log_densities.T

    def on_each(self, rule: Points) -> tuple[np.ndarray, np.ndarray]:
        """The same, from a rule for a standard normal that is placed on each component in use."""
        used = self._in_use()
        placed = used.means[:, None] + np.einsum("kijn,pj->kpin", used.factors, rule.points)
        z = np.concatenate(placed)
        log_shares = np.log(used.weights + _LEAST_WEIGHT)[:, None] + rule.log_weights[:, None]
        log_densities = _log_sum_exp(used._log_terms(np.ascontiguousarray(z.T)))
        return z, np.concatenate(log_shares) - log_densities.T

    def fitted_to(self, z: np.ndarray, weights: np.ndarray) -> "Mixture":
        """After some steps of EM, on points z [point, effect, subject] with normalised weights."""
        points = np.ascontiguousarray(z.T)
        prior_mass = (_PRIOR_POINTS + z.shape[1]) / effective_points(weights)
        mixture = self
        for _ in range(_EM_STEPS):
            mixture = mixture._em_step(points, weights.T, prior_mass[:, None, None])
        return mixture

    def _em_step(
        self, points: np.ndarray, weights: np.ndarray, prior_mass: np.ndarray
    ) -> "Mixture":
        # Expectation: each point's weight is shared among the components, as their densities are.
        terms = self._log_terms(points)
        shares = np.exp(terms - terms.max(0))
        shares *= weights / shares.sum(0)
        masses = shares.sum(-1)

        # Maximisation: each component takes the mean and covariance of its share.
        means = []
        factors = []
        for k, share in enumerate(shares):
            old_mean = self.means[k].T[..., None]
            old_factor = _subject_first(self.factors[k])
            total = masses[k, :, None, None] + prior_mass
            mean = (points @ share[..., None] + prior_mass * old_mean) / total
            gaps = points - mean
            scatter = (share[:, None] * gaps) @ gaps.mT
            covariance = (scatter + prior_mass * old_factor @ old_factor.mT) / total
            means.append(mean[..., 0].T)
            factors.append(np.moveaxis(np.linalg.cholesky(covariance), 0, -1))
        return Mixture.of(masses, np.array(means), np.array(factors))

    def _log_terms(self, points: np.ndarray) -> np.ndarray:
        """[component, subject, point]: the log of each component's weight times its density."""
        log_heights = np.log(self.weights + _LEAST_WEIGHT) - self.log_volumes
        terms = np.empty((len(self.weights), len(points), points.shape[-1]))
        for k, (mean, inverse) in enumerate(zip(self.means, self.inverses, strict=True)):
            whitened = _subject_first(inverse) @ (points - mean.T[..., None])
            distances = np.einsum("nip,nip->np", whitened, whitened)
            terms[k] = log_heights[k, :, None] - 0.5 * distances
        return terms

    def _in_use(self) -> "Mixture":
        """With each subject's used components first, and without those that nobody then uses."""
        order = np.argsort(self.weights == 0, axis=0, kind="stable")
        return self.components(order[: (self.weights > 0).sum(0).max()])


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1 over the second last axis. They are equal if all are 0."""
    floored = np.fmax(log_weights, _LOG_OF_ZERO)
    weights = np.exp(floored - floored.max(-2, keepdims=True))
    return np.asarray(weights / weights.sum(-2, keepdims=True))


def effective_points(weights: np.ndarray) -> np.ndarray:
    """Kish's effective sample size, of normalised weights [point, subject]."""
    return np.asarray(1 / (weights**2).sum(0))


def _subject_first(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(array, -1, 0))


def _log_sum_exp(terms: Array) -> Array:
    """Over the first axis. SciPy's takes five times as long, and cannot be compiled."""
    xp = namespace(terms)
    largest = terms.max(0)
    return largest + xp.log(xp.exp(terms - largest).sum(0))
