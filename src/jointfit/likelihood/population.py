"""The population parameters: sampled coordinates, values in the user's units, and their prior.

These functions take NumPy or JAX arrays, with any leading axes.
"""

from typing import NamedTuple

import numpy as np

from jointfit.catalog.backend import Array, namespace, softplus
from jointfit.catalog.priors import DISTRIBUTIONS
from jointfit.likelihood import centres
from jointfit.structure.coordinates import Coordinates, Shear, Shrunk, shear_weights
from jointfit.structure.form import Form


class Population(NamedTuple):
    """The parameters as the likelihood uses them. The random effects have covariance D."""

    values: Array  # only the scalars, unless there are centres
    cholesky: Array  # a factor of D, which is triangular for the standardised effects
    precision: Array
    log_determinant: Array  # of the cholesky


class Constrained(NamedTuple):
    values: Array  # in the order of the model's parameters
    standard: Array  # the Cholesky factor of the standardised effects' covariance
    log_pivots: Array  # sums over a block to the log-determinant of its cholesky
    # What the target adds to the log prior: the Jacobian, and the shrunk coefficients' density.
    log_adjustment: Array


def prior_sd(shrunk: Shrunk, log_factors: Array) -> Array:
    """The prior SD of each shrunk coefficient, on its standardised scale."""
    xp = namespace(log_factors)
    return (xp.exp(-2 * log_factors @ shrunk.factors.T) + shrunk.inverse_slab**2) ** -0.5


def _narrowing(shrunk: Shrunk, sd: Array) -> Array:
    """Roughly the posterior SD over the prior SD.

    Sampling a coefficient in units of its posterior SD is the centred form where the data
    decide it, and the non-centred form where the prior does.
    """
    return (1 + sd**2 * shrunk.information) ** -0.5


def _sheared(shear: Shear, x: Array) -> tuple[Array, Array]:
    weights = shear_weights(x[..., shear.unknowns])
    return tuple(namespace(x, own).tensordot(weights, own, 2) for own in shear[2:])  # type: ignore[return-value]


def _placement(form: Form) -> np.ndarray:
    """[pair, effect, effect], with a 1 at each free correlation."""
    place = np.zeros((len(form.pairs), form.varying, form.varying))
    for k, pair in enumerate(form.pairs):
        place[k][pair] = 1
    return place


def constrain(form: Form, coordinates: Coordinates, theta: Array) -> Constrained:
    xp, n, q = namespace(theta), form.scalars, form.varying
    x, log_sd, angles = theta[..., :n], theta[..., n : n + q], theta[..., n + q : form.population]
    logs = xp.where(coordinates.positive, x, 0.0)
    standard, adjustment = xp.where(coordinates.positive, xp.exp(logs), x), logs.sum(-1)
    if (shrunk := coordinates.shrunk) is not None:
        sd = prior_sd(shrunk, x)
        narrowing, raw = _narrowing(shrunk, sd), x[..., shrunk.position]
        adjustment += (xp.log(narrowing) - 0.5 * (raw * narrowing) ** 2).sum(-1)
        placed = shrunk.position[:, None] == np.arange(n)
        standard = xp.where(placed.any(0), (raw * sd * narrowing) @ placed.astype(float), standard)
    if (shear := coordinates.shear) is not None:
        log_scales, moves = _sheared(shear, x)
        standard, adjustment = standard * xp.exp(log_scales), adjustment + log_scales.sum(-1)
        standard = standard + (standard[..., shear.holders, None] * moves).sum(-2)
    scalars = standard @ coordinates.matrix.T + coordinates.shift

    # The standardised effects have SDs exp(log_sd) and partial correlations tanh(angles).
    place = _placement(form)
    angle = xp.tensordot(angles, place, 1)
    log_sech = np.log(2) + angle - softplus(2 * angle)
    log_rest = log_sech @ np.triu(np.ones((q, q)), 1)
    lower = xp.exp(log_sd[..., None] + log_rest) * (xp.tanh(angle) + np.eye(q))
    cholesky = coordinates.effect_basis @ lower
    covariance = cholesky @ xp.swapaxes(cholesky, -1, -2)
    sd = xp.sqrt((cholesky**2).sum(-1))
    correlations = xp.tensordot(
        covariance / sd[..., None] / sd[..., None, :], place, ((-2, -1), (1, 2))
    )

    # From (log_sd, angles) to D, and from D to the user's SDs and correlations.
    size = np.repeat(form.blocks, form.blocks)
    later = np.repeat(np.cumsum(form.blocks), form.blocks) - np.arange(q)
    adjustment += (log_sech * later).sum((-2, -1)) + (log_sd * (size + 1) - xp.log(sd) * size).sum(
        -1
    )
    log_pivots = log_sd + log_sech.sum(-1) + xp.log(xp.diagonal(coordinates.effect_basis))
    values = [scalars, sd, correlations]
    if coordinates.centres is not None:
        precision = _precision(coordinates, lower, np.s_[form.effects :])
        effects, log_kernel = centres.transported(
            coordinates.centres,
            precision,
            theta[..., : form.population],
            theta[..., form.population :],
        )
        values.append(effects)
        adjustment += log_kernel - form.centres * log_pivots[..., form.effects :].sum(-1)
    return Constrained(xp.concatenate(values, -1), lower, log_pivots, adjustment)


