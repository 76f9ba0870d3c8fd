"""Subjects with a nonlinear trajectory, whose posterior is a bent ridge beside a wall.

A normal at the mode lets a subject slide along its tangent as theta moves, and so into the wall.
Here the site takes the posterior's mean curvature, which makes theta as free as any linear
transport can. z is then wide along the ridge, where a fitted mixture proposes the subject's moves.
"""

import jax
import numpy as np

from jointfit.arrays.devices import in_threads
from jointfit.latent.mixture import Mixture, in_z, normalised, refitted, unfitted
from jointfit.latent.normal import Normal, site_from, times, transposed
from jointfit.sampling.centring import Centring
from jointfit.sampling.kernels.kernel import Kernel, Metric, side_by_side
from jointfit.sampling.kernels.subjects import SubjectMoves

_POINTS = 256  # to fit a mixture to
_DRAWS = 16  # to average a curvature over
_SUBJECTS_AT_ONCE = 128


def _fitted(centring: Centring, mixture: Mixture, variant: int) -> tuple[Mixture, np.ndarray]:
    """A better mixture, and draws [draw, effect, subject] from each one's posterior."""
    everyone = np.arange(mixture.weights.shape[-1])
    groups = np.split(everyone, range(_SUBJECTS_AT_ONCE, len(everyone), _SUBJECTS_AT_ONCE))
    rules = in_threads(lambda own: mixture.members(own).rule(_POINTS, 0 * own + variant), groups)
    z, log_weights = (np.concatenate(parts, -1) for parts in zip(*rules, strict=True))
    share = normalised(log_weights + centring.log_density(z, everyone))
    better = in_threads(
        lambda own: refitted(mixture.members(own), z[..., own], share[:, own]), groups
    )
    rng, reached = np.random.default_rng(variant), np.cumsum(share, 0)[:-1]
    ranks = rng.permuted(np.indices((_DRAWS, len(everyone)))[0], axis=0)
    chosen = [(reached < (k + rng.uniform(size=len(k))) / _DRAWS).sum(0) for k in ranks]
    return (
        Mixture(*(np.concatenate(parts, -1) for parts in zip(*better, strict=True))),
        np.array([z[k, :, everyone].T for k in chosen]),
    )


def along_ridges(kernel: Kernel, metric: Metric) -> tuple[Kernel, np.ndarray]:
    """With sites and moves that suit the metric's centre. Also gives one posterior draw of z."""
    centring, rounds = Centring(kernel, metric), 2
    if centring.site.precision.any():
        mixture = Mixture(*map(side_by_side, kernel.whole_moves.mixture or ()))
    else:
        centring.improve(20)
        mixture, rounds = unfitted(centring.exact, centring.site), 3
    for variant in range(rounds):
        mixture, draws = _fitted(centring, mixture, variant)

    exact, old, kernel = centring.exact, centring.exact.plus(centring.site), centring.kernel
    hessian, (mean, factor) = centring.hessian(kernel, draws), old.moments()
    curvature = -(hessian + transposed(hessian)) / 2
    precision = site_from(exact, centring.site, (0 * mean, curvature)).precision
    mean = mean + times(factor, draws.mean(0))
    centring.use(Normal(precision, times(exact.precision + precision, mean) - exact.linear))
    shift, factor = in_z(exact.plus(centring.site), old)
    draws = shift + np.einsum("ijn,pjn->pin", factor, draws)
    centring.follow_parameters(draws)
    moves = jax.tree.map(kernel.in_blocks, mixture.mapped(shift, factor))
    return (
        centring.kernel.with_moves(SubjectMoves(kernel.whole_moves.pace, moves)),
        kernel.in_blocks(draws[0]),
    )
