"""Fit sites and proposals for subjects whose posterior is a bent ridge beside a wall.

A nonlinear trajectory gives such posteriors. A normal at the mode lets a subject slide along its
tangent as θ moves, and so into the wall. Here the site is fitted over the whole posterior instead:

    mean = E[b | data, θ],    precision = E[−∂² log p(b | data, θ) / ∂b²],

which makes θ as free as any linear transport can. z is then wide along the ridge, so a mixture of
normals proposes the subject's moves. The mixture is fitted by adaptive importance sampling (as in
Cappé, Douc, Guillin, Marin and Robert 2008), and its points also give those two expectations.
"""

import jax
import numpy as np

from jointfit.arrays.devices import in_threads
from jointfit.latent.mixture import DEFENSIVE, Mixture, in_z, normalised, refitted, unfitted
from jointfit.latent.normal import Normal, site_from, times, transposed
from jointfit.sampling.density import side_by_side
from jointfit.sampling.kernels.kernel import Kernel
from jointfit.sampling.metric import Metric
from jointfit.sampling.sites import SubjectSites

_FIRST_SITE_STEPS = 20  # at most, from a flat site to the normal at which a mixture starts
_POINTS = 256  # in a round of fitting. Each costs an evaluation of the density.
_ENOUGH_POINTS = 40  # effective ones, to trust a mixture that has been refitted
_ENOUGH_AT_FIRST = 160  # A mixture gets only one round if it was this good already.
_MOST_ROUNDS = 16  # A subject who is still poorly fitted by then only mixes slowly.
_FEWEST_TO_FIT = 20  # effective points. With fewer, the weights are flattened,
_FLATTENING_POWERS = 0.4 ** np.arange(1, 16)  # by the first of these powers that gives enough.
_DRAWS = 16  # to average a curvature over. Each costs a gradient for every followed parameter.
_SUBJECTS_AT_ONCE = 128  # so that a thread's points stay in the processor's cache


def along_ridges(kernel: Kernel, metric: Metric) -> tuple[Kernel, np.ndarray]:
    """The kernel with sites and proposals that suit the metric's origin, and a posterior draw of
    z under them."""
    sites = SubjectSites(kernel, metric)
    mixture, draws = _fitted_mixture(sites)
    # The sites first take the posterior's own size, in which single precision can take differences.
    mixture, draws = _with_curvature(sites, mixture, draws, _precision_of(mixture))
    hessian = sites.hessian(draws)
    mixture, draws = _with_curvature(sites, mixture, draws, -(hessian + transposed(hessian)) / 2)
    sites.follow_parameters(draws)
    in_blocks = kernel.density.in_blocks
    subjects = kernel.subjects._replace(mixture=jax.tree.map(in_blocks, mixture))
    return sites.kernel.with_subjects(subjects), in_blocks(draws[0])


def _with_curvature(
    sites: SubjectSites, mixture: Mixture, draws: np.ndarray, curvature: np.ndarray
) -> tuple[Mixture, np.ndarray]:
    """Give the sites this curvature in z, around the draws' mean. That changes what z means, so
    the mixture and the draws are returned in the new z."""
    exact = sites.exact
    old = exact.plus(sites.site)
    old_mean, old_factor = old.moments()
    no_slope = np.zeros_like(old_mean)
    precision = site_from(exact, sites.site, (no_slope, curvature)).precision
    mean = old_mean + times(old_factor, draws.mean(0))
    sites.use(Normal(precision, times(exact.precision + precision, mean) - exact.linear))
    shift, factor = in_z(exact.plus(sites.site), old)
    return mixture.mapped(shift, factor), shift + np.einsum("ijn,pjn->pin", factor, draws)


def _precision_of(mixture: Mixture) -> np.ndarray:
    """The inverse covariance of the fitted components together, without the defensive ones."""
    weights = mixture.weights[:-DEFENSIVE]
    weights = weights / weights.sum(0)
    means = mixture.means[:-DEFENSIVE]
    offsets = means - (weights[:, None] * means).sum(0)
    # The covariance is that within the components plus that between them.
    roots = np.concatenate([mixture.factors[:-DEFENSIVE], offsets[:, :, None]], 2)
    return np.asarray(np.linalg.inv(np.einsum("kn,kiln,kjln->nij", weights, roots, roots)).T)


def _fitted_mixture(sites: SubjectSites) -> tuple[Mixture, np.ndarray]:
    """Each subject's mixture, and draws [draw, effect, subject] from their posterior."""
    if sites.site.precision.any():  # An earlier stage has left a mixture to start from.
        mixture = jax.tree.map(side_by_side, sites.kernel.subjects.mixture)
    else:
        sites.improve(_FIRST_SITE_STEPS)
        mixture = unfitted(sites.exact, sites.site)
    members = np.arange(mixture.weights.shape[-1])
    draws = np.empty((_DRAWS, sites.form.effects, len(members)))
    for attempt in range(_MOST_ROUNDS):
        z, weights = _refit(sites, mixture, members, attempt)
        draws[..., members] = _resampled(z, weights, np.random.default_rng(attempt))
        enough = _ENOUGH_POINTS if attempt else _ENOUGH_AT_FIRST
        members = members[_effective_points(weights) < enough]
        if not len(members):
            break
    return mixture, draws


def _refit(
    sites: SubjectSites, mixture: Mixture, members: np.ndarray, attempt: int
) -> tuple[np.ndarray, np.ndarray]:
    """Improve these members' mixtures in place. Returns the points [point, effect, member] that
    they were fitted to, and their normalised weights."""
    old = mixture.members(members)
    count = len(members)
    groups = np.split(np.arange(count), range(_SUBJECTS_AT_ONCE, count, _SUBJECTS_AT_ONCE))

    def points_of(group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return old.members(group).rule(_POINTS, np.full(len(group), attempt))

    rules = in_threads(points_of, groups)
    z, log_weights = (np.concatenate(parts, -1) for parts in zip(*rules, strict=True))
    log_weights = log_weights + sites.log_density(z, members)

    def improved(group: np.ndarray) -> Mixture:
        return refitted(old.members(group), z[..., group], _flattened(log_weights[:, group]))

    by_field = zip(*in_threads(improved, groups), strict=True)
    for field, parts in zip(mixture, by_field, strict=True):
        field[..., members] = np.concatenate(parts, -1)
    return z, normalised(log_weights)


def _effective_points(weights: np.ndarray) -> np.ndarray:
    """Kish's effective sample size, of normalised weights [point, subject]."""
    return np.asarray(1 / (weights**2).sum(0))


def _flattened(log_weights: np.ndarray) -> np.ndarray:
    """Where one point has all the weight, the best few still show the way to a thin ridge."""
    weights = normalised(log_weights)
    for power in _FLATTENING_POWERS:
        is_poor = _effective_points(weights) < _FEWEST_TO_FIT
        if is_poor.any():
            weights[:, is_poor] = normalised(power * log_weights[:, is_poor])
    return weights


def _resampled(z: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Equally weighted draws, by stratified resampling. Each subject's strata are shuffled, so
    that any one draw is from everyone's posterior."""
    subjects = np.arange(z.shape[-1])
    strata = rng.permuted(np.tile(np.arange(_DRAWS)[:, None], len(subjects)), axis=0)
    cumulative = weights.cumsum(0)[:-1]
    draws = []
    for stratum in strata:
        quantile = (stratum + rng.uniform(size=len(subjects))) / _DRAWS
        chosen = (cumulative < quantile).sum(0)
        draws.append(z[chosen, :, subjects].T)
    return np.array(draws)
