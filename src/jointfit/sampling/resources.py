"""How many threads a job may use, and whether it will fit in memory."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from jointfit.arrays.devices import available_threads
from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import at_risk
from jointfit.errors import InputError
from jointfit.quadrature.time import Rule
from jointfit.sampling.settings import Settings


@contextmanager
def bounded_threads(limit: int | None) -> Iterator[int]:
    """Yields the bound. XLA sizes its own pool once, when JAX first starts in a process."""
    threads, before = min(available_threads(), limit or 10**6), os.environ.get("PJRT_NPROC")
    if before is None and (limit or "JOINTFIT_THREADS" in os.environ):
        os.environ["PJRT_NPROC"] = str(threads)
        try:
            jax.devices()
        finally:
            del os.environ["PJRT_NPROC"]
    with threadpool_limits(threads):
        yield threads


def require_no_fork(executor: Executor | None) -> None:
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise InputError(
            "This executor forks its workers, and JAX hangs in a forked process. Give "
            'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")), or a '
            "ThreadPoolExecutor."
        )


def free_memory(on_accelerator: bool) -> float:
    if on_accelerator and (stats := jax.local_devices()[0].memory_stats()):
        return float(stats["bytes_limit"] - stats["bytes_in_use"])
    free = float(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's or a batch job's limit, where there is one
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        limit = int(Path(f"/sys/fs/cgroup{group}/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def require_memory(layout: Layout, rule: Rule, settings: Settings, whole_draws: int) -> None:
    """Estimate from one block's arrays what the rest of the fit will add."""
    frozen, n, placement = layout.frozen, len(layout.study), layout.blocks.placement
    form, some = frozen.form, Layout.of(frozen, layout.study.of(np.arange(n)[:: -(-n // 256)]))
    events = sum(x.nbytes for x in jax.tree.leaves(at_risk(some, rule))) * n / len(some.study)
    visits = sum(
        len(layout.study.markers[p.submodel].visits.time)
        * (len(p.parts) + len(marker.spec.leaves) + 3)
        for marker in frozen.markers
        for p in marker.predictors.values()
    )
    draws = settings.chains * (settings.draws or settings.max_draws)
    # The rule and a doubled one, each on the host and on the device; the states; what is kept.
    needed = 5 * events / placement.shards + 8 * (
        3 * visits
        + n * form.effects * (12 * settings.chains + 4 * form.scalars + 3 * whole_draws)
        + 10 * draws * form.population
        + 6 * min(draws, 8000) * (form.size - form.population)
    )
    if needed > (free := free_memory(placement.batched)):
        raise InputError(
            f"This fit needs about {needed / 1e9:.1f} GB more memory, and {free / 1e9:.1f} GB is "
            "free. Use fewer draws, chains or nodes, or a larger machine."
        )
