"""Equal blocks of subjects, with the subject axis last.

Arrays have a leading axis over blocks. Ragged things (visits, panels, events) are packed in tiles
[slot, row], each row belonging to one subject.
"""

from collections.abc import Callable
from math import ceil
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jointfit.arrays.devices import Placement
from jointfit.catalog.backend import Array, namespace
from jointfit.data.study import unrolled

T = TypeVar("T")
BLOCK_SIZE = 1024


class Tiles(NamedTuple):
    item: np.ndarray  # [block, slot, row], -1 for padding
    owner: np.ndarray | None  # [block, row]; None when each subject has one row

    def owner_in(self, block: int) -> np.ndarray | None:
        return None if self.owner is None else self.owner[block]


class Blocks:
    def __init__(
        self,
        subjects: int,
        size: int | None = None,
        dense: bool = False,
        placement: Placement | None = None,
    ) -> None:
        """`dense` gives every subject one row of a standard length, so that few shapes occur."""
        self.subjects, self.dense, self.placement = subjects, dense, placement or Placement()
        n, shards = subjects, self.placement.shards
        self.size = size or 8 * ceil(n / (shards * ceil(n / BLOCK_SIZE / shards)) / 8)
        self.count = shards * ceil(n / self.size / shards)
        position = np.arange(self.count * self.size).reshape(self.count, self.size)
        self.subject, self.real = np.minimum(position, n - 1), position < n

    def pack(self, values: np.ndarray) -> np.ndarray:
        """[..., subject] to [block, ..., subject], with zeros for padding."""
        return np.moveaxis(
            np.where(self.real, values[..., self.subject], np.zeros((), values.dtype)), -2, 0
        )

    def unpack(self, values: Array) -> np.ndarray:
        """[block, ..., subject] to [..., subject]."""
        values = np.moveaxis(np.asarray(values), 0, -2)
        return values.reshape(*values.shape[:-2], self.count * self.size)[..., : self.subjects]

    def stack(self, build: Callable[[int], T]) -> T:
        """Build each block's arrays, and stack them without holding two copies.

        Another process's blocks stay untouched zeros, which take no memory.
        """
        stacked: Any = None
        for k in self.placement.own_blocks(self.count):
            block = build(k)
            if stacked is None:
                stacked = jax.tree.map(lambda x: np.zeros((self.count, *x.shape), x.dtype), block)
            for whole, part in zip(jax.tree.leaves(stacked), jax.tree.leaves(block), strict=True):
                whole[k] = part
        return stacked  # type: ignore[no-any-return]

    def tiles(self, subject: np.ndarray, row_cost: float, slots: int = 1) -> Tiles:
        """Pack items that are sorted by subject. A row costs `row_cost` slots to gather, and a
        dense one has at least `slots`."""
        counts = np.bincount(subject, minlength=self.count * self.size)
        _, rank = unrolled(counts)
        block, longest = subject // self.size, max(int(counts.max()), 1)

        def rows_of(width: int) -> np.ndarray:
            return -(-counts.reshape(self.count, self.size) // width)

        # In a large block, it may pay to leave out the subjects who have no item.
        widths = [
            w for w in (1, 2, 4, 8, 16, 32) if w < longest + (row_cost < 1 and self.size > 512)
        ]
        costs = {w: rows_of(w).sum(1).max() * (w + row_cost) for w in widths}
        if self.dense or not costs or self.size * longest <= min(costs.values()):
            if self.dense and slots > 1:
                longest = max(slots, 1 << (longest - 1).bit_length())
            item = np.full((self.count, longest, self.size), -1)
            item[block, rank, subject % self.size] = np.arange(len(subject))
            return Tiles(item, None)
        width = min(costs, key=costs.__getitem__)
        rows = rows_of(width)
        row = (np.cumsum(rows, 1) - rows).ravel()[subject] + rank // width
        item = np.full((self.count, width, _rounded(int(rows.sum(1).max()))), -1)
        owner = np.full((self.count, item.shape[2]), self.size - 1)
        item[block, rank % width, row], owner[block, row] = (
            np.arange(len(subject)),
            subject % self.size,
        )
        return Tiles(item, owner)

    def in_rows(self, tiles: Tiles, block: int) -> np.ndarray:
        """The subject of each row."""
        return (
            self.subject[block] if tiles.owner is None else self.subject[block][tiles.owner[block]]
        )


def _rounded(rows: int) -> int:
    """A few standard sizes, so that similar studies share compiled code."""
    step = max(8, 2 ** (rows.bit_length() - 4))
    return step * ceil(max(rows, 1) / step)


def per_row(values: Array, owner: Array | None) -> Array:
    """From [..., subject] to [..., row] of tiles."""
    if owner is None or values.shape[-1] == 1:
        return values
    return namespace(values, owner).take(values, owner, axis=-1, mode="clip")


def per_subject(values: Array, owner: Array | None, subjects: int) -> Array:
    """Sums over each subject's tiles, from [slot, row]."""
    sums = values.sum(0)
    if owner is None:
        return sums
    if namespace(sums, owner) is np:
        return np.bincount(owner, sums, subjects)
    return jax.ops.segment_sum(
        sums, owner, subjects, indices_are_sorted=True, mode="promise_in_bounds"
    )
