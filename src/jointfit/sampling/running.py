"""A run in progress: its kernel, its chains in their threads, its clock and its checkpoint."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import float64
from jointfit.quadrature.time import Rule
from jointfit.sampling import course as checkpoints
from jointfit.sampling import outcome
from jointfit.sampling.accuracy import Auditor, Paired
from jointfit.sampling.chain import Chain, Kept
from jointfit.sampling.course import Course, Learned
from jointfit.sampling.kernels.kernel import Kernel, Metric
from jointfit.sampling.progress import Progress
from jointfit.sampling.settings import Settings

T = TypeVar("T")
CHECKPOINT_SECONDS = 60.0


class Start(NamedTuple):
    """Before anything has been learned from draws."""

    new_kernel: Callable[[], Kernel]  # a large study could not spare the memory to keep one
    metric: Metric
    rule: Rule


class Run:
    start: Start
    kernel: Kernel
    course: Course

    def __init__(
        self,
        layout: Layout,
        settings: Settings,
        progress: Progress,
        pool: ThreadPoolExecutor,
        checkpoint: Path | None,
    ) -> None:
        self.layout, self.settings, self.progress, self.pool = layout, settings, progress, pool
        self.checkpoint, self.saved_at, self.auditor = checkpoint, time.monotonic(), Auditor(layout)
        self.seconds: dict[str, float] = {}

    def resumed(self) -> tuple[Course, Learned] | None:
        if self.checkpoint is None or not self.checkpoint.exists():
            return None
        return checkpoints.load(self.checkpoint, self._identity, self.settings.seed)

    @cached_property
    def _identity(self) -> dict[str, str]:
        return checkpoints.identity(self.layout, self.settings)

    def _learned(self) -> Learned:
        kernel = self.kernel
        is_single = getattr(kernel, "is_single", True)
        return Learned(kernel.site, kernel.coordinates.centres, kernel.whole_moves, is_single)

    def save(self, now: bool = False) -> None:
        due = now or time.monotonic() - self.saved_at >= CHECKPOINT_SECONDS
        if due and self.checkpoint is not None and jax.process_index() == 0:
            try:
                checkpoints.save(self.course, self._learned(), self._identity, self.checkpoint)
            except OSError as error:  # the draws in memory are worth more than their copy
                self.progress.say(f"No checkpoint could be written: {error.strerror}.")
            self.saved_at = time.monotonic()

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[part] = self.seconds.get(part, 0) + time.perf_counter() - start

    def on_chains(self, work: Callable[..., T], *arguments: Any) -> list[T]:
        def in_thread(group: list[Chain]) -> T:
            with float64():
                return work(group, self.kernel, self.course.tuning, *arguments, self.progress.tick)

        chains = self.course.chains
        groups = [chains] if self.kernel.placement.batched else [[chain] for chain in chains]
        futures: list[Future[T]] = []
        try:
            futures += (self.pool.submit(in_thread, group) for group in groups)
            return [future.result() for future in futures]
        except KeyboardInterrupt:
            self.progress.close()  # each chain stops after its current draws
            wait(futures)
            raise

    def discard(self, most_whole: int) -> None:
        for chain in self.course.chains:
            chain.kept = Kept(max(2, most_whole // len(self.course.chains)))

    def theta(self) -> np.ndarray:
        return np.asarray(
            self.course.tuning.metric.theta(outcome.common_draws(self.course.chains).x)
        )

    def paired(self, skipped: int = 0) -> Paired:
        most = 16 if self.layout.is_large else 48
        position, b = outcome.whole_draws(self.course.chains, most, skipped)
        theta = self.theta().reshape(-1, self.kernel.form.size)[position]
        return Paired(
            self.kernel.in_models_coordinates(theta), b, self.course.tuning.metric.cholesky
        )
