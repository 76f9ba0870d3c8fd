"""A mixture of normals for each subject, as a proposal for importance sampling.

    q(z) = Σₖ wₖ N(z; meanₖ, factorₖ factorₖ′).

This module gives its density, its points, and the EM algorithm that fits it to weighted points
(Dempster, Laird and Rubin 1977). `proposal` decides what each subject's mixture should be.

Densities here leave out the factor (2π)^(−q/2), as the subjects' own densities do.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jointfit.catalog.backend import Array, namespace
from jointfit.latent.normal import Expansion, Normal, approximate, in_z, sandwich, times, transposed
from jointfit.likelihood.triangles import inverse_cholesky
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
        means, factors = [], []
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


_STARTS = 6  # from which other modes are sought
DEFENSIVE = 2  # the last components, which are wide and never fitted
# How many components `explored`, `covering` and `unfitted` give.
EXPLORED, COVERING, FITTED = 1 + _STARTS + DEFENSIVE, 2, 4 + DEFENSIVE
_STRETCH = 2.0  # of a variance
_FIT_POINTS = 512
_GOOD_ENOUGH = 0.6  # effective points, as a share
_VAGUE = 2.5  # times the SDs that the site alone would give
LogDensity: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""At points [point, effect, member], for some members."""


def defensive(exact: Normal, site: Normal) -> Mixture:
    """The approximation, and some points where the site may have cut its tails too short. Its
    first axes are those that the site shapes most, where Sobol points are best."""
    total = exact.plus(site)
    shares, axes = np.linalg.eigh(sandwich(transposed(total.moments()[1]), exact.precision).T)
    axes, wider = axes.transpose(1, 2, 0), (0.15 + 0.85 * shares.T) ** -0.5
    weights = np.array([[7.0], [1.0]]).repeat(axes.shape[-1], 1)
    return Mixture.of(weights, np.zeros((2, *site.linear.shape)), np.stack([axes, axes * wider]))


def covering(exact: Normal, site: Normal) -> Mixture:
    """The approximation, and all that the markers allow, wherever the events may put a mode."""
    total, (q, n) = exact.plus(site), site.linear.shape
    mean, factor = in_z(total, exact)
    spread, axes = np.linalg.eigh(times(factor, transposed(factor)).T)
    # It is stretched where the site has narrowed it, since a late event favours the tails.
    spread = np.maximum(spread, 1)
    wide = (axes * np.sqrt(spread * (_STRETCH + (1 - _STRETCH) / spread))[:, None]).transpose(
        1, 2, 0
    )
    factors = np.stack([np.broadcast_to(np.eye(q)[..., None], wide.shape), wide])
    return Mixture.of(np.array([[3.0], [1.0]]).repeat(n, 1), np.stack([0 * mean, mean]), factors)


def unfitted(exact: Normal, site: Normal) -> Mixture:
    """A start for `refitted`."""
    near, wide = defensive(exact, site), covering(exact, site)
    weights = np.zeros((FITTED, near.weights.shape[1]))
    weights[[0, -2, -1]] = [[6], [3], [1]]
    means = np.concatenate([near.means[:1].repeat(FITTED - 1, 0), wide.means[1:]])
    factors = [near.factors[:1].repeat(FITTED - 2, 0), 1.3 * near.factors[1:], wide.factors[1:]]
    return Mixture.of(weights, means, np.concatenate(factors))


