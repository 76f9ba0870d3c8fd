"""The density that the moves see.

`Density` keeps a target's arrays on their devices between calls, and gives changed copies of itself
as warm-up learns. Inside compiled code, `WhitenedDensity` turns those arrays into two functions of
(x, z): the value and the gradient. That is all that a move knows of the model.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.devices import Placement
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.latent.transport import Site
from jointfit.likelihood.population import constrain, recoded
from jointfit.sampling.metric import Metric
from jointfit.sampling.target import Program, Target, gradient, log_density, single_precision
from jointfit.structure.coordinates import CentreSite, Coordinates
from jointfit.structure.form import Form


class State(NamedTuple):
    """A point, and what the density is there."""

    x: Array
    z: Array  # [block, effect, subject]
    shares: Array  # [block, subject]: each one's term of the log density
    rest: Array  # the terms that do not depend on z
    b: Array  # [block, effect, subject]
    # The last gradient that a path took, which is near this point. Warm-up learns from it.
    grad_x: Array
    grad_z: Array

    @property
    def log_density(self) -> Array:
        return self.shares.sum() + self.rest


class WhitenedDensity(NamedTuple):
    program: Program
    exact: Target  # for values
    quick: Target  # for gradients
    metric: Metric

    def state_at(self, x: Array, z: Array) -> State:
        """The state with no gradient. A subject whose share is undefined gets no probability."""
        shares, rest, b = log_density(self.program, self.exact, self.metric.theta(x), z)
        shares = jnp.where(jnp.isnan(shares), -jnp.inf, shares)
        return State(x, z, shares, rest, b, grad_x=jnp.zeros_like(x), grad_z=jnp.zeros(()))

    def gradient(self, x: Array, z: Array) -> tuple[Array, Array]:
        grad_theta, grad_z = gradient(self.program, self.quick, self.metric.theta(x), z)
        return self.metric.gradient_in_x(grad_theta), grad_z


@dataclass(frozen=True, eq=False)
class Density:
    layout: Layout
    exact: Target  # on the devices, in double precision
    single: Target | None  # the same in single precision, if gradients are taken in that
    # Warm-up and checkpoints need these two whole, and on the host.
    site: Site
    coordinates: Coordinates

    @classmethod
    def of(cls, layout: Layout, target: Target, is_single: bool) -> "Density":
        placement = layout.blocks.placement
        coordinates = _shared(placement, target.coordinates)
        by_block = (target.blocks, target.site, target.entry)
        exact = Target(coordinates, *placement.put(by_block))
        single = None
        if is_single:
            single = Target(coordinates, *placement.put(single_precision(by_block)))
        return cls(layout, exact, single, target.site, target.coordinates)

    @property
    def form(self) -> Form:
        return self.layout.frozen.form

    @property
    def placement(self) -> Placement:
        return self.layout.blocks.placement

    @property
    def program(self) -> Program:
        return Program(self.form, self.placement)

    @property
    def z_shape(self) -> tuple[int, int, int]:
        return self.layout.blocks.count, self.form.effects, self.layout.blocks.size

    @property
    def is_single(self) -> bool:
        return self.single is not None

    @property
    def quick(self) -> Target:
        """The target from which gradients are taken."""
        return self.exact if self.single is None else self.single

    def in_double_precision(self) -> "Density":
        return replace(self, single=None)

    def with_arrays(self, **parts: Any) -> "Density":
        """With new `blocks`, `site` or `entry`, which are the target's arrays by block."""
        exact = self.exact._replace(**self.placement.put(parts))
        single = self.single
        if single is not None:
            single = single._replace(**self.placement.put(single_precision(parts)))
        return replace(self, exact=exact, single=single, site=parts.get("site", self.site))

    def with_centres(self, site: CentreSite | None) -> "Density":
        coordinates = self.coordinates._replace(centres=site)
        shared = _shared(self.placement, coordinates)
        exact = self.exact._replace(coordinates=shared)
        single = None if self.single is None else self.single._replace(coordinates=shared)
        return replace(self, exact=exact, single=single, coordinates=coordinates)

    def values(self, theta: np.ndarray) -> np.ndarray:
        """The parameters in the user's units."""
        return np.asarray(constrain(self.form, self.coordinates, theta).values)

    def in_models_coordinates(self, theta: np.ndarray) -> np.ndarray:
        """The same parameters as the frozen model codes them, which is with no centres' site."""
        return recoded(self.form, self.coordinates, self.layout.frozen.coordinates, theta)

    def in_blocks(self, values: np.ndarray) -> np.ndarray:
        """From [..., subject or 1] to [block, ..., subject]. It undoes `side_by_side`."""
        blocks, _, subjects = self.z_shape
        everyone = np.broadcast_to(values, (*values.shape[:-1], blocks * subjects))
        return np.stack(np.split(everyone, blocks, -1))


def side_by_side(blocks: Array) -> np.ndarray:
    """From [block, ..., subject] to [..., subject]."""
    return np.concatenate(np.asarray(blocks), -1)


def _shared(placement: Placement, coordinates: Coordinates) -> Any:
    """Every shard needs all of these, so under a mesh they are left for each call to send."""
    return coordinates if placement.mesh else jax.device_put(coordinates)
