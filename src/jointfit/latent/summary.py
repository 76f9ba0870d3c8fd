"""Some quantities of some subjects at every draw of θ, and their estimates and intervals.

A cohort's risks at every draw would be hundreds of millions of numbers. So most subjects are held
as the coefficients of a response surface, and are described a few at a time.

The estimate is the mean over the draws, and the interval is their quantiles. The mean's Monte Carlo
error is by the method of batch means: the SD of the batches' means, over the root of their number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jointfit.latent.surfaces import Surface

_NUMBERS_AT_ONCE = 200_000  # of a surface's values, so that they are sorted within the cache
# With more values than this, a surface's mean is taken over bins of equal probability, so that the
# inverse link is not needed at every draw. Only its curvature within a bin is lost.
_MOST_ONE_BY_ONE, _BINS = 1_000_000, 50
# Of consecutive draws. More would steady the Monte Carlo error, but each must outlast the chain's
# autocorrelation.
BATCHES = 40


def _identity(values: np.ndarray) -> np.ndarray:
    return np.copy(values)


class Scale(NamedTuple):
    """On which a quantity has no bounds, and how closely the ends of its interval are wanted."""

    link: Callable[[np.ndarray], np.ndarray] = _identity
    inverse: Callable[[np.ndarray], np.ndarray] = _identity
    negligible: float = 1e-9  # An error this small is allowed, however small the posterior SD.
    is_relative: bool = False  # whether the error of a value above 1 is taken as a share of it
    # The error that is allowed, in posterior SDs. By default it is about the Monte Carlo error of
    # the end of a 95% interval, from 700 effective draws.
    in_sds: float = 0.1


class Described(NamedTuple):
    """Each is [quantity, member], on the natural scale."""

    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    mcse: np.ndarray


class OnSurface(NamedTuple):
    members: np.ndarray
    surface: Surface  # with no guide
    basis: np.ndarray

    def linked(self) -> np.ndarray:
        return self.surface.at(self.surface.index_at(self.basis))

    def is_finite(self) -> np.ndarray:
        return np.asarray(np.isfinite(self.surface.coefficients + self.surface.bend).all((0, 1)))

    def described(self, scale: Scale, shares: np.ndarray) -> np.ndarray:
        """The quantity rises with the index. So only that is sorted, and few values are linked."""
        index_at_ends, index_in_bins, bin_shares = self._distribution_of_index(shares)
        lower, upper = scale.inverse(self.surface.at(index_at_ends))
        in_bins = scale.inverse(self.surface.at(index_in_bins))
        mean = np.tensordot(bin_shares, in_bins, 1)

        # The index is linear in the basis, so its batch means follow from the basis's. The delta
        # method takes their error to the natural scale.
        basis_in_batches, _ = _means_of_runs(self.basis.T, BATCHES)
        index_mcse = _mcse(self.surface.index_at(basis_in_batches.T))
        with np.errstate(all="ignore"):
            slope = np.nan_to_num(in_bins.std(0) / index_in_bins.std(0))
        return np.array([mean, lower, upper, slope * index_mcse])

    def _distribution_of_index(
        self, shares: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its quantiles and its means in bins, as [..., quantity, member], and the bins' shares."""
        terms, *shape = self.surface.coefficients.shape
        rows = self.surface.coefficients.reshape(terms, -1).T
        at_once = max(1, _NUMBERS_AT_ONCE // len(self.basis))
        bins = _BINS if len(rows) * len(self.basis) > _MOST_ONE_BY_ONE else len(self.basis)
        quantiles = []
        bin_means = []
        for some in np.split(rows, range(at_once, len(rows), at_once)):
            index = some @ self.basis.T
            index.sort()
            quantiles.append(_quantiles(index, shares))
            means, bin_shares = _means_of_runs(index, bins)
            bin_means.append(means)
        at_ends = np.concatenate(quantiles).T.reshape(-1, *shape)
        in_bins = np.concatenate(bin_means).T.reshape(-1, *shape)
        return at_ends, in_bins, bin_shares


class AtEveryDraw(NamedTuple):
    members: np.ndarray
    values: np.ndarray  # [draw, quantity, member], on the scale of the link

    def linked(self) -> np.ndarray:
        return self.values

    def is_finite(self) -> np.ndarray:
        return np.asarray(np.isfinite(self.values).all((0, 1)))

    def described(self, scale: Scale, shares: np.ndarray) -> np.ndarray:
        values = np.array(np.moveaxis(scale.inverse(self.values), 0, -1), order="C")
        batch_means, _ = _means_of_runs(values, BATCHES)
        mcse = _mcse(np.moveaxis(batch_means, -1, 0))
        values.sort()
        lower, upper = np.moveaxis(_quantiles(values, shares), -1, 0)
        return np.array([values.mean(-1), lower, upper, mcse])


@dataclass(frozen=True)
class Summary:
    parts: Sequence[OnSurface | AtEveryDraw]  # Each member is in one of them.
    scale: Scale
    # These are [quantity, member], on the natural scale. The first is the likely error of the
    # estimate. It has a sign, so that it can be summed over subjects. The second is how far
    # an interval's end may be beyond its allowance, which is 0 unless the budget ran out.
    error: np.ndarray
    roughness: np.ndarray

    def errors(self) -> np.ndarray:
        """Each member's largest."""
        return np.asarray((abs(self.error) + self.roughness).max(0))

    def is_finite(self) -> np.ndarray:
        return self._gathered([part.is_finite() for part in self.parts])

    def draws(self) -> np.ndarray:
        """[draw, quantity, member]."""
        return self.scale.inverse(self._gathered([part.linked() for part in self.parts]))

    def described(self, level: float) -> Described:
        """The mean, the equal-tailed interval and the mean's Monte Carlo error."""
        shares = np.array([1 - level, 1 + level]) / 2
        by_part = [part.described(self.scale, shares) for part in self.parts]
        return Described(*self._gathered(by_part))

    def _gathered(self, by_part: Sequence[np.ndarray]) -> np.ndarray:
        if len(by_part) == 1:
            return by_part[0]
        order = np.argsort(np.concatenate([part.members for part in self.parts]))
        return np.asarray(np.concatenate(by_part, -1)[..., order])


def _quantiles(ordered: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """As NumPy's, along a last axis that is sorted already."""
    last = ordered.shape[-1] - 1
    fractions, ranks = np.modf(shares * last)
    below = ordered[..., ranks.astype(int)]
    above = ordered[..., np.minimum(ranks.astype(int) + 1, last)]
    return np.asarray(below + fractions * (above - below))


def _means_of_runs(values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Of runs of nearly equal length along the last axis, and each run's share of it."""
    count = values.shape[-1]
    edges = np.linspace(0, count, min(most, count) + 1).astype(int)
    lengths = np.diff(edges)
    return np.add.reduceat(values, edges[:-1], -1) / lengths, lengths / count


def _mcse(batches: np.ndarray) -> np.ndarray:
    """From batch means along the first axis. A single draw is given an error of 0."""
    ddof = 1 if len(batches) > 1 else 0
    return np.asarray(batches.std(0, ddof=ddof) / np.sqrt(len(batches)))
