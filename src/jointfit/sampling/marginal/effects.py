"""Each subject's random effects, once the parameters have been drawn.

Their posterior means and SDs are integrals by the same rules as the likelihood. A *whole* draw of
everyone's effects goes with one draw of θ. It is made by sampling-importance-resampling (Rubin
1988): each subject takes one of some random points, in proportion to its weight.
"""

import numpy as np

from jointfit.likelihood.population import Population
from jointfit.quadrature.integral import integral
from jointfit.sampling.marginal.likelihood import Marginal
from jointfit.sampling.marginal.sheets import Run, Sheet
from jointfit.sampling.marginal.tiers import Tier
from jointfit.sampling.sample import Effects

# Each whole draw costs a pass over the data, so a cohort gets no more than this many numbers.
_WHOLE_NUMBERS = 4_000_000
_FEWEST_WHOLE_DRAWS, _MOST_WHOLE_DRAWS = 16, 48
# A subject's effects hardly vary with θ, so their moments are taken at its mean. Their centre's
# effects are not known so well, and in a small study nothing is. Then these many draws are used.
_DRAWS_FOR_MOMENTS = 32
_SMALL_STUDY = 3000


def effects_of(
    marginal: Marginal, plain: np.ndarray, rng: np.random.Generator, only_whole: int | None = None
) -> Effects:
    """From the draws `plain` [draw, coordinate]. With `only_whole`, there are that many whole
    draws, and the moments are NaN."""
    form, count = marginal.layout.frozen.form, len(marginal.layout.study)
    room = _WHOLE_NUMBERS // max(count * form.effects, 1)
    wanted = only_whole or np.clip(room, _FEWEST_WHOLE_DRAWS, _MOST_WHOLE_DRAWS)
    position = _evenly(wanted, len(plain))
    for_moments = plain.mean(0, keepdims=True)
    if form.centres or count < _SMALL_STUDY:
        some = plain[_evenly(_DRAWS_FOR_MOMENTS, len(plain))]
        for_moments = for_moments + some - some.mean(0)
    if only_whole:
        for_moments = for_moments[:0]
    moments = np.full((2, form.effects, count), np.nan if only_whole else 0.0)
    whole = np.zeros((len(position), form.effects, count), np.float32)
    for tier in marginal.tiers if form.effects else ():
        _fill(
            tier,
            moments,
            whole,
            [marginal.population(v) for v in for_moments],
            [
                (
                    marginal.population(v),
                    _random_run(tier, form.effects, tier is not marginal.normal, rng),
                )
                for v in plain[position]
            ],
            rng,
        )
    (mean, squares), whole = marginal.over_processes((moments, whole))
    return Effects(mean, np.sqrt(np.maximum(squares - mean**2, 0)), whole, position)


def _evenly(count: int, of: int) -> np.ndarray:
    return np.linspace(0, of - 1, min(count, of)).astype(int)


def _random_run(tier: Tier, effects: int, has_mixtures: bool, rng: np.random.Generator) -> Run:
    shape = tier.shape
    normals = rng.standard_normal((shape.blocks, shape.points, effects, shape.subjects), np.float32)
    uniforms = rng.random(shape, np.float32)
    # A mixture's density is taken out in compiled code, and the normal's must be here.
    return Run(normals, uniforms, 0 * uniforms if has_mixtures else 0.5 * (normals**2).sum(2))


def _fill(
    tier: Tier,
    moments: np.ndarray,
    whole: np.ndarray,
    for_moments: list[Population],
    for_whole: list[tuple[Population, Run]],
    rng: np.random.Generator,
) -> None:
    """Write the tier's subjects' first two moments, and their whole draws."""
    runs = tier.runs(min(tier.fine - 1, tier.working + 1))
    generators = dict(zip(tier.sheets, rng.spawn(len(tier.sheets)), strict=True))

    def of_sheet(sheet: Sheet) -> None:
        counted = np.flatnonzero(sheet.weights > 0)
        if not len(counted):
            return
        subjects, generator = sheet.subjects[counted], generators[sheet]
        for population in for_moments:
            log_terms, effects, *_ = sheet.at(population, runs)
            b = effects.astype(float)
            both = integral(log_terms.astype(float), np.hstack([b, b**2])).mean[:, counted]
            moments[..., subjects] += both.reshape(2, -1, len(counted)) / len(for_moments)
        # The sheets share their random numbers, so each moves them along its subjects.
        for k, (population, run) in enumerate(for_whole):
            shift = generator.integers(sheet.shape.subjects)
            moved = Run(*(np.roll(part, shift, -1) for part in run))
            log_terms, effects, *_ = sheet.at(population, [moved])
            passed = np.exp(log_terms - log_terms.max(0)).cumsum(0)
            chosen = (passed[:-1] < generator.random(len(sheet.subjects)) * passed[-1]).sum(0)
            whole[k][:, subjects] = effects[chosen[counted], :, counted].T

    list(tier.each(of_sheet))
