"""Warm up, sample until the draws can be trusted, and adapt again when they cannot."""

import importlib
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jointfit.catalog.backend import float64
from jointfit.data.study import Study
from jointfit.density.build import build_target
from jointfit.density.population import constrain
from jointfit.density.transport import Centring
from jointfit.design.blocks import EventData, Layout
from jointfit.design.design import Design
from jointfit.design.pilot import Pilot
from jointfit.design.placement import Placement
from jointfit.design.quadrature import Rule
from jointfit.errors import INTERRUPTED, InputError
from jointfit.sampling import course as checkpoints
from jointfit.sampling import outcome
from jointfit.sampling.accuracy import TOLERANCE, Auditor, Points
from jointfit.sampling.adaptation import renewed_metric
from jointfit.sampling.chain import Chain, Kept, adapt, draw
from jointfit.sampling.convergence import LEAST_ESS, Diagnostics
from jointfit.sampling.course import Course
from jointfit.sampling.hmc import HMC
from jointfit.sampling.kernel import Kernel, Metric, Tuning
from jointfit.sampling.metropolis import Metropolis
from jointfit.sampling.outcome import Sample
from jointfit.sampling.progress import Progress
from jointfit.sampling.recentring import carried_over, standard
from jointfit.sampling.resources import bounded_threads, require_memory
from jointfit.sampling.settings import Settings
from jointfit.sampling.start import (
    dispersed_start,
    mode_and_curvature,
    recentred,
    rough_metric,
    settled,
)

