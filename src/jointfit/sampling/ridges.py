"""Subjects with a nonlinear trajectory, whose posterior is a bent ridge beside a wall.

A normal at the mode lets a subject slide along its tangent as theta moves, and so into the wall.
Here the site takes the posterior's mean curvature, which makes theta as free as any linear
transport can. z is then wide along the ridge, where a fitted mixture proposes the subject's moves.
"""

import jax
import numpy as np

from jointfit.arrays.devices import in_threads
from jointfit.latent.mixture import DEFENSIVE, Mixture, in_z, normalised, refitted, unfitted
from jointfit.latent.normal import Normal, site_from, times, transposed
from jointfit.sampling.centring import Centring
from jointfit.sampling.kernels.kernel import Kernel, Metric, side_by_side
from jointfit.sampling.kernels.subjects import SubjectMoves

_POINTS = 256  # to fit a mixture to
_ENOUGH = 40  # effective ones
_MOST_ROUNDS = 16
_DRAWS = 16  # to average a curvature over
_SUBJECTS_AT_ONCE = 128


def _effective(share: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (share**2).sum(0))


def _tempered(log_weights: np.ndarray) -> np.ndarray:
    """Where one point has all the weight, the best few still show the way to a thin ridge."""
    share = normalised(log_weights)
    for power in 0.4 ** np.arange(1, 16):
        if (poor := _effective(share) < _ENOUGH / 2).any():
            share[:, poor] = normalised(power * log_weights[:, poor])
    return share


def _refit(
    centring: Centring, mixture: Mixture, members: np.ndarray, variant: int
) -> tuple[np.ndarray, np.ndarray]:
    """Improves these members' mixtures in place. Gives draws [draw, effect, member] from their
    posteriors, and how many effective points lie behind them."""
    own, each = mixture.members(members), np.arange(len(members))
    groups = np.split(each, range(_SUBJECTS_AT_ONCE, len(each), _SUBJECTS_AT_ONCE))
    rules = in_threads(lambda k: own.members(k).rule(_POINTS, 0 * k + variant), groups)
    z, log_weights = (np.concatenate(parts, -1) for parts in zip(*rules, strict=True))
    log_weights = log_weights + centring.log_density(z, members)
    better = in_threads(
        lambda k: refitted(own.members(k), z[..., k], _tempered(log_weights[:, k])), groups
    )
    for whole, parts in zip(mixture, zip(*better, strict=True), strict=True):
        whole[..., members] = np.concatenate(parts, -1)
    rng, share = np.random.default_rng(variant), normalised(log_weights)
    ranks, reached = rng.permuted(np.indices((_DRAWS, len(each)))[0], axis=0), share.cumsum(0)[:-1]
    chosen = [(reached < (k + rng.uniform(size=len(k))) / _DRAWS).sum(0) for k in ranks]
    return np.array([z[k, :, each].T for k in chosen]), _effective(share)


def _precision_of(mixture: Mixture) -> np.ndarray:
    weights, means, factors = (part[:-DEFENSIVE] for part in mixture[:3])
    weights = weights / weights.sum(0)
    roots = np.concatenate([factors, (means - (weights[:, None] * means).sum(0))[:, :, None]], 2)
    return np.asarray(np.linalg.inv(np.einsum("kn,kiln,kjln->nij", weights, roots, roots)).T)


def _curved(
    centring: Centring, mixture: Mixture, draws: np.ndarray, curvature: np.ndarray
) -> tuple[Mixture, np.ndarray]:
    """Gives the sites this curvature, around the draws' mean. Returns both in the new z."""
    exact, old = centring.exact, centring.exact.plus(centring.site)
    mean, factor = old.moments()
    precision = site_from(exact, centring.site, (0 * mean, curvature)).precision
    mean = mean + times(factor, draws.mean(0))
    centring.use(Normal(precision, times(exact.precision + precision, mean) - exact.linear))
    shift, factor = in_z(exact.plus(centring.site), old)
    return mixture.mapped(shift, factor), shift + np.einsum("ijn,pjn->pin", factor, draws)


def along_ridges(kernel: Kernel, metric: Metric) -> tuple[Kernel, np.ndarray]:
    """With sites and moves that suit the metric's centre. Also gives one posterior draw of z."""
    centring = Centring(kernel, metric)
    if centring.site.precision.any():
        mixture = Mixture(*map(side_by_side, kernel.whole_moves.mixture or ()))
    else:
        centring.improve(20)
        mixture = unfitted(centring.exact, centring.site)
    members = np.arange(mixture.weights.shape[-1])
    draws = np.empty((_DRAWS, kernel.form.effects, len(members)))
    for variant in range(_MOST_ROUNDS):
        draws[..., members], effective = _refit(centring, mixture, members, variant)
        if not len(members := members[effective < _ENOUGH * (1 if variant else 4)]):
            break

    # First to the posterior's own size, in which single precision can take differences.
    mixture, draws = _curved(centring, mixture, draws, _precision_of(mixture))
    hessian = centring.hessian(centring.kernel, draws)
    mixture, draws = _curved(centring, mixture, draws, -(hessian + transposed(hessian)) / 2)
    centring.follow_parameters(draws)
    moves = SubjectMoves(kernel.whole_moves.pace, jax.tree.map(kernel.in_blocks, mixture))
    return centring.kernel.with_moves(moves), kernel.in_blocks(draws[0])
