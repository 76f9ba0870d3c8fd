"""Posterior draws, and the small sets of them that can speak for all."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from jointfit.data.centres import centre_numbers
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.likelihood.population import Population, constrain, population, unconstrain
from jointfit.structure.model import FrozenModel

FEW = 16


def evenly(count: int, of: int) -> np.ndarray:
    return np.linspace(0, of - 1, min(count, of)).astype(int)


class Regression(NamedTuple):
    degree: int
    some: np.ndarray  # positions of draws
    basis: np.ndarray  # at every draw: a constant, the whitened parameters, and their products
    fit: np.ndarray  # from values at some draws to coefficients


class Draws:
    """Draws of the parameters. Position -1 is their mean."""

    def __init__(self, frozen: FrozenModel, values: np.ndarray, few: int = FEW) -> None:
        if not isinstance(few, int) or few < FEW:
            raise InputError(f"'draws' must be a whole number of at least {FEW}.")
        self.frozen, self.values, self.typical = frozen, values, values.mean(0)
        self.few = np.append(-1, evenly(few - 1, len(values)))
        self.others = (evenly(FEW + 1, len(values))[1:] - len(values) // (3 * FEW) - 1).clip(0)
        self._given = population(frozen.form, np.vstack([values, self.typical]))

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def for_new_centre(self) -> "Draws":
        frozen = self.frozen.for_new_centre
        return Draws(frozen, self.values[:, : frozen.form.size], max(FEW, len(self.few)))

    def by_centre(self, study: Study) -> list[tuple["Draws", np.ndarray]]:
        """The subjects of known centres and those of new ones, each with the draws for them."""
        if not self.frozen.form.centres:
            return [(self, np.arange(len(study)))]
        is_new = centre_numbers(self.frozen.spec, study, self.frozen.constants.centres) < 0
        return [
            (self.for_new_centre if kind else self, np.flatnonzero(is_new == kind))
            for kind in np.unique(is_new)
        ]

    def given(self, positions: np.ndarray | int) -> Population:
        return Population(*(part[positions] for part in self._given))

    @cached_property
    def _theta(self) -> np.ndarray:
        frozen = self.frozen
        return unconstrain(frozen.form, frozen.coordinates, np.vstack([self.values, self.typical]))

    @cached_property
    def regressions(self) -> list[Regression]:
        """In a large study, any quantity is nearly linear in the parameters, and in a modest one
        nearly quadratic. Each is offered if it needs few of the draws."""
        theta = np.vstack([self.values, self.typical])  # in which log hazards are linear
        positive = [p.positive for p in self.frozen.parameters]
        theta[:, positive] = np.log(theta[:, positive])
        theta -= theta.mean(0)
        size, found = theta.shape[1], []
        for degree, count, share in ((1, 2 * size + 24, 1 / 6), (2, size * (size + 3) + 24, 0.4)):
            if not (len(self.few) <= count <= share * len(self) and theta.std(0).all()):
                break
            x, (i, j) = np.linalg.qr(theta)[0] * len(theta) ** 0.5, np.triu_indices(size)
            # Even a line takes the total log-likelihood's own curvature.
            curved = x[:, i] * x[:, j] if degree > 1 else (x**2).sum(1)
            basis = np.column_stack([np.ones(len(x)), x, curved])
            some = np.setdiff1d(evenly(count, len(self) - 1) + 1, self.few)
            found.append(Regression(degree, some, basis, np.linalg.pinv(basis[some])))
        return found

    def matched(self, count: int) -> "Draws":
        """Evenly spaced draws, moved slightly to have the mean and covariance of all."""
        if count >= len(self):
            return self
        frozen, theta = self.frozen, self._theta[:-1]
        chosen = theta[evenly(count, len(theta))]
        chosen = chosen - chosen.mean(0)
        if count > 3 * theta.shape[1]:
            jitter = 1e-14 * np.eye(theta.shape[1])
            few, every = (np.linalg.cholesky(np.cov(x.T, ddof=0) + jitter) for x in (chosen, theta))
            chosen = (every @ np.linalg.solve(few, chosen.T)).T
        return Draws(
            frozen, constrain(frozen.form, frozen.coordinates, chosen + theta.mean(0)).values
        )
