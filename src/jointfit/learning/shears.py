"""How a hazard's coefficients must move with an unknown, for the hazard to stay as it is.

Take the log hazard γ₀ + γ₁ m + α softplus(m − κ), with an unknown threshold κ. Move κ, and the
term that holds it becomes partly another term: with a low κ, it is nearly m − κ. Sampled as they
stand, the coefficients would lie on a thin, bent ridge.

So at each of some values of κ, that term is regressed on the others, over the events:

    softplus(m − κ) ≈ a₀(κ) + a₁(κ) m.

The sampler then moves γ₀ + a₀(κ) α and γ₁ + a₁(κ) α, which the data determine whatever κ is, and α
in units that follow its posterior SD. It is a reparametrisation by orthogonalising, and changes no
posterior. This module makes the tables of −a(κ), and `structure/coordinates.py` reads them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jointfit.errors import InputError
from jointfit.spec.expression import Association, associations_in
from jointfit.spec.submodel import given_prior
from jointfit.structure.coordinates import SHEAR_POINTS
from jointfit.structure.model import FrozenModel
from jointfit.structure.parameters import WIDTH
from jointfit.structure.predictors import FrozenHazard
from jointfit.terms.coding import Column
from jointfit.terms.scaling import Scaling, scale_of

# Among the events the other terms may be nearly collinear, and their slopes would then be huge.
# The regression leaves out directions whose singular value is below this share of the largest.
_NEGLIGIBLE = 1e-3
# The unit of α is this power of its posterior SD. Where a term is nearly another, the regression
# is too rough to trust for the whole SD.
_POWER_OF_SD = 0.5
# Far out in an unknown's prior a term may be enormous, so the tables are bounded.
_LARGEST_SLOPE = 20
_LARGEST_LOG_UNIT = 2


def learn_shears(
    draft: FrozenModel,
    hazard: FrozenHazard,
    scaling: Scaling,
    values: np.ndarray,
    columns_at_events: Callable[[np.ndarray], np.ndarray],
) -> dict[str, Any]:
    """`holds` says which columns hold an unknown. `tables` is [unknown, point, holding column,
    entry], whose entries are −a for the intercept and each other column, and then the log unit.

    `columns_at_events` gives the hazard's columns at some values, as [column, point].
    """
    if not (hazard.spec.parameters and hazard.columns):
        return {}
    holds = np.array([_holds_an_unknown(hazard, column) for column in hazard.columns])
    means = np.array([scale_of(scaling, column.name).centre for column in hazard.columns])
    scales = np.array([scale_of(scaling, column.name).scale for column in hazard.columns])
    prior_sds = np.array([_prior_sd(hazard, scaling, column) for column in hazard.columns])

    def regression(at_values: np.ndarray) -> np.ndarray:
        """[holding column, entry]."""
        terms = (columns_at_events(at_values).T - means) / scales
        others = np.column_stack([np.ones(len(terms)), terms[:, ~holds]])
        slopes = np.linalg.lstsq(others, terms[:, holds], rcond=_NEGLIGIBLE)[0]
        # As in a Cox model, each event adds the term's residual variance to the information.
        residual_variance = (terms[:, holds] - others @ slopes).var(0)
        information = sum(hazard.constants.events) * residual_variance + prior_sds[holds] ** -2
        log_sd = -np.log(information) / 2
        return np.vstack([-slopes, _POWER_OF_SD * log_sd]).T

    def regressions_along(position: int) -> np.ndarray:
        """At each of the points, with the other unknowns at their typical values."""
        unknown = draft.parameters[position]
        by_point = {0.0: typical}
        for x in sorted(SHEAR_POINTS, key=abs):
            moved = values.copy()
            if unknown.positive:
                moved[position] = unknown.scale * np.exp(x)
            else:
                moved[position] = unknown.shift + unknown.scale * x
            try:
                by_point[x] = regression(moved)
            except InputError:  # a term is undefined there, so the nearest point serves
                by_point[x] = by_point[min(by_point, key=lambda done: abs(done - x))]
        return np.array([by_point[x] for x in SHEAR_POINTS])

    # The unknowns' tables are added up. With all at their typical values, the sum must be that one
    # regression's slopes and a log unit of 0, so each table gives up what would be too much.
    unknowns = draft.positions(hazard.name, "unknown")
    typical = regression(values)
    surplus = typical.copy()
    surplus[:, :-1] *= 1 - 1 / len(unknowns)
    bounds = np.append(np.full(typical.shape[1] - 1, _LARGEST_SLOPE), _LARGEST_LOG_UNIT)
    tables = [np.clip(regressions_along(k) - surplus, -bounds, bounds).tolist() for k in unknowns]
    return {"holds": holds.tolist(), "tables": tables} if holds.any() else {}


def _holds_an_unknown(hazard: FrozenHazard, column: Column) -> bool:
    """An unknown is read as an association with the hazard's own predictor of that name."""
    nodes = (node for piece in column.pieces for node in associations_in(piece.factor))
    return any(Association.of(node).marker == hazard.name for node in nodes)


def _prior_sd(hazard: FrozenHazard, scaling: Scaling, column: Column) -> float:
    """Of the standardised column's coefficient."""
    measured = scale_of(scaling, column.name)
    if given := given_prior(hazard.spec.priors, column.name):
        _, sd = given.typical()
        return measured.scale * sd
    return WIDTH * measured.inflation * measured.narrowing
