"""The parameter list as arrays: the map from sampled coordinates to values, and the priors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jointfit.catalog.backend import Array, namespace
from jointfit.structure.form import Form
from jointfit.structure.parameters import Parameter

_SPACED = np.arange(-12, 13) / 4.2
SHEAR_POINTS = np.sinh(_SPACED) / 2  # in an unknown's prior SDs


class Shrunk(NamedTuple):
    """The coefficients whose prior SD is itself a parameter, or a product of two."""

    position: Array
    factors: Array  # [coefficient, parameter]: 1 where the parameter is a factor of the SD
    inverse_slab: Array
    information: Array


class CentreSite(NamedTuple):
    """A quadratic in each centre's effects that stands in for its subjects' likelihood. It only
    shapes the coordinates, and when it is flat they are the non-centred ones."""

    precision: Array  # [effect, effect, centre]
    linear: Array  # [effect, centre], at the anchor
    cross: Array  # [coordinate, effect, centre]: how the linear term moves with the others
    anchor: Array


class Shear(NamedTuple):
    """How some standardised coefficients follow the unknowns inside associations."""

    unknowns: Array  # positions
    holders: Array  # those of the coefficients of the terms that hold them
    log_scales: Array  # [unknown, point, parameter]
    moves: Array  # [unknown, point, holder, parameter]


def shear_weights(x: Array) -> Array:
    """[..., point], of a smooth average that levels off beyond the last point."""
    xp = namespace(x)
    gaps = (xp.clip(xp.arcsinh(2 * x), -4, 4)[..., None] - _SPACED) / (_SPACED[1] - _SPACED[0])
    bumps = xp.exp(-0.6 * gaps**2)
    return bumps / bumps.sum(-1, keepdims=True)


def _shear(
    form: Form, parameters: Sequence[Parameter], learned: Mapping[str, Mapping[str, Any]]
) -> Shear | None:
    found = []
    for hazard in (hazard for hazard in form.hazards if learned[hazard.name]):
        terms, holds = np.array(form.predictor(hazard.name).fixed), learned[hazard.name]["holds"]
        if any(parameters[k].shrunk_by for k in terms):  # their priors are on the coordinates
            continue
        intercepts = hazard.levels[:: len(hazard.levels) // hazard.strata]
        unknowns = (p.fixed[0] for p in form.predictors if p.key[0] == hazard.name and p.key[1])
        for unknown, table in zip(unknowns, learned[hazard.name]["tables"], strict=True):
            table = np.array(table)
            moves = np.zeros((len(table), form.scalars, form.scalars))
            log_scales = np.zeros(moves.shape[:2])
            moves[:, terms[holds][:, None], intercepts] = table[..., :1]
            moves[:, terms[holds][:, None], terms[np.logical_not(holds)]] = table[..., 1:-1]
            log_scales[:, terms[holds]] = table[..., -1]
            found.append((unknown, log_scales, moves))
    if not found:
        return None
    positions, log_scales, moves = map(np.array, zip(*found, strict=True))
    holders = np.flatnonzero(moves.any((0, 1, 3)))
    return Shear(positions, holders, log_scales, moves[:, :, holders])


class Coordinates(NamedTuple):
    positive: Array  # sampled as a logarithm
    matrix: Array  # values = matrix @ standardised + shift
    shift: Array
    shrunk: Shrunk | None
    effect_basis: Array
    inverse_basis: Array
    centring: Array  # priors are stated on centring @ values
    priors: tuple[tuple[Array, Array], ...]  # positions and arguments, for each of form.priors
    eta: Array  # of the LKJ prior, for each random effect
    centres: CentreSite | None
    shear: Shear | None


def coordinates_of(
    form: Form,
    parameters: Sequence[Parameter],
    basis: np.ndarray,
    shears: Mapping[str, Mapping[str, Any]],
) -> Coordinates:
    scalars, parameters = parameters[: form.scalars], parameters[: form.population]
    each = (form.varying - form.effects, form.centres)
    shapes = (each[0], *each), each, (form.population, *each), (form.population,)
    centring, gaps = np.eye(len(parameters)), np.eye(form.scalars)
    for k, parameter in enumerate(scalars):
        centring[k, list(parameter.centres)] = list(parameter.centres.values())
        if parameter.follows is not None:
            gaps[k] += gaps[parameter.follows]
    uncentre = 2 * np.eye(form.scalars) - centring[: form.scalars, : form.scalars]
    plain = [not parameter.prior_is_default for parameter in parameters]
    centring[plain] = np.eye(len(parameters))[plain]

    members = [k for k, parameter in enumerate(scalars) if parameter.shrunk_by]
    shrunk = Shrunk(
        np.array(members),
        np.array([np.isin(np.arange(form.scalars), scalars[k].shrunk_by) for k in members], float),
        np.array([1 / scalars[k].slab for k in members]),
        np.array([scalars[k].information for k in members]),
    )
    priors = []
    for name in form.priors:
        own = {
            k: p.prior.arguments
            for k, p in enumerate(parameters)
            if p.prior and p.prior.name == name
        }
        priors.append((np.array(list(own)), np.array(list(own.values())).T))
    eta = np.ones(form.varying)
    for pair, parameter in zip(form.pairs, parameters[form.scalars + form.varying :], strict=True):
        assert parameter.prior is not None
        eta[list(pair)] = parameter.prior.arguments[0]
    return Coordinates(
        positive=np.array([p.positive or p.follows is not None for p in scalars]),
        matrix=uncentre @ gaps * np.array([p.scale for p in scalars]),
        shift=np.array([p.shift for p in scalars]),
        shrunk=shrunk if members else None,
        effect_basis=basis,
        inverse_basis=np.linalg.inv(basis),
        centring=centring,
        priors=tuple(priors),
        eta=eta,
        centres=CentreSite(*(np.zeros(s) for s in shapes)) if form.centres else None,
        shear=_shear(form, parameters, shears),
    )
