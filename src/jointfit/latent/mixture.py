"""A mixture of normals in z, for subjects whose posterior has heavy tails or several modes.

It is a proposal for importance sampling, q(z) = Σₖ wₖ N(z; meanₖ, factorₖ factorₖ′). In z, a
subject's normal approximation is the standard normal, and that is the first component. The last
ones are wide, so that no weight p / q can be very large: this is Hesterberg's (1995) defensive
mixture. Those between start at the other modes. They are fitted by EM on importance-weighted
points, as in the population Monte Carlo of Cappé and others (2008).

| The posterior is | Its mixture comes from |
|---|---|
| Log-concave | `defensive`, with no fitting |
| Perhaps of several modes | `modes`, and then `explored` for those whom that does not cover |
| Of a nonlinear trajectory | `modes`, and then `with_tails` for everyone |
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jointfit.catalog.backend import Array, namespace
from jointfit.latent.normal import Expansion, Normal, approximate, sandwich, times, transposed
from jointfit.likelihood.triangles import inverse_cholesky
from jointfit.quadrature.effects import Points, sobol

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


class Mixture(NamedTuple):
    weights: Array  # [component, subject]
    means: Array  # [component, effect, subject]
    factors: Array  # [component, effect, effect, subject]: z = mean + factor @ normal
    inverses: Array
    log_volumes: Array

    @classmethod
    def of(cls, weights: np.ndarray, means: np.ndarray, factors: np.ndarray) -> "Mixture":
        last = np.moveaxis(factors, -1, 1)
        inverses = np.moveaxis(np.linalg.inv(last), 1, -1)
        return cls(weights / weights.sum(0), means, factors, inverses, np.linalg.slogdet(last)[1])

    @classmethod
    def standard(cls, blocks: int, q: int, n: int, components: int) -> "Mixture":
        """By block."""
        shape = (blocks, components)
        factors = np.broadcast_to(np.eye(q)[..., None], (*shape, q, q, n))
        equal = np.full((*shape, n), 1 / shape[1])
        return cls(equal, np.zeros((*shape, q, n)), factors, factors, 0 * equal)

    def members(self, subjects: np.ndarray) -> "Mixture":
        return Mixture(*(part[..., subjects] for part in self))

    def mapped(self, shift: np.ndarray, factor: np.ndarray) -> "Mixture":
        """That of shift + factor @ z."""
        means, factors = (np.einsum("ijn,kj...n->ki...n", factor, part) for part in self[1:3])
        return Mixture.of(self.weights, shift + means, factors)

    def log_terms(self, z: Array) -> Array:
        """Of each component at z [..., effect, subject], without (2 pi)^(q/2)."""
        xp = namespace(z)
        terms = [
            (xp.einsum("ijn,...jn->...in", inverse, z - mean) ** 2).sum(-2)
            for mean, inverse in zip(self.means, self.inverses, strict=True)
        ]
        return xp.log(self.weights + 1e-300) - self.log_volumes - 0.5 * xp.stack(terms, -2)

    def log_density(self, z: Array) -> Array:
        xp, terms = namespace(z), self.log_terms(z)  # SciPy's logsumexp takes five times as long
        largest = terms.max(-2)
        return largest + xp.log(xp.exp(terms - largest[..., None, :]).sum(-2))

    def drawn(self, normal: Array, uniform: Array) -> Array:
        xp = namespace(normal)
        chosen = (xp.cumsum(self.weights, 0)[:-1] < uniform).sum(0)
        placed = self.means + (self.factors * normal).sum(2)
        return xp.where(chosen == np.arange(len(placed))[:, None, None], placed, 0).sum(0)

    def rule(self, count: int, variants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points [point, effect, subject] and log weights. Each component gets a run of Sobol
        points, and subjects with different `variants` get independent errors."""
        q, (kinds, own) = self.means.shape[1], np.unique(variants, return_inverse=True)
        normal = np.stack([sobol(q, count, int(kind)).points for kind in kinds], -1)
        normal = normal.take(own, -1)
        ends = 2 * np.round(np.cumsum(self.weights, 0) * count / 2)
        runs, rank, z = (
            np.diff(ends, axis=0, prepend=0),
            np.arange(count)[:, None, None],
            0 * normal,
        )
        for k in np.flatnonzero(runs.any(1)):
            low, high = int((ends[k] - runs[k]).min()), int(ends[k].max())
            columns = (self.factors[k, :, j] * normal[low:high, j, None] for j in range(q))
            placed = sum(columns, self.means[k])
            z[low:high] += placed * (
                (rank[low:high] < ends[k]) & (rank[low:high] >= ends[k] - runs[k])
            )
        return z, -np.log(count) - self._replace(weights=runs / count).log_density(z)

    def on_each(self, rule: Points) -> tuple[np.ndarray, np.ndarray]:
        """The same, from a fixed rule around each component that is in use."""
        used = np.argsort(self.weights == 0, axis=0, kind="stable")[
            : (self.weights > 0).sum(0).max()
        ]
        own = Mixture(
            *(np.moveaxis(part[used, ..., np.arange(used.shape[1])], 1, -1) for part in self)
        )
        z = np.concatenate(
            own.means[:, None] + np.einsum("kijn,pj->kpin", own.factors, rule.points)
        )
        shares = np.log(own.weights + 1e-300)[:, None] + rule.log_weights[:, None]
        return z, np.concatenate(shares) - own.log_density(z)


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights over the second last axis. They are equal where all have underflowed."""
    floored = np.fmax(log_weights, -1e300)
    weights = np.exp(floored - floored.max(-2, keepdims=True))
    return np.asarray(weights / weights.sum(-2, keepdims=True))


def in_z(total: Normal, other: Normal) -> tuple[np.ndarray, np.ndarray]:
    """Another normal's mean and factor."""
    (mean, factor), (own_mean, own_factor) = total.moments(), other.moments()
    inverse = transposed(times(total.precision, factor))
    return times(inverse, own_mean - mean), times(inverse, own_factor)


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
        own = normalised(Mixture.of(weights[:free], means[:free], factors[:free]).log_terms(z))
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
