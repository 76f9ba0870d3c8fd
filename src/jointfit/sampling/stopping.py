"""Keep draws until they can be trusted, or until it is clear that they cannot."""

import numpy as np

from jointfit.sampling import outcome
from jointfit.sampling.chain import draw
from jointfit.sampling.convergence import LEAST_ESS, MOST_SUBJECT_R_HAT, Diagnostics
from jointfit.sampling.running import Run

_FIRST_DRAWS = 500
SLOW = "slow mixing"


def kept_values(run: Run) -> np.ndarray:
    return run.kernel.values(run.theta())


def keep_draws(run: Run, may_adapt: bool) -> str | None:
    """Draw until converged or at the cap. Returns the reason to adapt again, if any."""
    settings, course = run.settings, run.course
    if not course.goal:
        course.goal, course.until = settings.draws or min(_FIRST_DRAWS, settings.max_draws), 0
        run.discard(outcome.room_for_whole_draws(run.layout))
    while True:
        if diverged := _reach_goal(run, may_adapt):
            course.caution += 1
            return f"{diverged} divergent transition(s)"
        goal = course.goal
        if settings.draws or goal >= settings.max_draws:
            return None
        diagnostics = Diagnostics.of(kept_values(run))
        mixed = outcome.subjects_r_hat(course.chains, run.layout).max() <= MOST_SUBJECT_R_HAT
        if diagnostics.converged and mixed:
            return None
        needed = goal * 1.2 * LEAST_ESS / max(diagnostics.least_ess.min(), 1)
        slow = needed > settings.max_draws / 2 and goal >= 2 * _FIRST_DRAWS
        slow |= run.kernel.holds_z and needed > 5 * _FIRST_DRAWS
        if may_adapt and slow and SLOW not in course.adaptations and not course.two_sided:
            return SLOW
        course.goal = min(int(np.clip(needed, 1.5 * goal, 3 * goal)), settings.max_draws)


def _reach_goal(run: Run, stop_at_divergence: bool) -> int:
    """Divergences are looked for, and a checkpoint may be written, after each round."""
    course = run.course
    left = sum(course.goal - chain.kept.count for chain in course.chains)
    run.progress.begin("Sampling", left, share=0.98 if run.settings.draws else 0.75)
    while True:
        run.on_chains(draw, course.until)
        diverged = sum(part.diverging.sum() for chain in course.chains for part in chain.kept.parts)
        if stop_at_divergence and diverged:
            return int(diverged)
        if course.until == course.goal:
            return 0
        course.until = min(course.until + max(5 * run.kernel.batch, 25), course.goal)
        run.save()
