"""The log posterior of (theta, z), as a sum over blocks of subjects."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.devices import Placement
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.latent.transport import Site, transported
from jointfit.likelihood.entry import Entry, entry_arrays, log_entry_probability
from jointfit.likelihood.population import Population, population_terms
from jointfit.likelihood.target import Block, block_arrays
from jointfit.quadrature.time import Rule
from jointfit.structure.coordinates import Coordinates
from jointfit.structure.form import Form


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
    shapes = [(form.effects, form.effects, size), (form.effects, size)]
    shapes += [(form.scalars, form.effects, size), (form.scalars,)]
    site = Site(*(np.zeros((count, *shape)) for shape in shapes))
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


def value_and_gradient(
    program: Program, target: Target, theta: Array, z: Array
) -> tuple[Array, Array, Array, Array]:
    """The log density, its gradients in theta and z, and the random effects.

    Each block is differentiated inside the loop, while its arrays are still in the cache.
    """
    form, placement = program[:2]
    (population, prior), backward = jax.vjp(
        lambda x: population_terms(form, target.coordinates, x), theta
    )

    def of_block(population: Population, z: Array, block: Block, site: Site) -> tuple[Array, Array]:
        own, constant, subjects = transported(form, population, block, site, z)
        return own.sum() + constant.sum(), subjects.effects

    dtype, exact = target.site.linear.dtype, population
    population, z = jax.tree.map(lambda x: x.astype(dtype), (population, z))
    differentiated = jax.value_and_grad(of_block, (0, 1), has_aux=True)
    (values, b), (grads, grad_z) = placement.map(
        lambda inputs: differentiated(population, *inputs), (z, target.blocks, target.site)
    )
    value, grads = prior + values.sum(), jax.tree.map(lambda x: x.sum(0), grads)
    if target.entry is not None:
        divisor = jax.value_and_grad(lambda given, own: log_entry_probability(form, given, own))
        logs, more = placement.map(lambda own: divisor(population, own), target.entry)
        value, grads = value - logs.sum(), jax.tree.map(lambda a, b: a - b.sum(0), grads, more)
    grads = jax.tree.map(lambda x, like: x.astype(like.dtype), grads, exact)
    return value, backward((grads, jnp.ones(())))[0], grad_z, b


def single_precision(target: Target) -> Target:
    def cast(x: Array) -> Array:
        return x.astype("float32") if x.dtype == float else x

    return Target(target.coordinates, *jax.tree.map(cast, target[1:]))