def modes(
    exact: Normal, site: Normal, expand: Callable[[Normal], Expansion], together: bool = False
) -> Mixture:
    """The approximation, and one from each of several starts, where a repeat has no weight. Last is
    all that the markers allow, for the ground between modes. `together`, the starts go to `expand`
    side by side."""
    (q, n), copies = site.linear.shape, _STARTS if together else 1
    found = [(np.zeros((q, n)), np.eye(q)[..., None].repeat(n, -1))]
    each, total = exact.tiled(copies), exact.plus(site).tiled(copies)
    mean, factor = each.moments()
    starts = 1.3 * sobol(q, max(8, 2 ** q.bit_length() * 2)).points[:_STARTS]
    for start in np.split(starts, _STARTS // copies):
        linear = times(total.precision, mean + times(factor, start.T.repeat(n, 1))) - each.linear
        own = approximate(each, site.tiled(copies)._replace(linear=linear), expand, 12)
        found += zip(*(np.split(x, copies, -1) for x in in_z(total, each.plus(own))), strict=True)
    means, factors = map(np.stack, zip(*found, in_z(exact.plus(site), exact), strict=True))
    gaps = (np.linalg.norm(means[:k] - means[k], axis=1) for k in range(len(found)))
    apart = np.array([gap.min(0, initial=np.inf) > 1.5 for gap in gaps])
    return Mixture.of(np.vstack([apart, apart[1:].any(0)]), means, factors)


def _around(found: Mixture, first: np.ndarray, wide: np.ndarray, shares: list[int]) -> Mixture:
    """The modes, with the factor of the `first`, and `shares` for a `wide` one and for the last."""
    weights = np.vstack([13 + 0 * found.weights[0], 6 * (found.weights[1:-1] > 0)])
    weights = np.vstack([weights, np.outer(shares, np.ones(weights.shape[1]))])
    factors = np.insert(found.factors, -1, wide, 0)
    factors[0] = first
    return Mixture.of(weights, np.insert(found.means, -1, 0, 0), factors)


def with_tails(found: Mixture, exact: Normal, site: Normal, log_density: LogDensity) -> Mixture:
    """Fitted from the modes that were `found`, where a nonlinear trajectory leaves long, thin
    tails: a rate that may be 0 has no lower bound but its prior's."""
    vague = exact.plus(site, _VAGUE**-2)
    wide = 1.2 * in_z(exact.plus(site), vague)[1]
    mixture = _around(found, defensive(exact, site).factors[0], wide, [8, 3])
    everyone = np.arange(site.linear.shape[-1])
    for attempt in (1, 2):
        z, log_weights = mixture.rule(4 * _FIT_POINTS, 0 * everyone + attempt)
        mixture = refitted(mixture, z, normalised(log_weights + log_density(z, everyone)))
    return mixture


def explored(
    found: Mixture, exact: Normal, site: Normal, log_density: LogDensity
) -> tuple[Mixture, np.ndarray]:
    """The modes that were `found`, fitted where one normal will not do. Also says for whom."""
    plain, (q, n) = defensive(exact, site), site.linear.shape
    mixture = _around(found, plain.factors[0], 1.3 * plain.factors[1], [2, 1])
    members = np.arange(n)
    irregular = np.zeros(n, bool)
    for attempt in range(3):
        own = mixture.members(members)
        z, log_weights = own.rule(_FIT_POINTS, 0 * members + attempt)
        share = normalised(log_weights + log_density(z, members))
        far = (share * (np.linalg.norm(z, axis=1) > 4 + q**0.5)).sum(0)
        poor = 1 / (share**2).sum(0) < _GOOD_ENOUGH * _FIT_POINTS
        irregular[members] |= (far > 0.005) | (poor & (own.weights[0] > 0.8))
        if not poor.any():
            break
        members = members[poor]
        for whole, part in zip(
            mixture, refitted(own.members(poor), z[..., poor], share[:, poor]), strict=True
        ):
            whole[..., members] = part
    return mixture, irregular


def refitted(mixture: Mixture, z: np.ndarray, share: np.ndarray) -> Mixture:
    """By EM, on points z whose importance weights `share` sum to 1 for each subject.

    A component that is not in use starts again, at one of the points. At the end the weights are
    evened out and the components widened, since a proposal that is too narrow costs far more than
    one that is too wide.
    """
    weights, means, factors = (part.copy() for part in mixture[:3])
    free, everyone = len(weights) - DEFENSIVE, np.arange(z.shape[-1])
    for k in range(free):
        idle, chosen = weights[k] < 0.01, (np.cumsum(share, 0) < (k + 0.5) / free).sum(0)
        means[k] = np.where(idle, z[chosen, :, everyone].T, means[k])
        factors[k] = np.where(idle, factors[0], factors[k])
        weights[k] = np.maximum(weights[k], 0.05)
    effective = 1 / (share**2).sum(0)
    for _ in range(3):
        own = normalised(
            Mixture.of(weights[:free], means[:free], factors[:free])
            ._log_terms(z.T)
            .transpose(2, 0, 1)
        )
        for k in range(free):
            # Few effective points say little, so then the old component mostly stays.
            w, doubt = share * own[:, k], (2 + z.shape[1]) / effective
            mass = w.sum(0)
            means[k] = (np.einsum("pn,pin->in", w, z) + doubt * means[k]) / (mass + doubt)
            gap = z - means[k]
            scatter = np.einsum("pin,pjn->ijn", w[:, None] * gap, gap)
            covariance = (scatter + doubt * times(factors[k], transposed(factors[k]))) / (
                mass + doubt
            )
            factors[k] = times(covariance, transposed(inverse_cholesky(covariance)))
            weights[k] = mass + 1e-3
    weights[:free] = weights[:free] ** 0.8 / (weights[:free] ** 0.8).sum(0) * 14
    weights[free:], factors[:free] = 1.0, 1.1 * factors[:free]
    return Mixture.of(weights, means, factors)