T = TypeVar("T")
MOST_ADAPTATIONS = 3
CHECKPOINT_SECONDS = 60.0
_FIRST_DRAWS = 500
_SETTLED_STAGES = (15, 30, 40, 30)  # of a warm-up that starts inside the posterior
_FEWEST_WORTH_KEEPING = 10
_STRONG_SELECTION = (
    "Survival to entry depends sharply on the random effects, so it needs a much finer integral "
    "and the fit will be slow. Check the marker's model, and any visits kept after the event."
)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during sampling, with what had been drawn."""

    def __init__(self, partial: Any) -> None:
        super().__init__()
        self.partial = partial


def sample(
    design: Design, study: Study, pilot: Pilot, settings: Settings, checkpoint: Path | None = None
) -> Sample:
    with float64(), bounded_threads(settings.threads) as threads:
        layout = Layout.for_fitting(design, study, Placement.available(len(study)))
        progress = Progress(settings.progress and jax.process_index() == 0)
        # Shards must meet in the same order, so their chains take turns.
        with ThreadPoolExecutor(
            1 if layout.form.placement.mesh else min(threads, settings.chains)
        ) as pool:
            try:
                if threads > 1:  # a second of importing can pass while XLA compiles
                    pool.submit(importlib.import_module, "arviz_stats.base")
                return _Run(
                    layout,
                    pilot.reordered(study, layout.order),
                    settings,
                    progress,
                    pool,
                    checkpoint,
                ).complete()
            finally:
                progress.close()


def _kernel_type(name: str) -> type[Kernel]:
    if name == "nuts":
        from jointfit.sampling.nuts import NUTS  # BlackJAX is slow to import

        return NUTS
    return HMC if name == "hmc" else Metropolis


class _Run:
    def __init__(
        self,
        layout: Layout,
        pilot: Pilot,
        settings: Settings,
        progress: Progress,
        pool: ThreadPoolExecutor,
        checkpoint: Path | None,
    ) -> None:
        self.layout, self.settings, self.progress, self.pool = layout, settings, progress, pool
        self.checkpoint, self.saved_at = checkpoint, time.monotonic()
        self.seconds: dict[str, float] = {}
        design, study, resumed = layout.design, layout.study, None
        if checkpoint is not None:
            self.identity = checkpoints.identity(
                design, study, settings, (layout.real.shape, layout.form.placement.batched)
            )
            resumed = (
                checkpoints.load(checkpoint, self.identity, settings.seed)
                if checkpoint.exists()
                else None
            )
        with self.timed("design"):
            rule = (
                resumed.rule
                if resumed
                else layout.initial_rule(settings.quadrature, settings.nodes)
            )
            require_memory(layout, rule, settings, outcome.room_for_whole_draws(layout))
            self.kernel = _kernel_type(settings.sampler)(layout, build_target(layout, pilot, rule))
            centring = resumed.centring if resumed else None
            if not resumed and layout.is_large and self.kernel.uses_gradients:
                centring = standard(self.kernel.z_shape)
            self.kernel = self.kernel.with_blocks(centring=centring)
            self.auditor, metric = Auditor(layout), rough_metric(design, study, pilot)
        with self.timed("compile"):
            progress.say("Compiling the model...")
            self.kernel.state_at(metric, np.zeros(design.form.size), np.zeros(self.kernel.z_shape))
        with self.timed("warm-up"):
            self.course = self.resume(resumed) if resumed else self.begin(metric, rule, centring)
        self.course.seconds = self.seconds

    def begin(self, metric: Metric, rule: Rule, centring: Centring | None) -> Course:
        seed = self.settings.seed
        if seed is None:
            if jax.process_count() > 1:
                raise InputError("Give every process the same seed.")
            seed = secrets.randbits(31)
        if self.kernel.uses_gradients:
            metric = mode_and_curvature(self.kernel, metric)
        shared, stages = np.random.default_rng(seed), list(self.kernel.stages)
        if centring is not None:
            self.kernel, metric, centring = settled(self.kernel, metric, centring, shared)
            stages = list(_SETTLED_STAGES)
        rngs = shared.spawn(self.settings.chains)
        chains = [Chain(dispersed_start(self.kernel, metric, rng), rng) for rng in rngs]
        tuning = Tuning(metric, self.kernel.initial_step)
        return Course(seed, rule, tuning, chains, stages, centring)

    def resume(self, course: Course) -> Course:
        state = course.chains[0].state
        again = self.kernel.state_at(course.tuning.metric, state.x, state.z)
        if not np.allclose(again.log_density, state.log_density, rtol=1e-9):
            raise InputError(
                f"The checkpoint {self.checkpoint} was made with other functions. Delete it to "
                "start again."
            )
        self.progress.say(f"Resuming from {self.checkpoint}.")
        for part, seconds in course.seconds.items():
            self.seconds[part] = self.seconds.get(part, 0) + seconds
        return course

    def save(self, now: bool = False) -> None:
        due = now or time.monotonic() - self.saved_at >= CHECKPOINT_SECONDS
        if due and self.checkpoint is not None and jax.process_index() == 0:
            try:
                checkpoints.save(self.course, self.identity, self.checkpoint)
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
        groups = [chains] if self.layout.form.placement.batched else [[chain] for chain in chains]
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
        centre, root = self.course.tuning.metric
        return np.asarray(centre + outcome.common_draws(self.course.chains).x @ root.T)

    def audit_points(self, most: int, skipped: int = 0) -> tuple[Rule, EventData, Points]:
        position, b = outcome.whole_draws(self.course.chains, most, skipped)
        theta = self.theta().reshape(-1, self.layout.form.size)[position]
        return (
            self.course.rule,
            self.kernel.target.blocks.events,
            Points(theta, b, self.course.tuning.metric.root),
        )

    def learn_from_draws(self, refine: bool) -> None:
        """Renew the metric and perhaps the rule, and carry the chains over to them."""
        course, old = self.course, self.course.tuning.metric
        skipped = course.chains[0].kept.count // 10
        x, of_x = (
            part[:, skipped:].reshape(-1, len(old.centre))
            for part in outcome.common_draws(course.chains)[:2]
        )
        metric, reach = renewed_metric(old, x, of_x if self.kernel.uses_gradients else None)
        if (
            refine
            and self.settings.nodes is None
            and (rule := self.auditor.refine(*self.audit_points(40, skipped))) != course.rule
        ):
            if rule.entry_level > max(course.rule.entry_level, 2):
                self.progress.say(_STRONG_SELECTION)
            course.rule = rule
            self.kernel = self.kernel.with_blocks(events=self.layout.events(rule))
        if (before := course.centring) is not None:
            self.kernel, course.centring = recentred(self.kernel, metric, before)
            # This posterior is so nearly normal that much of the reach is the noise in a
            # largest eigenvalue, and paths that are too long stop the tails from mixing.
            reach = max(1.0, reach / (1 + 0.7 * (x.shape[1] / len(x)) ** 0.5))
        for chain in course.chains:
            theta, z = old.centre + old.root @ np.asarray(chain.state.x), chain.state.z
            if before is not None and course.centring is not None:
                z = carried_over(np.asarray(z), before, course.centring)
            chain.state = self.kernel.state_at(metric, metric.whiten(theta), z)
        course.tuning = Tuning(metric, course.tuning.step, reach)

    def warm_up(self) -> None:
        course, count = self.course, len(self.course.chains)
        self.progress.begin(
            "Warm-up", sum(course.stages) * count, sum(course.stages[: course.stage]) * count
        )
        target = self.kernel.acceptance_target(course.caution)
        while course.stage < len(course.stages):
            self.discard(40)
            self.save()
            steps = self.on_chains(adapt, target, course.stages[course.stage])
            course.tuning = course.tuning._replace(step=np.exp(np.median(np.log(steps), 0)))
            if 0 < course.stage < len(course.stages) - 1:
                self.learn_from_draws(refine=course.stage == len(course.stages) - 2)
            course.stage += 1

    def keep_draws(self, may_adapt: bool) -> str | None:
        """Draw until converged or at the cap. Returns the reason to adapt again, if any."""
        settings, course, count = self.settings, self.course, len(self.course.chains)
        # Divergences are looked for, and a checkpoint may be written, after each round.
        round_length = max(5 * self.kernel.batch, 25)
        if not course.goal:
            course.goal, course.until = settings.draws or min(_FIRST_DRAWS, settings.max_draws), 0
            self.discard(outcome.room_for_whole_draws(self.layout))
        while True:
            self.progress.begin(
                "Sampling", course.goal * count, sum(chain.kept.count for chain in course.chains)
            )
            while True:
                self.on_chains(draw, course.until)
                diverged = sum(
                    part.diverging.sum() for chain in course.chains for part in chain.kept.parts
                )
                if may_adapt and diverged:
                    course.caution += 1
                    return f"{diverged} divergent transition(s)"
                if course.until == course.goal:
                    break
                course.until = min(course.until + round_length, course.goal)
                self.save()
            self.diagnose()
            goal = course.goal
            if settings.draws or self.diagnostics.converged or goal >= settings.max_draws:
                break
            needed = goal * 1.2 * LEAST_ESS / max(self.diagnostics.least_ess.min(), 1)
            if (
                may_adapt
                and needed > settings.max_draws / 2
                and goal >= 2 * _FIRST_DRAWS
                and "slow mixing" not in course.adaptations
            ):
                return "slow mixing"
            course.goal = min(int(np.clip(needed, 1.5 * goal, 3 * goal)), settings.max_draws)
        self.error, better = self.auditor.assess(*self.audit_points(100))
        if may_adapt and settings.nodes is None and better != course.rule:
            return f"a quadrature error of {max(self.error):.3f}"
        return None

    def diagnose(self) -> None:
        self.values = constrain(self.layout.form, self.auditor.coordinates, self.theta()).values
        self.diagnostics = Diagnostics.of(self.values)

    def complete(self) -> Sample:
        course = self.course
        while True:
            with self.timed("warm-up"):
                self.warm_up()
            try:
                with self.timed("sampling"):
                    reason = self.keep_draws(may_adapt=len(course.adaptations) < MOST_ADAPTATIONS)
            except KeyboardInterrupt:
                if (
                    min(chain.kept.count for chain in course.chains) < _FEWEST_WORTH_KEEPING
                    or not course.until
                ):
                    raise
                self.save(now=True)
                self.diagnose()
                self.error = self.auditor.assess(*self.audit_points(100))[0]
                raise Interrupted(self.result([INTERRUPTED])) from None
            if reason is None:
                return self.result([])
            self.progress.say(f"Adapting again, after {reason}.")
            course.adaptations.append(reason)
            with self.timed("warm-up"):
                self.learn_from_draws(refine=True)
            last = self.kernel.stages[-1]
            course.stages, course.stage, course.goal = [last, 2 * last], 0, 0

    def result(self, faults: list[str]) -> Sample:
        course, draws = self.course, outcome.common_draws(self.course.chains)
        if draws.diverging.any():
            faults.append(f"{draws.diverging.sum()} transition(s) diverged")
        if not self.error.within():
            faults.append(f"the quadrature's error is {max(self.error):.3g}, over {TOLERANCE}")
        record = {
            "faults": faults,
            "settings": asdict(self.settings) | {"seed": course.seed},
            "rule": asdict(course.rule),
            "quadrature_error": self.error._asdict(),
            "adaptations": course.adaptations,
            "step_size": course.tuning.step.tolist(),
            "seconds": self.seconds,
            "devices": f"{self.layout.form.placement.shards} {jax.devices()[0].device_kind}",
        }
        stats = outcome.statistics(draws, self.kernel.uses_gradients)
        return Sample(
            self.values,
            stats,
            outcome.effects_of(course.chains, self.layout),
            self.diagnostics,
            record,
        )
