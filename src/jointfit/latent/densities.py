"""Subjects' densities and a quantity of theirs, at many points and draws, in compiled calls."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.latent.transport import Site, centred, transported
from jointfit.likelihood.population import Population
from jointfit.likelihood.target import Block
from jointfit.structure.form import Form

T = TypeVar("T")
_FEW_LANES = 16  # subjects in one call. Fewer of them share it with more draws.


class Quantity(NamedTuple):
    """`function(form, subjects, arrays)` is [quantity, subject], given the random effects."""

    function: Callable[..., Array]
    arrays: Any  # for one block, with the subject axis last
    is_costly: bool = False  # beside the density, so that no call should compute it for nothing


@compiled
def _at_points(
    static: tuple[Form, Any],
    given: Population,
    points: Array,
    block: Block,
    site: Site | None,
    arrays: Any,
) -> tuple[Array, Array]:
    """The log density and the quantity, as [draw, point, ..., subject]."""
    form, function = static

    def at(population: Population, point: Array) -> tuple[Array, Array]:
        own, constant, subjects = (
            centred(form, population, block, point)
            if site is None
            else transported(form, population, block, site, point)
        )
        return own + constant, function(form, subjects, arrays) if function else own[None][:0]

    return jax.vmap(jax.vmap(at, (None, 0)))(given, points)


def _on_device(arrays: T) -> T:
    with jax.enable_x64(True):
        return jax.device_put(arrays)  # type: ignore[no-any-return]


class Densities:
    def __init__(self, form: Form, block: Block, quantity: Quantity | None, batch: int) -> None:
        """`batch` is the size of the whole job, which chooses the shape that is compiled."""
        self.form, self.block, self.quantity = form, block, quantity
        self.lanes = 1 if batch <= 8 else _FEW_LANES if batch < 2000 else 256
        self.width = max(9, 2 * form.effects) if form.effects else 1
        self.is_costly = bool(quantity and quantity.is_costly)
        self._placed: dict[bytes, Any] = {}

    def _arrays(self, members: np.ndarray) -> tuple[Block, Any]:
        if members.tobytes() not in self._placed:
            whole = self.block, self.quantity and self.quantity.arrays
            n = len(self.block.real)
            block, arrays = jax.tree.map(
                lambda x: x[..., members] if x.shape[-1] == n else x, whole
            )
            block = block._replace(  # these have no subject axis, whatever their length
                features=block.features._replace(smooths=self.block.features.smooths),
                sums={
                    k: own._replace(anchor=self.block.sums[k].anchor)
                    for k, own in block.sums.items()
                },
            )
            if len(self._placed) > 4 * -(-n // self.lanes) + 8:
                self._placed.clear()
            self._placed[members.tobytes()] = _on_device((block, arrays))
        return self._placed[members.tobytes()]  # type: ignore[no-any-return]

    def at(
        self,
        given: Population,
        z: np.ndarray,
        members: np.ndarray,
        site: Site | None,
        density_alone: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """At z [draw or 1, point, effect, member or 1], in calls that all have one shape. With no
        site, the points are centred effects."""
        (count, points), results = (len(given.values), z.shape[1]), []
        function, width = self.quantity and self.quantity.function, self.width
        if self.is_costly:
            function, width = (None, width) if density_alone else (function, 1)
        runs, size = -(-points // width), self.lanes
        if len(members) < size / 2 and count * runs > 32:
            size = min(size, _FEW_LANES)
        if len(members) < size / 2 and count * runs > 3000:
            size = 1
        slots = min(2048 // size, 256) if self.is_costly and function else min(512 // size, 128)
        slot = np.arange(-(-count * runs // slots) * slots).reshape(-1, slots) % (count * runs)
        draw, point = (
            slot // runs,
            ((slot % runs)[..., None] * width + np.arange(width)) % points,
        )
        static = self.form, function
        for first in range(0, len(members), size):
            lanes = np.minimum(first + np.arange(size), len(members) - 1)
            (block, arrays), own = self._arrays(members[lanes]), z[..., lanes * (z.shape[-1] > 1)]
            part = site and Site._make([*(x[..., members[lanes]] for x in site[:3]), *site[3:]])
            part = _on_device(part) if len(slot) > 2 else part
            calls = [
                _at_points(
                    static,
                    Population(*(x[d] for x in given)),
                    own[d[:, None] * (len(z) > 1), p],
                    block,
                    part,
                    arrays,
                )
                for d, p in zip(draw, point, strict=True)
            ]
            results.append([np.concatenate(x)[: count * runs] for x in zip(*calls, strict=True)])
        log_density, quantity = (
            np.concatenate(x, -1).reshape(count, runs * width, *x[0].shape[2:-1], len(x) * size)[
                :, :points, ..., : len(members)
            ]
            for x in zip(*results, strict=True)
        )
        return np.where(np.isnan(log_density), -np.inf, log_density), quantity
