"""Response surfaces: a quantity at every posterior draw, from its values at a few of them.

On a scale without bounds, such as a risk's log odds, an integral over the random effects is a
smooth function f(θ). It is fitted by least squares (Box and Draper 1987), as

    f(θ) ≈ level + u + bend × u²,    with the *index*    u = c′ basis(θ) + w × guide(θ).

The basis is a plane or a quadratic in θ. The guide, if there is one, is the same integral by a
cheaper rule, which knows what the basis lacks. The bend takes up a link that is not quite right.

Values have the axes [draw, quantity, member], and each quantity of each member is fitted alone.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

_NO_SPREAD = 1e-18  # A sum of squares below this is rounding, and gets no coefficient.


@dataclass(frozen=True)
class Regression:
    """What all the fits through one set of draws have in common."""

    draws: np.ndarray  # their positions
    basis: np.ndarray  # [draw, term], at every draw. The first term is the constant.

    @cached_property
    def least_squares(self) -> np.ndarray:
        """[term, fitted draw]: from values to coefficients."""
        return np.linalg.pinv(self.basis[self.draws])

    @cached_property
    def leverage(self) -> float:
        """The variance of a fitted value over that of a residual, on average over all the draws.

        That is tr(M (X′X)⁻¹), where X is the basis at the fitted draws and M its moments at all.
        """
        moments = self.basis.T @ self.basis / len(self.basis)
        return float(((moments @ self.least_squares) * self.least_squares).sum())

    @property
    def spare(self) -> int:
        """The residuals' degrees of freedom, after the guide and the bend."""
        return len(self.draws) - self.basis.shape[1] - 2

    def coefficients(self, values: np.ndarray) -> np.ndarray:
        return np.tensordot(self.least_squares, values, 1)

    def fitted(self, coefficients: np.ndarray) -> np.ndarray:
        return np.tensordot(self.basis[self.draws], coefficients, 1)

    def residuals(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values - self.fitted(self.coefficients(values)))


class Surface(NamedTuple):
    coefficients: np.ndarray  # c, as [term, quantity, member]
    guide_weight: np.ndarray  # w. This and the rest are [quantity, member].
    level: np.ndarray
    bend: np.ndarray

    def of(self, members: np.ndarray | slice) -> "Surface":
        return Surface(*(part[..., members] for part in self))

    def index_at(self, basis: np.ndarray, guide: np.ndarray | None = None) -> np.ndarray:
        index = np.tensordot(basis, self.coefficients, 1)
        return index if guide is None else np.asarray(index + self.guide_weight * guide)

    def at(self, index: np.ndarray) -> np.ndarray:
        """f. It is flat past the vertex, u = −1 / (2 bend), so that it keeps the index's order."""
        if (is_past := self.bend * index < -0.5).any():
            with np.errstate(divide="ignore"):
                index = np.where(is_past, -0.5 / self.bend, index)
        return np.asarray(self.level + index * (1 + self.bend * index))


def slope(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of y on x, through the origin."""
    return np.asarray((x * y).sum(0) / ((x * x).sum(0) + _NO_SPREAD))


def fitted_surface(
    regression: Regression, values: np.ndarray, guide: np.ndarray | None = None
) -> tuple[Surface, np.ndarray]:
    """The surface through the values at the regression's draws, and its residuals there.

    The bend is the coefficient of the square of a first index, which is fitted without it. That is
    Tukey's (1949) one degree of freedom for non-additivity. The residuals are from the final f.

    The guide and the square differ between members. So each one's coefficient is the slope on
    its residuals from the shared basis, by the Frisch-Waugh-Lovell theorem.
    """
    beyond_basis = None if guide is None else regression.residuals(guide)

    def linear_fit(y: np.ndarray) -> Surface:
        zeros = np.zeros(y.shape[1:])
        if guide is None or beyond_basis is None:
            return Surface(regression.coefficients(y), zeros, zeros, zeros)
        weight = slope(beyond_basis, y)
        return Surface(regression.coefficients(y - weight * guide), weight, zeros, zeros)

    basis = regression.basis[regression.draws]
    level = values.mean(0)
    deviations = values - level
    square = linear_fit(deviations).index_at(basis, guide) ** 2
    square_beyond_fit = square - linear_fit(square).index_at(basis, guide)
    bend = slope(square_beyond_fit, deviations)
    surface = linear_fit(deviations - bend * square)._replace(level=level, bend=bend)
    return surface, values - surface.at(surface.index_at(basis, guide))
