"""One marker's visits, as the quick fits see them."""

from collections.abc import Callable

import numpy as np

from jointfit.arrays.visits import one_by_one
from jointfit.data.study import Study
from jointfit.likelihood.trajectory import family_parameters
from jointfit.spec.predictor import MAIN
from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import FrozenMarker
from jointfit.terms.scaling import to_users_units


def rough_extras(marker: FrozenMarker, y: np.ndarray) -> list[float]:
    """A start for the family's own parameters."""
    if marker.family.ordered:
        count = len(marker.constants.levels) + 1
        below = np.cumsum(np.bincount(y.astype(int), minlength=count)[1:] + 0.5)
        return list(np.log(below[:-1] / (below[-1] - below[:-1])))
    size = marker.constants.response[1]
    return [e.start * (1 if e.prior or e.typical else size) for e in marker.family.extras]


def newtons_step(objective: Callable[[float], float], nudge: float, longest: float) -> float:
    """Uphill from 0, by differences."""
    with np.errstate(all="ignore"):
        low, here, high = (objective(step) for step in (-nudge, 0, nudge))
        step = nudge / 2 * (high - low) / max(2 * here - low - high, 1e-9)
    return float(np.clip(np.nan_to_num(step), -longest, longest))


class MarkerFit:
    """`values` are those of all the markers. `eta` is [predictor, ..., visit]."""

    def __init__(self, frozen: FrozenModel, marker: FrozenMarker, study: Study) -> None:
        visits, own = study.markers[marker.name].visits, marker.predictors.values()
        self.whole, self.form = frozen.form, frozen.form.marker(marker.name)
        self.marker, self.subject, self.count = marker, visits.subject, len(study)
        self.observed, parts, *_ = one_by_one(marker, visits, study.ids)
        self.leaves = {name: parts[name][0] for name in marker.products(())}
        self.x = [p.matrix(p.fixed, visits, study.ids) for p in own]
        self.z = [p.matrix(p.random, visits, study.ids) for p in own]
        forms = [frozen.form.predictor(*p.key) for p in own]
        self.fixed = [np.array(form.fixed, int) for form in forms]
        # The subjects' effects absorb their centres'.
        self.effects = [
            np.array(f.effects[: len(z)], int) for f, z in zip(forms, self.z, strict=True)
        ]
        self.extras = [k for k in self.form.extras if isinstance(k, int)]
        self.centres, self.sizes = np.array([marker.typical(name) for name in marker.predictors]).T

    def start(self, values: np.ndarray) -> None:
        extras = rough_extras(self.marker, self.observed.y)
        for k, value in zip(self.form.extras, extras, strict=True):
            if isinstance(k, int):
                values[k] = value

    def fixed_part(self, values: np.ndarray) -> np.ndarray:
        return np.array([values[k] @ x for k, x in zip(self.fixed, self.x, strict=True)])

    def predictors(self, values: np.ndarray, b: np.ndarray) -> np.ndarray:
        both = zip(self.effects, self.z, strict=True)
        return np.asarray(
            self.fixed_part(values) + [(b[k].take(self.subject, 1) * z).sum(0) for k, z in both]
        )

    def log_density(self, values: np.ndarray, eta: np.ndarray) -> np.ndarray:
        variables = self.leaves | dict(zip(self.marker.predictors, eta, strict=True))
        m, extras = family_parameters(self.whole, self.form, values, variables)
        y, offset, known = self.observed
        return np.asarray(self.marker.family.log_density(y, m + offset, extras, known))

    def refit_extras(self, values: np.ndarray, total: Callable[[np.ndarray], float]) -> None:
        """One Newton step in each, for a `total` log-likelihood of the values."""
        for position, k in enumerate(self.extras):

            def moved(step: float, k: int = k, position: int = position) -> np.ndarray:
                new = values.copy()
                if not self.marker.family.ordered:
                    new[k] *= np.exp(step)
                else:  # a gap between cutpoints stays positive
                    gap = (values[k] - values[k - 1]) * np.expm1(step) if position else step
                    new[self.extras[position:]] += gap
                return new

            values[:] = moved(newtons_step(lambda step: total(moved(step)), 0.05, 0.25))

    def add_ridge(self, ridge: np.ndarray, anchor: np.ndarray) -> None:
        """A precision and a centre. They keep finite a separated binary marker, and a parameter
        that the data bound on one side only."""
        for predictor, own, centre, scale in zip(
            self.marker.predictors.values(), self.fixed, self.centres, self.sizes, strict=True
        ):
            standard = np.linalg.inv(to_users_units(predictor.fixed, self.marker.constants.scaling))
            if predictor.name == MAIN:
                standard = standard[[bool(c.pieces) for c in predictor.fixed]] / (10 * scale)
            else:
                standard, anchor[own[0]] = standard / (2 * scale), centre
            ridge[np.ix_(own, own)] = standard.T @ standard
