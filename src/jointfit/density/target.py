"""The log posterior of (theta, z), as a sum over blocks of subjects."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jointfit.catalog.backend import Array
from jointfit.density.events import event_log_likelihood
from jointfit.density.markers import beyond_quadratic, effect_terms, free_of_effects
from jointfit.density.population import Population, constrain, log_prior, with_root
from jointfit.density.transport import Centring, transport
from jointfit.design.blocks import EventData
from jointfit.design.coordinates import Coordinates
from jointfit.design.form import Form
from jointfit.design.quadratics import MarkerData


class Block(NamedTuple):
    markers: tuple[MarkerData, ...]
    events: EventData
    centring: Centring | None = None  # if given, the sampled z is first placed by it


class Target(NamedTuple):
    """All of the target's numbers. They are arguments, so compiled code holds no data."""

    coordinates: Coordinates
    blocks: Block


def population_terms(
    form: Form, coordinates: Coordinates, theta: Array
) -> tuple[Population, Array]:
    values, root, log_pivots, adjustment = constrain(form, coordinates, theta)
    return with_root(form, values, root, log_pivots.sum()), log_prior(
        form, coordinates, values, log_pivots
    ) + adjustment


def block_terms(
    form: Form, population: Population, z: Array, block: Block
) -> tuple[Array, Array, Array]:
    """Each subject's log density, the rest of the block's, and the random effects."""
    if block.centring is not None:
        z = block.centring.place(z)
    precision, pull, shares = effect_terms(form, population, block.markers)
    b, log_integral = transport(precision, pull, z)
    own = log_integral - population.log_determinant - 0.5 * sum(z * z)
    rest = jnp.zeros(())
    for marker, data, share in zip(form.markers, block.markers, shares, strict=True):
        if marker.conjugate:
            rest += free_of_effects(marker, population.values, data.quadratic)
        else:
            assert data.visits is not None
            own += beyond_quadratic(marker, population.values, data.visits, share, b)
    return own + event_log_likelihood(form, population, b, block.events), rest, b


def log_density(form: Form, target: Target, theta: Array, z: Array) -> tuple[Array, Array, Array]:
    """As `block_terms`, for all blocks, with the prior in the rest. It takes no gradient."""
    population, prior = population_terms(form, target.coordinates, theta)

    own, rest, b = form.placement.map(
        lambda inputs: block_terms(form, population, *inputs), (z, target.blocks)
    )
    return own, prior + rest.sum(), b


def value_and_gradient(
    form: Form, target: Target, theta: Array, z: Array
) -> tuple[Array, Array, Array, Array]:
    """The log density, its gradients in theta and z, and the random effects.

    Each block is differentiated inside the loop, while its arrays are still in the cache.
    """
    (population, prior), pull_back = jax.vjp(
        lambda x: population_terms(form, target.coordinates, x), theta
    )

    def total(population: Population, z: Array, block: Block) -> tuple[Array, Array]:
        own, rest, b = block_terms(form, population, z, block)
        return own.sum() + rest, b

    differentiated = jax.value_and_grad(total, (0, 1), has_aux=True)
    (values, b), (of_population, of_z) = form.placement.map(
        lambda inputs: differentiated(population, *inputs), (z, target.blocks)
    )
    (of_theta,) = pull_back((jax.tree.map(lambda x: x.sum(0), of_population), jnp.ones(())))
    return prior + values.sum(), of_theta, of_z, b
