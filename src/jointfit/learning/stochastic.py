"""A quick fit of one marker, by stochastic EM (Kuhn and Lavielle 2005).

It needs no derivative and no normal approximation, both of which an explosive curve defeats.
"""

import numpy as np

from jointfit.data.study import Study
from jointfit.latent.normal import Normal, times
from jointfit.learning.curves import Pooled
from jointfit.learning.marker_fit import MarkerFit, newtons_step
from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import FrozenMarker
from jointfit.terms.scaling import to_users_units

_ITERATIONS, _AVERAGED = 120, 30
_COOLING = 0.93  # the least share of a variance that one iteration keeps


class StochasticFit(MarkerFit):
    def __init__(self, frozen: FrozenModel, marker: FrozenMarker, study: Study, size: int) -> None:
        super().__init__(frozen, marker, study)
        if marker.curves:
            self.centres[: len(marker.spec.parameters)] = Pooled(frozen, marker, study).start()
        self.own, self.rng = np.concatenate(self.effects), np.random.default_rng(0)
        self.ridge, self.anchor = np.zeros((size, size)), np.zeros(size)
        self.add_ridge(self.ridge, self.anchor)
        self.values, self.b = self.anchor.copy(), np.zeros((self.own.max() + 1, self.count))
        self.start(self.values)
        if not marker.curves:
            rough = marker.rough(self.observed)
            self.values[self.fixed[0]] = np.linalg.lstsq(self.x[0].T, rough)[0]
        basis = frozen.effect_basis[np.ix_(self.own, self.own)]
        self.covariance, blocks = basis @ basis.T, [frozen.effects[k].block for k in self.own]
        self.free = np.equal.outer(blocks, blocks)
        self.positive = [p.kind == "unknown" and p.positive for p in frozen.parameters[:size]]
        # A coefficient that only shifts a random effect is found by regression. The rest climb.
        self.shifts: dict[int, dict[int, np.ndarray]] = {}
        self.directions: list[np.ndarray] = []
        for j, predictor in enumerate(marker.predictors.values()):
            axes = to_users_units(predictor.fixed, marker.constants.scaling).T * self.sizes[j]
            for k, x, axis in zip(self.fixed[j], self.x[j], axes, strict=True):
                for effect, z in zip(self.effects[j], self.z[j], strict=True):
                    xz, zz = (np.bincount(self.subject, own * z, self.count) for own in (x, z))
                    if np.allclose((ratio := xz / (zz + 1e-300))[self.subject] * z, x, atol=0):
                        self.shifts.setdefault(effect, {})[k] = ratio
                        break
                else:
                    self.directions.append(axis @ np.eye(size)[self.fixed[j]])

    def _each(self, values: np.ndarray, b: np.ndarray) -> np.ndarray:
        found = self.log_density(values, self.predictors(values, b))
        return np.bincount(self.subject, np.fmax(found, -1e12), self.count)

    def _total(self, values: np.ndarray) -> float:
        gap = values - self.anchor
        return float(self._each(values, self.b).sum() - gap @ self.ridge @ gap / 2)

    def _move_subjects(self) -> None:
        """Metropolis steps of many lengths: of all the effects, and then of each."""
        precision, q = np.linalg.inv(self.covariance), len(self.own)

        def height(b: np.ndarray) -> np.ndarray:
            return self._each(self.values, b) - (b[self.own] * (precision @ b[self.own])).sum(0) / 2

        here, factor = height(self.b), np.linalg.cholesky(self.covariance)
        for moving in (*np.ones((2, q)), *np.eye(q)):
            lengths, new = 10 ** self.rng.uniform(-1.2, 0.2, self.count), self.b.copy()
            new[self.own] += (
                moving[:, None] * factor @ self.rng.normal(size=(q, self.count)) * lengths
            )
            better = (there := height(new)) - here + self.rng.exponential(size=self.count) > 0
            self.b, here = np.where(better, new, self.b), np.where(better, there, here)

    def _move_parameters(self) -> None:
        values = self.values
        for effect, columns in self.shifts.items():
            own, design = list(columns), np.array(list(columns.values()))
            shift = np.linalg.lstsq(design.T, self.b[effect])[0]
            shift = np.maximum(shift, np.where(self.positive, -values / 2, -np.inf)[own])
            values[own] += shift
            self.b[effect] -= shift @ design
        for axis in self.directions:
            step = newtons_step(lambda step: self._total(values + step * axis), 0.02, 0.2)  # noqa: B023
            values += np.maximum(step * axis, np.where(self.positive, -values / 2, -np.inf))
        self.refit_extras(values, self._total)
        b, old = self.b[self.own], np.diag(self.covariance)
        found = (b @ b.T + np.diag(old)) / (self.count + 1) * self.free
        self.covariance = found + np.diag(np.maximum(_COOLING * old - np.diag(found), 0))

    def run(self) -> tuple[np.ndarray, np.ndarray, Normal]:
        """The values, the covariance of the marker's effects, and each subject's."""
        kept: list[tuple[np.ndarray, ...]] = []
        with np.errstate(all="ignore"):
            for _ in range(_ITERATIONS):
                self._move_subjects()
                self._move_parameters()
                kept = [
                    *kept[1 - _AVERAGED :],
                    (self.values.copy(), self.covariance, self.b[self.own]),
                ]
        values, covariances, b = map(np.array, zip(*kept, strict=True))
        gaps, covariance = b - b.mean(0), covariances.mean(0)
        own = np.einsum("kin,kjn->nij", gaps, gaps) / len(b) + covariance / 100
        precision = np.linalg.inv(own).transpose(1, 2, 0)
        return values.mean(0), covariance, Normal(precision, times(precision, b.mean(0)))
