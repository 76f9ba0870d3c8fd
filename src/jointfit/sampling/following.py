"""Make a site move with the parameters as the mode of its effects does, by Newton's rule.

A site is fitted at one θ. When θ moves, the mode of the effects moves too, and a transport that
stayed behind would tie z to θ. Let g(x, z) be the slope of the log density in z. By the implicit
function theorem, a step in x moves the point where g is 0 by

    dz = −(∂g/∂z)⁻¹ (∂g/∂x) dx.

The transport makes that move if the site's linear term changes by L dz, where L L' is the
approximation's precision. Both derivatives are finite differences.

The same rule serves subjects and centres, which are both called units here. Given θ, units are
independent of each other, so one evaluation of the slope probes them all.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from jointfit.catalog.backend import Array
from jointfit.latent.normal import Normal, newtons_rule

Slope: TypeAlias = Callable[[Array, Array], np.ndarray]
"""g as [effect, unit], after a step in x and a step [effect, 1] in every unit's z. Either step may
be a plain 0."""


def _derivatives(slope: Slope, nudge: float, steps: Iterable[tuple[Array, Array]]) -> np.ndarray:
    """[step, effect, unit]. A unit whose slope is not finite is taken not to respond."""
    here = slope(0.0, 0.0)
    with np.errstate(all="ignore"):
        moved = np.array([slope(nudge * in_x, nudge * in_z) for in_x, in_z in steps])
        return np.asarray(np.nan_to_num((moved - here) / nudge, posinf=0, neginf=0))


def hessian_in_z(slope: Slope, nudge: float, effects: int) -> np.ndarray:
    """∂g/∂z, as [effect, effect, unit]."""
    return _derivatives(slope, nudge, ((0.0, axis[:, None]) for axis in np.eye(effects)))


class NewtonsRule:
    def __init__(self, approximation: Normal, slope: Slope, nudge: float) -> None:
        hessian = hessian_in_z(slope, nudge, len(approximation.linear))
        self.nudge = nudge
        self.slope_to_linear = newtons_rule(approximation, hessian)  # −L (∂g/∂z)⁻¹

    def linear_changes(self, slope: Slope, steps: np.ndarray) -> np.ndarray:
        """[step, effect, unit]: what each step in x must add to the sites' linear terms.

        Under `slope`, the sites must not follow these steps already.
        """
        responses = _derivatives(slope, self.nudge, ((step, 0.0) for step in steps))
        return np.asarray(np.einsum("ijn,sjn->sin", self.slope_to_linear, responses))
