"""Each subject's site, by which the transport takes in their events and their other markers.

It is fixed between stages of warm-up and frozen after it, so it is only a change of variables.
"""

from typing import TypeVar

import numpy as np

from jointfit.latent.normal import Normal, approximate, cross_terms, times, transposed
from jointfit.latent.transport import Site
from jointfit.likelihood.population import constrain, unconstrain
from jointfit.likelihood.triangles import inverse_cholesky
from jointfit.sampling.kernels.kernel import Kernel, Metric

K = TypeVar("K", bound=Kernel)


def side_by_side(blocks: np.ndarray) -> np.ndarray:
    """[block, ..., subject] to [..., subject]."""
    return np.concatenate(np.asarray(blocks), -1)


def in_blocks(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return np.stack(np.split(values, kernel.z_shape[0], -1))


def approximation_at(kernel: Kernel, metric: Metric) -> Normal:
    """The transport's own, at the metric's centre. b is linear in z, so unit steps reveal it."""
    x, zeros = np.zeros(len(metric.centre)), np.zeros(kernel.z_shape)
    steps = np.vstack([np.zeros(kernel.form.effects), np.eye(kernel.form.effects)])
    mean, *moved = (side_by_side(kernel.state_at(metric, x, zeros + z[:, None]).b) for z in steps)
    factor = np.stack(moved, 1) - mean[:, None]
    inverse = inverse_cholesky(times(factor, transposed(factor)))
    precision = times(transposed(inverse), inverse)
    return Normal(precision, times(precision, mean))


def recentred(
    kernel: K, metric: Metric, old: Site, steps: int, crossed: bool = True
) -> tuple[K, Site]:
    """The kernel with sites that suit the metric's centre, and those sites."""
    frozen, form, x = kernel.layout.frozen, kernel.form, np.zeros(len(metric.centre))
    if not form.effects:
        return kernel, old
    values = constrain(form, frozen.coordinates, metric.centre).values
    anchor = np.tile(values[: form.scalars], (len(old.anchor), 1))
    linear = old.linear + np.einsum("bc,bcin->bin", anchor - old.anchor, old.cross)
    site = Normal(side_by_side(old.precision), side_by_side(linear))
    exact = approximation_at(kernel, metric).plus(site, -1)

    def packed(own: Normal, cross: np.ndarray = old.cross) -> Site:
        return Site(in_blocks(kernel, own.precision), in_blocks(kernel, own.linear), cross, anchor)

    site = approximate(
        exact, site, lambda own: kernel.with_target(site=packed(own)).expansion(metric, x), steps
    )
    new = packed(site)
    if crossed:
        kernel, sizes = (
            kernel.with_target(site=new),
            1e-4 * np.array([p.scale for p in frozen.parameters[: form.scalars]]),
        )
        nudged = values + np.pad(np.diag(sizes), ((1, 0), (0, form.size - form.scalars)))
        slopes = [
            kernel.expansion(metric, own)[0]
            for own in metric.whiten(unconstrain(form, frozen.coordinates, nudged))
        ]
        new = packed(
            site,
            old.cross + in_blocks(kernel, cross_terms(exact.plus(site), np.array(slopes), sizes)),
        )
    return kernel.with_target(site=new), new
