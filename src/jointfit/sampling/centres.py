"""What is learned about each centre: the site that makes its coordinates standard normal.

Given the other parameters, centres are independent of each other. So every gradient probes all of
them at once, and the cost does not grow with their number.
"""

import numpy as np

from jointfit.latent.normal import Expansion, Normal, approximate, from_gradients, newtons_rule
from jointfit.likelihood.population import centre_precision
from jointfit.sampling.kernels.kernel import Kernel, Metric
from jointfit.structure.coordinates import CentreSite


def with_fitting_centres(kernel: Kernel, metric: Metric, steps: int) -> Kernel:
    form, old = kernel.form, kernel.coordinates.centres
    assert old is not None
    anchor, (effects, centres) = metric.centre[: form.population], old.linear.shape
    precision = centre_precision(form, kernel.values(metric.centre))
    exact = Normal(precision[..., None].repeat(centres, -1), 0 * old.linear)
    # The subjects are a typical distance from their means, and never far.
    signs, zero = np.random.default_rng(0).choice([-1.0, 1.0], kernel.z_shape), 0 * anchor

    def slope(own: Kernel, x: np.ndarray, w: np.ndarray, z: np.ndarray) -> np.ndarray:
        found = own.gradient(metric, np.append(x, w.repeat(centres)), z)[0]
        return found[form.population :].reshape(effects, centres)

    def expand(site: Normal) -> Expansion:
        own = kernel.with_centres(CentreSite(*site, old.cross, anchor))
        points = effects**0.5 * np.vstack([np.eye(effects), -np.eye(effects)])
        slopes = [slope(own, zero, w, signs) / 2 + slope(own, zero, w, -signs) / 2 for w in points]
        return from_gradients(np.array(slopes), points)

    linear = old.linear + np.tensordot(anchor - old.anchor, old.cross, 1)
    site = approximate(exact, Normal(old.precision, linear), expand, steps + 2)
    still = kernel.with_centres(CentreSite(*site, 0 * old.cross, anchor))
    nudges = kernel.nudge * np.eye(1 + form.population + effects, form.population + effects, -1)
    here, *moved = (slope(still, own[: len(anchor)], own[len(anchor) :], signs) for own in nudges)
    with np.errstate(all="ignore"):
        change = np.nan_to_num((moved - here) / kernel.nudge, posinf=0, neginf=0)
    in_x, in_w = np.split(change, [form.population])
    by_x = np.einsum("ijn,cjn->cin", newtons_rule(exact.plus(site), in_w), in_x)
    cross = np.tensordot(np.linalg.inv(metric.cholesky).T, by_x, 1)
    return kernel.with_centres(CentreSite(*site, cross, anchor))
