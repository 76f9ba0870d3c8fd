"""Warm-up: the step size, the metric, the subjects' sites and the quadrature rule."""

import secrets

import jax
import numpy as np

from jointfit.arrays.spans import at_risk
from jointfit.errors import InputError
from jointfit.likelihood.entry import entry_arrays
from jointfit.likelihood.population import recoded
from jointfit.quadrature.time import Rule
from jointfit.sampling import outcome
from jointfit.sampling.adaptation import from_curvature, from_draws
from jointfit.sampling.centring import z_of
from jointfit.sampling.chain import Chain, adapt
from jointfit.sampling.course import Course
from jointfit.sampling.kernels.kernel import Metric, Tuning
from jointfit.sampling.recentring import recentred
from jointfit.sampling.running import Run
from jointfit.sampling.start import curvature, dispersed_start, settled

_SETTLED_STAGES = (10, 25, 25, 20)  # of a warm-up that starts inside the posterior
_STRONG_SELECTION = (
    "Survival to entry depends sharply on the random effects, so it needs a much finer integral "
    "and the fit will be slow. Check the marker's model, and any visits kept after the event."
)


def begin(run: Run, metric: Metric, rule: Rule, seed: int | None) -> Course:
    if seed is None:
        if jax.process_count() > 1:
            raise InputError("Give every process the same seed.")
        seed = secrets.randbits(31)
    shared = np.random.default_rng(seed)
    run.kernel, metric = settled(run.kernel, metric, shared)
    inside = (
        run.layout.is_large and run.kernel.uses_gradients and not run.layout.frozen.is_nonlinear
    )
    stages = list(_SETTLED_STAGES if inside else run.kernel.stages)
    chains = [
        Chain(dispersed_start(run.kernel, metric, rng), rng)
        for rng in shared.spawn(run.settings.chains)
    ]
    return Course(seed, rule, Tuning(metric, run.kernel.initial_step), chains, stages)


def warm_up(run: Run, until: int | None = None) -> None:
    """Go through the stages that are left, or through those before `until`."""
    course = run.course
    stages = course.stages[:until]
    run.progress.begin("Warm-up", sum(stages[course.stage :]) * len(course.chains), share=0.3)
    target = run.kernel.acceptance_target(course.caution)
    while course.stage < len(stages):
        run.discard(40)
        run.save()
        steps = run.on_chains(adapt, target, course.stages[course.stage])
        course.tuning = course.tuning._replace(step=np.exp(np.median(np.log(steps), 0)))
        if 0 < course.stage < len(course.stages) - 1:
            learn_from_draws(run, refine=course.stage == len(course.stages) - 2)
        course.stage += 1


def learn_from_draws(run: Run, refine: bool) -> None:
    """Renew the metric, the sites and perhaps the rule, and carry the chains over to them."""
    course, old = run.course, run.course.tuning.metric
    skipped = course.chains[0].kept.count // 10
    x, grad_x = (
        part[:, skipped:].reshape(-1, len(old.centre))
        for part in outcome.common_draws(course.chains)[:2]
    )
    if refine and run.settings.nodes is None:
        use_rule(run, run.auditor.good_rule(course.rule, run.paired(skipped)))
    mean, own = x.mean(0) @ old.axes.T @ old.axes, np.s_[:, : len(old.cholesky)]
    metric, before = old._replace(centre=old.theta(mean)), run.kernel.coordinates
    kernel = run.kernel = recentred(run.kernel, metric, 3)
    points = []
    for state in (chain.state for chain in course.chains):
        theta = recoded(kernel.form, before, kernel.coordinates, old.theta(np.asarray(state.x)))
        points.append((here := metric.whiten(theta), z_of(kernel, metric, here, state.b)))
    if kernel.uses_gradients:
        hessians = run.pool.map(lambda point: curvature(kernel, metric, *point), points[:4])
        factor, reach = from_curvature(
            x[own], grad_x[own], np.mean(list(hessians), 0), kernel.holds_z
        )
    else:
        factor, reach = from_draws(x), 1.0
    new = metric._replace(cholesky=old.cholesky @ factor)
    for chain, (here, z) in zip(course.chains, points, strict=True):
        chain.state = kernel.state_at(new, new.whiten(metric.theta(here)), z)
    course.tuning = course.tuning._replace(metric=new, reach=reach)


def use_rule(run: Run, rule: Rule, anew: bool = False) -> None:
    if anew or rule != run.course.rule:
        if rule.entry_level > max(run.course.rule.entry_level, 2):
            run.progress.say(_STRONG_SELECTION)
        run.course.rule, blocks = (
            rule,
            run.kernel.target.blocks._replace(risks=at_risk(run.layout, rule)),
        )
        run.kernel = run.kernel.with_target(blocks=blocks, entry=entry_arrays(run.layout, rule))
