"""The search for a second mode, in which an association has the other sign.

A term that the markers barely measure acts as a frailty, whose sign the events cannot tell. No
path crosses the valley at zero often enough to weigh the two sides, so each is warmed up alone.
"""

from copy import copy

import numpy as np

from jointfit.sampling.adaptation import from_draws
from jointfit.sampling.chain import draw
from jointfit.sampling.kernels.hmc import HMC
from jointfit.sampling.kernels.jumps import Jumping, Mode
from jointfit.sampling.kernels.kernel import Metric, Tuning
from jointfit.sampling.running import Run
from jointfit.sampling.warm_up import begin, use_rule, warm_up

_FRAILTY = 3.0  # an association's SD, in units of what it would be if its term were known
_APART = 2.0  # SDs between a mode and zero
_STAGES = [20, 30, 40, 60, 30]
_SHAPE_DRAWS = 150
_NEGLIGIBLE = 1e-3
_SHORTER = 0.75  # steps, for the far tail, where the hazard is steepest


def search(run: Run) -> bool:
    """Look once, if the draws give cause. Returns whether the run now jumps between modes."""
    course = run.course
    if not course.searched and (position := _suspect(run)) is not None:
        course.searched, sign = True, 1 if np.median(run.theta()[..., position]) < 0 else -1
        if jump_between_modes(run, position, sign):
            course.valley = [position, sign]
            term = run.layout.frozen.parameters[position].term
            run.progress.say(f"{term} has a mode on each side of zero. Sampling both.")
    return bool(course.valley)


def _suspect(run: Run) -> int | None:
    """The position of the association that is most like a frailty, if any is."""
    if run.layout.is_large or run.kernel.form.centres or not isinstance(run.kernel, HMC):
        return None
    size = abs(run.theta()).reshape(-1, run.kernel.form.size)
    doubt = size.std(0) / np.diag(run.start.metric.cholesky)
    signed = [p.kind == "association" and not p.positive for p in run.layout.frozen.parameters]
    doubt *= np.array(signed) & (size.mean(0) > _APART * size.std(0))
    return int(doubt.argmax()) if doubt.max() > _FRAILTY else None


def _on_one_side(run: Run, position: int, sign: int) -> Run | None:
    """Warmed up, unless it has no mode. It depends on the seed alone, so no checkpoint holds it."""
    own, (kernel, metric, rule) = copy(run), run.start
    own.kernel, own.checkpoint = kernel, None
    course = own.course = begin(own, metric, rule, run.course.seed)
    metric, side = course.tuning.metric, sign * np.eye(len(metric.centre))[position]
    course.tuning, course.stages, course.caution = course.tuning._replace(side=side), _STAGES, 1
    across, least = side @ metric.cholesky, run.start.metric.cholesky[position, position]
    for chain in course.chains:
        short = max(least - side @ metric.theta(chain.state.x), 0)
        x = chain.state.x + short * across / (across @ across)
        chain.state = own.kernel.state_at(metric, x, chain.state.z)
    warm_up(own)
    found = own.theta() @ side
    return own if found.mean() > _APART * max(found.std(), least) else None


def _mode(own: Run) -> Mode:
    own.discard(8)
    own.on_chains(draw, _SHAPE_DRAWS)
    tuning, theta = own.course.tuning, own.theta().reshape(-1, own.kernel.form.size)
    root = tuning.metric.cholesky @ from_draws(tuning.metric.whiten(theta), len(theta) / 2)
    return Mode(own.kernel, tuning, Metric(theta.mean(0), np.linalg.cholesky(root @ root.T)))


def _gain(run: Run, own: Mode, other: Mode) -> float:
    """The usual log ratio of a jump."""
    rng, theta = np.random.default_rng(run.course.seed), run.theta()[:, ::25]
    gains = [
        other.particles(own.image(one, other), rng).log_density
        - own.particles(one, rng).log_density
        for one in np.concatenate(theta)
    ]
    return float(np.median(gains))


def jump_between_modes(run: Run, position: int, sign: int, resumed: bool = False) -> bool:
    """Returns whether there are two. `sign` is of the side that has been seen less."""
    sides = []
    for each in (sign, -sign):
        if (side := _on_one_side(run, position, each)) is None:
            return False
        sides.append(side)
    modes = [_mode(side) for side in sides]
    log_odds = (_gain(sides[1], *modes[::-1]) - _gain(sides[0], *modes)) / 2
    if log_odds < 0:
        sides.reverse()
        modes.reverse()
    # Most jumps to a light mode would be refused, so fewer are tried.
    odds = np.exp(-min(abs(log_odds), 30))
    heavy, course = modes[0]._replace(leaving=min(1, 2 * odds)), run.course
    run.kernel = Jumping(heavy, modes[1])
    rules = [side.course.rule for side in (run, *sides)]
    use_rule(run, max(rules, key=lambda rule: (rule.nodes, rule.entry_level)), anew=True)
    if not resumed:
        metric = heavy.tuning.metric
        course.tuning = Tuning(metric, _SHORTER * heavy.tuning.step)
        for k, chain in enumerate(course.chains):
            # One starts in the light mode, so that R-hat shows it if the jumps fail.
            own = sides[int(k == 0 and odds > _NEGLIGIBLE)].course
            x = metric.whiten(own.tuning.metric.theta(own.chains[k].state.x))
            chain.state = run.kernel.state_at(metric, x, own.chains[k].state.z)
        run.discard(8)
        run.on_chains(draw, _STAGES[-1])
    return True


def adapt_again(run: Run) -> None:
    """Each mode keeps its metric and sites. The steps shorten, and the rule may grow finer."""
    course = run.course
    if run.settings.nodes is None:
        use_rule(run, run.auditor.good_rule(course.rule, run.paired()))
    course.tuning = course.tuning._replace(step=_SHORTER * course.tuning.step)
    for chain in course.chains:
        chain.state = run.kernel.state_at(course.tuning.metric, chain.state.x, chain.state.z)
