"""Where the blocks of subjects live, and how a function is run over them.

Given the parameters, subjects are independent, so each block can be computed apart. A CPU takes
them in turn, and an accelerator all at once. With several devices or processes, each holds a
*shard*: an equal run of the blocks. The *mesh* is JAX's list of those devices.
"""

import contextvars
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jointfit.errors import InputError

T = TypeVar("T")
_BY_BLOCK = PartitionSpec("blocks")
# With fewer subjects, several accelerators in one process spend more on messages than they save.
_WORTH_SHARDING = 50_000
# For each thread at a time: enough to even out their lengths, and few results to hold in memory.
_JOBS_PER_THREAD = 8
_occupied: list[None] = []  # an entry for each core. Appending is safe from any thread.


@dataclass(frozen=True)
class Placement:
    # An accelerator wants all blocks and all chains at once; a CPU wants what fits its cache.
    batched: bool = False
    mesh: Mesh | None = None

    @classmethod
    def available(cls, subjects: int) -> "Placement":
        batched = jax.default_backend() != "cpu"
        sharded = jax.process_count() > 1 or (
            batched and jax.device_count() > 1 and subjects >= _WORTH_SHARDING
        )
        return cls(batched, Mesh(np.array(jax.devices()), ("blocks",)) if sharded else None)

    @property
    def shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def own_blocks(self, count: int) -> list[int]:
        """Those that this process holds."""
        if self.mesh is None:
            return list(range(count))
        processes = [device.process_index for device in self.mesh.devices]
        owners = np.repeat(processes, count // self.shards)
        return list(np.flatnonzero(owners == jax.process_index()))

    def put(self, blocks: T) -> T:
        """Move arrays whose first axis is the block to the devices that hold those blocks."""
        if self.mesh is None:
            return jax.device_put(blocks)  # type: ignore[no-any-return]
        sharding = NamedSharding(self.mesh, _BY_BLOCK)

        def share(x: Any) -> Any:
            if isinstance(x, jax.Array):
                return x
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        return jax.tree.map(share, blocks)  # type: ignore[no-any-return]

    def map(self, function: Callable[[Any], Any], blocks: Any) -> Any:
        """`function` of each block, stacked."""

        def local(blocks: Any) -> Any:
            if len(jax.tree.leaves(blocks)[0]) == 1:  # a single block needs no loop
                only = jax.tree.map(lambda x: x[0], blocks)
                return jax.tree.map(lambda x: x[None], function(only))
            return jax.vmap(function)(blocks) if self.batched else jax.lax.map(function, blocks)

        if self.mesh is None:
            return local(blocks)
        return jax.shard_map(
            local, mesh=self.mesh, in_specs=_BY_BLOCK, out_specs=_BY_BLOCK, check_vma=False
        )(blocks)

    def everywhere(self, results: T) -> T:
        """Give every process the whole of some results, so that all take the same decisions."""
        if self.mesh is None:
            return results
        return jax.lax.with_sharding_constraint(results, NamedSharding(self.mesh, PartitionSpec()))  # type: ignore[no-any-return]


_most_threads = contextvars.ContextVar("most_threads", default=sys.maxsize)


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    before = _most_threads.set(count)
    try:
        yield
    finally:
        _most_threads.reset(before)


def available_threads() -> int:
    """The cores that this process may run on, or the user's bound if that is fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("JOINTFIT_THREADS", "")
    if limit and not (limit.isdecimal() and int(limit) > 0):
        raise InputError(f"JOINTFIT_THREADS must be a whole number from 1; it is '{limit}'.")
    cores = min(cores or 1, _most_threads.get())
    return min(cores, int(limit)) if limit else cores


@contextmanager
def occupying_a_core() -> Iterator[None]:
    """Mark one of several long tasks that run side by side. It is also a decorator."""
    _occupied.append(None)
    try:
        yield
    finally:
        _occupied.pop()


def in_threads(
    work: Callable[[Any], T], jobs: Sequence[Any], most: int | None = None
) -> Iterator[T]:
    """The results in order, with few of them waiting to be read, from at `most` so many threads.

    While every core is occupied, the caller does the jobs itself. More threads would only quarrel
    over Python's lock, which made a report a third slower.
    """
    done = 0
    while done < len(jobs) and len(_occupied) >= available_threads():
        yield work(jobs[done])
        done += 1
    jobs = jobs[done:]
    threads = min(available_threads(), most or len(jobs), len(jobs))
    if threads < 2:
        yield from map(work, jobs)
        return
    context = contextvars.copy_context()  # which knows whether the caller has been abandoned
    at_a_time = _JOBS_PER_THREAD * threads
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(jobs), at_a_time):
            some = jobs[first : first + at_a_time]
            yield from pool.map(lambda job: context.copy().run(work, job), some)
