"""The log posterior of (theta, z), as a sum over blocks of subjects."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.devices import Placement
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array, stored
from jointfit.latent.transport import Site, transported
from jointfit.likelihood.entry import Entry, entry_arrays, log_entry_probability
from jointfit.likelihood.population import Population, population_terms
from jointfit.likelihood.target import Block, block_arrays
from jointfit.quadrature.time import Rule
from jointfit.structure.coordinates import Coordinates
from jointfit.structure.form import Form

T = TypeVar("T")


class Program(NamedTuple):
    """All that compiled code depends on, besides shapes."""

    form: Form
    placement: Placement


class Target(NamedTuple):
    """All of the target's numbers. They are arguments, so compiled code holds no data."""

    coordinates: Coordinates
    blocks: Block
    site: Site
    entry: Entry | None


def build_target(layout: Layout, rule: Rule, values: np.ndarray) -> Target:
    """With no site yet."""
    form, (count, size) = layout.frozen.form, layout.blocks.real.shape
    # In a cohort, a subject follows only those parameters that move them most.
    curved = layout.frozen.has_curved_hazard
    markers = [marker for marker in form.markers if curved or not marker.conjugate]
    loose = [k for marker in markers for k in form.fixed_of(marker.name)]
    loose += [k for k, p in enumerate(layout.frozen.parameters) if p.kind == "association"]
    loose += [k for p in form.predictors if p.key[1] for k in p.fixed if k not in loose]
    for hazard in (hazard for hazard in form.hazards if hazard.name in layout.frozen.spec.frail):
        loose += [k for k in (*form.predictor(hazard.name).fixed, *hazard.levels) if k not in loose]
    # The parameters of a hazard with unknowns move far along a bent ridge, which no line follows.
    bent = [name for name, event in layout.frozen.spec.events.items() if event.parameters]
    wanted = loose if layout.is_large else range(form.scalars)
    crossed = np.array([k for k in wanted if layout.frozen.parameters[k].submodel not in bent], int)
    each = (form.effects, size)
    site = Site(
        precision=np.zeros((count, form.effects, *each)),
        linear=np.zeros((count, *each)),
        cross=np.zeros((count, len(crossed), *each)),
        anchor=np.zeros((count, len(crossed))),
        position=np.tile(crossed, (count, 1)),
        by_centre=np.zeros((count, form.varying - form.effects, *each))
        if form.centres and form.effects
        else None,
    )
    return Target(
        layout.frozen.coordinates,
        block_arrays(layout, rule, values),
        site,
        entry_arrays(layout, rule),
    )


def log_divisor(program: Program, population: Population, entry: Entry | None) -> Array:
    if entry is None:
        return jnp.zeros(())
    form, placement = program[:2]
    return placement.map(lambda own: log_entry_probability(form, population, own), entry).sum()


def log_density(
    program: Program, target: Target, theta: Array, z: Array
) -> tuple[Array, Array, Array]:
    """Each subject's share, the rest, and the random effects. It takes no gradient."""
    form, placement = program[:2]
    population, prior = population_terms(form, target.coordinates, theta)

    def of_block(inputs: tuple[Block, Site, Array]) -> tuple[Array, Array, Array]:
        own, constant, subjects = transported(form, population, *inputs)
        return own, constant, subjects.effects

    own, constant, b = placement.map(of_block, (target.blocks, target.site, z))
    return own, prior + constant.sum() - log_divisor(program, population, target.entry), b


def gradient(program: Program, target: Target, theta: Array, z: Array) -> tuple[Array, Array]:
    """Of the log density, in theta and in z. It is in the precision of the target's arrays.

    Each block is differentiated inside the loop, while its arrays are still in the cache.
    """
    form, placement = program[:2]
    (exact, _), backward = jax.vjp(lambda x: population_terms(form, target.coordinates, x), theta)

    def of_block(population: Population, z: Array, block: Block, site: Site) -> Array:
        own, constant, _ = transported(form, population, block, site, z)
        return own.sum() + constant.sum()

    population, z = stored(jax.tree.map(lambda x: x.astype(target.site.linear.dtype), (exact, z)))
    differentiated = jax.grad(of_block, (0, 1))
    grads, grad_z = placement.map(
        lambda inputs: differentiated(population, *inputs), (z, target.blocks, target.site)
    )
    grads = jax.tree.map(lambda x: x.astype(float).sum(0), grads)
    if target.entry is not None:
        divisor = jax.grad(lambda given, own: log_entry_probability(form, given, own))
        more = placement.map(lambda own: divisor(population, own), target.entry)
        grads = jax.tree.map(lambda a, b: a - b.astype(float).sum(0), grads, more)
    return backward((grads, jnp.ones(())))[0], grad_z.astype(float)


def single_precision(arrays: T) -> T:
    return jax.tree.map(lambda x: x.astype("float32") if x.dtype == float else x, arrays)  # type: ignore[no-any-return]
