"""Convergence diagnostics, and the rule for when draws are enough."""

from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jointfit.errors import listing

MOST_R_HAT = 1.01
LEAST_ESS = 400
MOST_SUBJECT_R_HAT = 1.1  # it is the largest of up to millions, so chance takes it further


class Diagnostics(NamedTuple):
    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray
    mcse: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> "Diagnostics":
        """`draws` is [chain, draw, parameter]."""
        parts = [_diagnose(draws[..., k : k + 64]) for k in range(0, draws.shape[-1], 64)]
        return cls(*np.concatenate(parts, 1))

    @property
    def least_ess(self) -> np.ndarray:
        return np.nan_to_num(np.minimum(self.ess_bulk, self.ess_tail))

    @property
    def converged(self) -> bool:
        return bool((self.r_hat <= MOST_R_HAT).all() and (self.least_ess >= LEAST_ESS).all())

    def problems(self, names: Sequence[str]) -> list[str]:
        found = []
        if (bad := ~(self.r_hat <= MOST_R_HAT)).any():
            which = listing(np.array(names)[bad], 3)
            found.append(f"R-hat is up to {self.r_hat.max():.3f}, over {MOST_R_HAT} ({which})")
        if (bad := self.least_ess < LEAST_ESS).any():
            which = listing(np.array(names)[bad], 3)
            found.append(
                f"the effective sample size is down to {self.least_ess.min():.0f}, under "
                f"{LEAST_ESS} ({which})"
            )
        return found


def _diagnose(draws: np.ndarray) -> np.ndarray:
    """As Vehtari et al. (2021) define them. ArviZ gives the same, but takes a second to import."""
    series = np.moveaxis(draws, -1, 0)
    half, flat = series.shape[-1] // 2, series.reshape(len(series), -1)
    split = np.concatenate([series[..., :half], series[..., -half:]], 1)
    low, high = np.quantile(flat, [0.05, 0.95], axis=1)[..., None, None]
    with np.errstate(all="ignore"):
        bulk, folded = (
            _normal_scores(split),
            _normal_scores(abs(split - np.median(split, (1, 2), keepdims=True))),
        )
        tail = np.minimum(effective_size(split <= low), effective_size(split <= high))
        mcse = flat.std(1, ddof=1) / np.sqrt(effective_size(split))
        return np.array(
            [effective_size(bulk), tail, np.maximum(_r_hat(bulk), _r_hat(folded)), mcse]
        )


@cache
def _scores(count: int) -> np.ndarray:
    """For twice the rank, since ties give halves."""
    return np.array(
        [NormalDist().inv_cdf((k / 2 - 3 / 8) / (count + 1 / 4)) for k in range(2, 2 * count + 1)]
    )


def _normal_scores(series: np.ndarray) -> np.ndarray:
    flat = series.reshape(len(series), -1)
    order, position = flat.argsort(1), np.arange(flat.shape[1])
    new = np.diff(np.take_along_axis(flat, order, 1), prepend=np.nan, append=np.nan) != 0
    first = np.maximum.accumulate(np.where(new[:, :-1], position, 0), 1)
    last = np.minimum.accumulate(np.where(new[:, 1:], position, position[-1])[:, ::-1], 1)[:, ::-1]
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, _scores(flat.shape[1])[first + last], 1)
    return scores.reshape(series.shape)


def _r_hat(series: np.ndarray) -> np.ndarray:
    n, within = series.shape[-1], series.var(-1, ddof=1).mean(-1)
    return np.asarray(np.sqrt((n - 1) / n + series.mean(-1).var(-1, ddof=1) / within))


def effective_size(series: np.ndarray) -> np.ndarray:
    """Of [parameter, chain, draw], by Geyer's initial monotone sequence."""
    (_, chains, n), means = series.shape, series.mean(-1, keepdims=True)
    power = (abs(np.fft.rfft(series - means, 2 * n)) ** 2).mean(1)
    covariance = np.fft.irfft(power)[:, :n] / n
    variance = covariance[:, :1] + means.var(1, ddof=1)
    rho = 1 - (covariance[:, :1] * n / (n - 1) - covariance) / variance
    rho[:, 0], count = 1, max((n - 1) // 2, 1)
    pairs = rho[:, : 2 * count].reshape(len(rho), count, 2).sum(-1)
    end = np.minimum(np.cumprod(pairs > 0, 1).sum(1, keepdims=True), count - 1)
    kept = np.where(np.arange(count) < end, np.minimum.accumulate(pairs, 1), 0).sum(1)
    tau = 2 * kept - 1 + np.maximum(np.take_along_axis(rho, 2 * end, 1)[:, 0], 0)
    return np.asarray(chains * n / np.maximum(tau, 1 / np.log10(chains * n)))