def _precision(coordinates: Coordinates, standard: Array, own: slice) -> Array:
    """Of the subject's effects or of the centre's, which are independent of each other."""
    inverse = _inverse_triangle(standard[..., own, own]) @ coordinates.inverse_basis[own, own]
    return inverse.mT @ inverse


def centre_precision(form: Form, values: np.ndarray) -> np.ndarray:
    return np.linalg.inv(covariance(form, values)[..., form.effects :, form.effects :])


def log_prior(form: Form, coordinates: Coordinates, values: Array, log_pivots: Array) -> Array:
    """The stated priors alone: no Jacobian, and no density of effects or shrunk coefficients."""
    xp, centred = namespace(values), values[..., : form.population] @ coordinates.centring.T
    sd = values[..., form.scalars : form.scalars + form.varying]
    total = (2 * (coordinates.eta - 1) * (log_pivots - xp.log(sd))).sum(-1)
    for name, (position, arguments) in zip(form.priors, coordinates.priors, strict=True):
        total += DISTRIBUTIONS[name].log_kernel(centred[..., position], *arguments).sum(-1)
    return total


def _inverse_triangle(lower: Array) -> Array:
    """By products alone, since cached code cannot call LAPACK. With N strictly lower triangular,
    the inverse of I − N is (I + N)(I + N²)(I + N⁴)..."""
    xp, identity = namespace(lower), np.eye(lower.shape[-1])
    diagonal = (lower * identity).sum(-1)
    power = identity - lower / diagonal[..., None]
    inverse = identity + power
    for _ in range(1, (len(identity) - 1).bit_length()):
        power = power @ power
        inverse = inverse + xp.matmul(inverse, power)
    return inverse / diagonal[..., None, :]


def covariance(form: Form, values: np.ndarray) -> np.ndarray:
    """Of the subject's effects and the centre's together."""
    sd, correlations = np.split(
        values[..., form.scalars : form.population], [form.varying], axis=-1
    )
    lower = np.tensordot(correlations, _placement(form), 1)
    return np.asarray(
        (lower + np.swapaxes(lower, -1, -2) + np.eye(form.varying))
        * sd[..., None]
        * sd[..., None, :]
    )


def population(form: Form, values: np.ndarray) -> Population:
    """From values in the user's units."""
    cholesky = np.linalg.cholesky(covariance(form, values)[..., : form.effects, : form.effects])
    inverse, pivots = np.linalg.inv(cholesky), np.diagonal(cholesky, 0, -2, -1)
    return Population(_in_use(form, values), cholesky, inverse.mT @ inverse, np.log(pivots).sum(-1))


def _in_use(form: Form, values: Array) -> Array:
    return values if form.centres else values[..., : form.scalars]


def unconstrain(form: Form, coordinates: Coordinates, values: np.ndarray) -> np.ndarray:
    """The inverse of `constrain`."""
    standard = np.linalg.solve(
        coordinates.matrix, (values[..., : form.scalars] - coordinates.shift)[..., None]
    )[..., 0]
    x = np.where(
        coordinates.positive, np.log(np.where(coordinates.positive, standard, 1.0)), standard
    )
    if (shear := coordinates.shear) is not None:
        log_scales, moves = _sheared(shear, x)
        x = (x - (x[..., shear.holders, None] * moves).sum(-2)) / np.exp(log_scales)
    if (shrunk := coordinates.shrunk) is not None:
        sd = prior_sd(shrunk, x)
        x[..., shrunk.position] /= sd * _narrowing(shrunk, sd)
    inverse = coordinates.inverse_basis
    cholesky = np.linalg.cholesky(inverse @ covariance(form, values) @ inverse.T)
    rest = np.sqrt(np.cumsum(cholesky[..., ::-1] ** 2, -1)[..., ::-1])
    rows, columns = np.array(form.pairs, int).reshape(-1, 2).T
    angles = np.arctanh(cholesky[..., rows, columns] / rest[..., rows, columns])
    theta = np.concatenate([x, np.log(np.linalg.norm(cholesky, axis=-1)), angles], -1)
    if coordinates.centres is None:
        return theta
    effects, precision = values[..., form.population :], centre_precision(form, values)
    return np.append(theta, centres.whitened(coordinates.centres, precision, theta, effects), -1)


def recoded(form: Form, old: Coordinates, new: Coordinates, theta: np.ndarray) -> np.ndarray:
    """The same parameters, under another site for the centres."""
    return unconstrain(form, new, constrain(form, old, theta).values) if form.centres else theta


def population_terms(
    form: Form, coordinates: Coordinates, theta: Array
) -> tuple[Population, Array]:
    """The parameters, and the log density of their coordinates."""
    values, standard, log_pivots, adjustment = constrain(form, coordinates, theta)
    prior = log_prior(form, coordinates, values, log_pivots) + adjustment
    own = np.s_[: form.effects]
    cholesky = coordinates.effect_basis[own, own] @ standard[..., own, own]
    precision = _precision(coordinates, standard, own)
    return Population(
        _in_use(form, values), cholesky, precision, log_pivots[..., own].sum(-1)
    ), prior
