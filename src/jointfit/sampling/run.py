"""Warm up, sample until the draws can be trusted, and adapt again when they cannot."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import jax
import numpy as np

from jointfit.arrays.devices import Placement
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import float64
from jointfit.data.study import Study
from jointfit.errors import INTERRUPTED, InputError
from jointfit.learning.pilot import Pilot
from jointfit.sampling import modes, outcome
from jointfit.sampling.accuracy import TOLERANCE, Error
from jointfit.sampling.convergence import MOST_SUBJECT_R_HAT, Diagnostics
from jointfit.sampling.course import Course
from jointfit.sampling.kernels.hmc import HMC
from jointfit.sampling.kernels.kernel import Kernel
from jointfit.sampling.kernels.metropolis import Metropolis
from jointfit.sampling.progress import Progress
from jointfit.sampling.resources import bounded_threads, require_memory
from jointfit.sampling.running import Run, Start
from jointfit.sampling.sample import Interrupted, Sample
from jointfit.sampling.settings import Settings
from jointfit.sampling.start import rough_metric, rough_values
from jointfit.sampling.stopping import SLOW, keep_draws, kept_values
from jointfit.sampling.target import build_target
from jointfit.sampling.warm_up import begin, learn_from_draws, use_rule, warm_up
from jointfit.structure.model import FrozenModel

MOST_ADAPTATIONS = 3
_FEWEST_WORTH_KEEPING = 10


def sample(
    frozen: FrozenModel,
    study: Study,
    pilot: Pilot,
    settings: Settings,
    checkpoint: Path | None = None,
    planned: int = 0,
) -> Sample:
    with float64(), bounded_threads(settings.threads) as threads:
        placement = Placement.available(len(study))
        layout = Layout.for_fitting(frozen, study, placement, planned)
        progress = Progress(settings.progress and jax.process_index() == 0)
        # Shards must meet in the same order, so their chains take turns.
        with ThreadPoolExecutor(1 if placement.mesh else min(threads, settings.chains)) as pool:
            try:
                run = Run(layout, settings, progress, pool, checkpoint)
                _prepare(run, rough_values(frozen, study, pilot))
                return _complete(run)
            finally:
                progress.close()


def _kernel_type(name: str) -> type[Kernel]:
    if name == "nuts":
        from jointfit.sampling.kernels.nuts import NUTS  # BlackJAX is slow to import

        return NUTS
    return HMC if name == "hmc" else Metropolis


def _prepare(run: Run, values: np.ndarray) -> None:
    layout, settings, (resumed, learned) = run.layout, run.settings, run.resumed() or (None, None)
    first = layout.initial_rule(settings.quadrature, settings.nodes)
    metric = rough_metric(layout.frozen, layout.study, values)

    def new_kernel() -> Kernel:
        return _kernel_type(settings.sampler)(layout, build_target(layout, first, values))

    with run.timed("arrays"):
        room = outcome.room_for_whole_draws(layout)
        require_memory(layout, resumed.rule if resumed else first, settings, room)
        run.kernel, run.start = new_kernel(), Start(new_kernel, metric, first)
        if resumed and learned:
            run.course = resumed
            use_rule(run, resumed.rule, anew=resumed.rule != first)
            run.kernel = run.kernel.with_target(site=learned.site).with_moves(learned.moves)
            run.kernel = run.kernel.with_centres(learned.centres)
            if isinstance(run.kernel, HMC) and not learned.is_single:
                run.kernel = run.kernel.in_double_precision()
    with run.timed("compile"):
        run.progress.say("Compiling the model...")
        if resumed and resumed.two_sided:
            modes.restore(run)
        run.kernel.state_at(metric, np.zeros(len(values)), np.zeros(run.kernel.z_shape))
    with run.timed("warm-up"):
        run.course = (
            _verified(run, resumed) if resumed else begin(run, metric, first, settings.seed)
        )
    run.course.seconds = run.seconds


def _verified(run: Run, course: Course) -> Course:
    state = course.chains[0].state
    again = run.kernel.state_at(course.tuning.metric, state.x, state.z)
    if not np.allclose(again.log_density, state.log_density, rtol=1e-9):
        raise InputError(
            f"The checkpoint {run.checkpoint} was made with other functions. Delete it to start "
            "again."
        )
    run.progress.say(f"Resuming from {run.checkpoint}.")
    for part, seconds in course.seconds.items():
        run.seconds[part] = run.seconds.get(part, 0) + seconds
    return course


def _complete(run: Run) -> Sample:
    course = run.course
    while True:
        with run.timed("warm-up"):
            warm_up(run)
            if not course.goal:
                modes.search(run)
        may_adapt = len(course.adaptations) < MOST_ADAPTATIONS
        try:
            with run.timed("sampling"):
                if (reason := keep_draws(run, may_adapt)) is None:
                    if modes.search(run):  # the kept draws may show what warm-up's few did not
                        continue
                    error, better = run.auditor.assess(course.rule, run.paired())
                    if not may_adapt or run.settings.nodes or better == course.rule:
                        return _result(run, error, [])
                    reason = f"a quadrature error of {max(error):.3f}"
        except KeyboardInterrupt:
            if min(c.kept.count for c in course.chains) < _FEWEST_WORTH_KEEPING or not course.until:
                raise
            run.save(now=True)
            error = run.auditor.assess(course.rule, run.paired())[0]
            raise Interrupted(_result(run, error, [INTERRUPTED])) from None
        run.progress.say(f"Adapting again, after {reason}.")
        course.adaptations.append(reason)
        with run.timed("warm-up"):
            _adapt_again(run, reason)


def _adapt_again(run: Run, reason: str) -> None:
    course, kernel = run.course, run.kernel
    course.goal = 0
    if modes.search(run):
        return
    if course.two_sided:
        modes.adapt_again(run)
    else:
        if reason == SLOW and kernel.holds_z:
            run.kernel = kernel.moving_z()
        learn_from_draws(run, refine=True)
        course.stages, course.stage = [kernel.stages[-1], 2 * kernel.stages[-1]], 0


def _result(run: Run, error: Error, faults: list[str]) -> Sample:
    course, draws, values = run.course, outcome.common_draws(run.course.chains), kept_values(run)
    if draws.diverging.any():
        faults.append(f"{draws.diverging.sum()} transition(s) diverged")
    if not error.within():
        faults.append(f"the quadrature's error is {max(error):.3g}, over {TOLERANCE}")
    faults += modes.faults(run)
    r_hat = outcome.subjects_r_hat(course.chains, run.layout)
    if not r_hat.max(initial=1) <= MOST_SUBJECT_R_HAT:
        faults.append(
            f"the chains disagree on the random effects of {(r_hat > MOST_SUBJECT_R_HAT).sum()} "
            f"subject(s), with R-hat up to {r_hat.max():.2f}"
        )
    record = {
        "subjects_r_hat": r_hat.max(initial=1),
        "faults": faults,
        "settings": asdict(run.settings) | {"seed": course.seed},
        "rule": asdict(course.rule),
        "quadrature_error": error._asdict(),
        "adaptations": course.adaptations,
        "bimodal_parameter": course.two_sided,
        "step_size": course.tuning.step.tolist(),
        "seconds": run.seconds,
        "devices": f"{run.kernel.placement.shards} {jax.devices()[0].device_kind}",
    }
    stats = outcome.statistics(draws, run.kernel.uses_gradients)
    effects = outcome.effects_of(course.chains, run.layout)
    return Sample(values, stats, effects, Diagnostics.of(values), record)
