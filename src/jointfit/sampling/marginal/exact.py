"""Draws from the prior times the adjusted likelihood itself, where no stand-in is accurate enough.

That happens where few events speak, as in a small sample or a spline's tail. The chains are the
stand-in's, but each of their steps takes a pass over the data. So the whole likelihood is gathered
here into one compiled function, with the subjects' working rules and sites as they stand.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.likelihood.entry import Entry
from jointfit.likelihood.population import Population, population_terms
from jointfit.quadrature.integral import NOTHING, integral
from jointfit.sampling.marginal.chains import Chains, Kept, Target, transitions
from jointfit.sampling.marginal.likelihood import Marginal
from jointfit.sampling.marginal.sandwich import Adjustment
from jointfit.sampling.marginal.sheets import Arrays, Run, Sheet, weighted_sum
from jointfit.sampling.marginal.tiers import Tier
from jointfit.sampling.metric import Metric
from jointfit.sampling.target import Program, log_divisor, single_precision
from jointfit.structure.coordinates import Coordinates

# A point whose log term is this far below its integral at the mode counts for nothing anywhere in
# the posterior. It is left out, since its hazard could overflow and spoil the gradient.
_HOPELESS = 60.0
# A chain that starts where a hazard is far too high would need tiny steps to get out.
_NEARER = 3


class _Blocks(NamedTuple):
    """Those of a tier that hold anyone, with all of a rule's points in one run."""

    arrays: Arrays
    run: Run
    weights: tuple[Array, Array]  # of the integrals, and of the constants


class _Data(NamedTuple):
    tiers: list[_Blocks]
    entry: Entry | None
    unbent: Coordinates  # which take v to the population's parameters
    correction: Array  # δ, to the gradient
    adjustment: Adjustment


def _blocks_of(tier: Tier, population: Population) -> _Blocks:
    runs = tier.runs(tier.working)
    run = Run(*(np.concatenate(parts, 1) for parts in zip(*runs, strict=True)))

    def of_sheet(sheet: Sheet) -> _Blocks:
        log_terms = sheet.at(population, runs).log_terms
        gaps = sheet.shape.in_blocks(integral(log_terms).log_value - log_terms)
        log_weights = np.where(gaps > _HOPELESS, np.float32(NOTHING), run.log_weights)
        weights = sheet.shape.in_blocks(sheet.weights), sheet.constant_weights
        blocks = _Blocks(sheet.arrays, run._replace(log_weights=log_weights), weights)
        holds_anyone = weights[0].any(1) | weights[1].any(1)
        return jax.tree.map(lambda x: np.asarray(x)[holds_anyone], blocks)  # type: ignore[no-any-return]

    return jax.tree.map(lambda *parts: np.concatenate(parts), *tier.each(of_sheet))  # type: ignore[no-any-return]


class _Likelihood(NamedTuple):
    program: Program
    data: _Data

    def log_likelihood(self, plain: Array) -> Array:
        program, (tiers, entry, unbent, correction, adjustment) = self
        moved = adjustment.moved(plain)
        population, _ = population_terms(program.form, unbent, moved)
        total = sum(self._of_tier(blocks, single_precision(population)) for blocks in tiers)
        total += correction @ moved - log_divisor(program, population, entry)
        return adjustment.value(plain, total)

    def _of_tier(self, blocks: _Blocks, population: Population) -> Array:
        """Each block is differentiated while it is in the cache. The result is the tangent plane
        here, whose value and gradient are the sum's."""
        here = jax.lax.stop_gradient(population)
        of_block = jax.value_and_grad(partial(weighted_sum, self.program.form))
        values, gradients = self.program.placement.map(lambda x: of_block(here, *x), blocks)
        rises = (
            (gradient.sum(0) * (x - x_here)).sum()
            for gradient, x, x_here in zip(gradients, population, here, strict=True)
        )
        return jnp.sum(values, dtype=float) + sum(rises)


@compiled
def _transitions(program: Program, target: Target, *arguments: Array) -> Kept:
    likelihood = _Likelihood(program, target.stand_in)
    return transitions(program.form, target._replace(stand_in=likelihood), *arguments)


def exact_chains(
    marginal: Marginal, adjustment: Adjustment, near: Metric, count: int, rng: np.random.Generator
) -> Chains:
    """`near` is Laplace's approximation of the adjusted posterior."""
    plain = marginal.plain
    population = marginal.population(adjustment.centre)
    tiers = [_blocks_of(tier, population) for tier in marginal.tiers]
    data = _Data(tiers, marginal.entry, plain.unbent, marginal.correction, adjustment)
    chains = Chains(plain, jax.device_put(data), near, count, rng)
    chains.transitions = partial(_transitions, Program(plain.form, marginal.placement))
    chains.x /= _NEARER
    return chains
