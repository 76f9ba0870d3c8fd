"""Convergence diagnostics, and the rule for when draws are enough.

They are as Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021) define them, in
"Rank-normalization, folding, and localization: an improved R-hat". Each chain is split in half, and

    R-hat = √(total variance / variance within chains),    ESS = draws / (1 + 2 Σₜ ρₜ),

where ρₜ is the autocorrelation at lag t. R-hat and the bulk ESS are of the ranks' normal scores.
The tail ESS is of whether a draw is below the 5% or the 95% quantile. ArviZ gives the same figures,
but takes a second to import.
"""

from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jointfit.errors import listing

# These two are that paper's recommendations for four chains.
MOST_R_HAT = 1.01
LEAST_ESS = 400
MOST_SUBJECT_R_HAT = 1.1  # It is the largest of up to millions, so chance takes it further.
_TAILS = (0.05, 0.95)
_PARAMETERS_AT_ONCE = 64  # This bounds the memory when there are thousands of centres.
_MOST_NAMED = 3  # parameters in a message


class Diagnostics(NamedTuple):
    """One of each for every parameter."""

    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray
    mcse: np.ndarray  # the Monte Carlo standard error of the mean

    @classmethod
    def of(cls, draws: np.ndarray) -> "Diagnostics":
        """`draws` is [chain, draw, parameter]."""
        starts = range(0, draws.shape[-1], _PARAMETERS_AT_ONCE)
        parts = [_diagnose(draws[..., k : k + _PARAMETERS_AT_ONCE]) for k in starts]
        return cls(*np.concatenate(parts, 1))

    @property
    def least_ess(self) -> np.ndarray:
        return np.nan_to_num(np.minimum(self.ess_bulk, self.ess_tail))

    @property
    def converged(self) -> bool:
        return bool((self.r_hat <= MOST_R_HAT).all() and (self.least_ess >= LEAST_ESS).all())

    def problems(self, names: Sequence[str]) -> list[str]:
        problems = []
        is_unmixed = ~(self.r_hat <= MOST_R_HAT)  # This is true for NaN.
        if is_unmixed.any():
            which = listing(np.array(names)[is_unmixed], _MOST_NAMED)
            problems.append(f"R-hat is up to {self.r_hat.max():.3f}, over {MOST_R_HAT} ({which})")
        is_short = self.least_ess < LEAST_ESS
        if is_short.any():
            which = listing(np.array(names)[is_short], _MOST_NAMED)
            problems.append(
                f"the effective sample size is down to {self.least_ess.min():.0f}, under "
                f"{LEAST_ESS} ({which})"
            )
        return problems


def _diagnose(draws: np.ndarray) -> Diagnostics:
    series = np.moveaxis(draws, -1, 0)
    pooled = series.reshape(len(series), -1)
    half = series.shape[-1] // 2
    split = np.concatenate([series[..., :half], series[..., -half:]], 1)
    low, high = np.quantile(pooled, _TAILS, axis=1)[..., None, None]
    with np.errstate(all="ignore"):
        bulk = _normal_scores(split)
        # Distances from the median show chains that agree in their place but not in their spread.
        folded = _normal_scores(abs(split - np.median(split, (1, 2), keepdims=True)))
        return Diagnostics(
            ess_bulk=effective_size(bulk),
            ess_tail=np.minimum(effective_size(split <= low), effective_size(split <= high)),
            r_hat=np.maximum(_r_hat(bulk), _r_hat(folded)),
            mcse=pooled.std(1, ddof=1) / np.sqrt(effective_size(split)),
        )


@cache
def _blom_scores(count: int) -> np.ndarray:
    """Φ⁻¹((rank − 3/8) / (count + 1/4)) at the ranks 1, 1.5, 2, ..., since ties give halves."""
    ranks = (twice / 2 for twice in range(2, 2 * count + 1))
    return np.array([NormalDist().inv_cdf((rank - 3 / 8) / (count + 1 / 4)) for rank in ranks])


def _normal_scores(series: np.ndarray) -> np.ndarray:
    """Of each parameter's ranks among all its chains. Tied draws get their mean rank."""
    pooled = series.reshape(len(series), -1)
    order = pooled.argsort(1)
    position = np.arange(pooled.shape[1])
    is_edge = np.diff(np.take_along_axis(pooled, order, 1), prepend=np.nan, append=np.nan) != 0
    # For each sorted draw, these are the first and the last position of its run of ties.
    first = np.maximum.accumulate(np.where(is_edge[:, :-1], position, 0), 1)
    ends = np.where(is_edge[:, 1:], position, position[-1])
    last = np.minimum.accumulate(ends[:, ::-1], 1)[:, ::-1]
    scores = np.empty(pooled.shape)
    np.put_along_axis(scores, order, _blom_scores(pooled.shape[1])[first + last], 1)
    return scores.reshape(series.shape)


def _r_hat(series: np.ndarray) -> np.ndarray:
    length = series.shape[-1]
    within = series.var(-1, ddof=1).mean(-1)
    between = series.mean(-1).var(-1, ddof=1)
    return np.asarray(np.sqrt((length - 1) / length + between / within))


def _autocorrelations(series: np.ndarray) -> np.ndarray:
    """[parameter, lag]. Any disagreement between the chains raises them."""
    length = series.shape[-1]
    means = series.mean(-1, keepdims=True)
    power = (abs(np.fft.rfft(series - means, 2 * length)) ** 2).mean(1)
    covariances = np.fft.irfft(power)[:, :length] / length
    within = covariances[:, :1] * length / (length - 1)
    total = covariances[:, :1] + means.var(1, ddof=1)
    rho: np.ndarray = 1 - (within - covariances) / total
    rho[:, 0] = 1
    return rho


def effective_size(series: np.ndarray) -> np.ndarray:
    """Of [parameter, chain, draw], by Geyer's (1992) initial monotone sequence.

    A reversible chain's sums ρ₂ₖ + ρ₂ₖ₊₁ are positive and falling. So their estimates are made to
    fall, and are added up only until the first that is negative.
    """
    _, chains, length = series.shape
    rho = _autocorrelations(series)
    count = max((length - 1) // 2, 1)
    pairs = rho[:, : 2 * count].reshape(len(rho), count, 2).sum(-1)
    end = np.minimum(np.cumprod(pairs > 0, 1).sum(1, keepdims=True), count - 1)
    summed = np.where(np.arange(count) < end, np.minimum.accumulate(pairs, 1), 0).sum(1)
    # As in Stan, the next even lag counts if it is positive, and the answer is capped. Both steady
    # the estimate for chains whose draws alternate.
    next_even = np.maximum(np.take_along_axis(rho, 2 * end, 1)[:, 0], 0)
    draws_per_effective = np.maximum(2 * summed - 1 + next_even, 1 / np.log10(chains * length))
    return np.asarray(chains * length / draws_per_effective)
