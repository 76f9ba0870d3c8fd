"""How a hazard's coefficients must move with an unknown, for the hazard to stay as it is.

Move a threshold, and the term that holds it becomes partly another term. Sampled as they stand, the
coefficients would lie on a thin, bent ridge. This changes the coordinates, and no posterior.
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
from jointfit.terms.scaling import Scaling, scale_of


def learn_shears(
    draft: FrozenModel,
    hazard: FrozenHazard,
    scaling: Scaling,
    values: np.ndarray,
    at_events: Callable[[np.ndarray], np.ndarray],
) -> dict[str, Any]:
    """For each unknown, at each of its points: the regression of the terms that hold unknowns on
    the intercept and the others, and their coefficients' scales. `at_events` is [column, point]."""
    if not (hazard.spec.parameters and hazard.columns):
        return {}
    nodes = ([n for p in c.pieces for n in associations_in(p.factor)] for c in hazard.columns)
    holds = np.array([any(Association.of(n).marker == hazard.name for n in own) for own in nodes])
    scales = [scale_of(scaling, column.name) for column in hazard.columns]
    centre, scale, inflation, narrowing = np.array(scales).T
    priors = [given_prior(hazard.spec.priors, column.name) for column in hazard.columns]
    sds = np.where(list(map(bool, priors)), scale, WIDTH * inflation * narrowing)
    sds *= [prior.typical()[1] if prior else 1 for prior in priors]

    def regression(own: np.ndarray) -> np.ndarray:
        terms = (at_events(own).T - centre) / scale
        others = np.column_stack([np.ones(len(terms)), terms[:, ~holds]])
        slopes = np.linalg.lstsq(others, terms[:, holds], rcond=1e-3)[0]
        left = (terms[:, holds] - others @ slopes).var(0)
        information = sum(hazard.constants.events) * left + sds[holds] ** -2
        # Half way to the SD: where a term is nearly another, this regression is too rough for all.
        return np.vstack([-slopes, -np.log(information) / 4]).T

    def table(position: int) -> list[Any]:
        p, rows = draft.parameters[position], {0.0: regression(values)}
        for x in sorted(SHEAR_POINTS, key=abs):
            moved = values.copy()
            moved[position] = p.scale * np.exp(x) if p.positive else p.shift + p.scale * x
            try:
                rows[x] = regression(moved)
            except InputError:  # a term is undefined there
                rows[x] = rows[min(rows, key=lambda known: abs(known - x))]
        return [np.clip(rows[x] - shared, -most, most).tolist() for x in SHEAR_POINTS]

    # The unknowns' tables add up: to the whole regression at the centre, and to a scale of 1.
    positions = draft.positions(hazard.name, "unknown")
    shared = regression(values)
    shared[:, :-1] *= 1 - 1 / len(positions)
    most = np.append(np.full(shared.shape[1] - 1, 20), 2)  # far out, a term may be enormous
    tables = list(map(table, positions))
    return {"holds": holds.tolist(), "tables": tables} if holds.any() else {}
