"""Pareto-smoothed importance sampling (Vehtari et al. 2024), for all the subjects at once.

ArviZ gives the same, but one subject at a time, which takes longer than fitting a cohort.
"""

import numpy as np


def _pareto(tail: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape and scale of sorted rows, by Zhang and Stephens's (2009) posterior mean."""
    n = tail.shape[1]
    count = 30 + int(n**0.5)
    steps = 1 - np.sqrt(count / (np.arange(count) + 0.5))
    rates = 1 / tail[:, -1] + steps[:, None] / (3 * tail[:, int(n / 4 + 0.5) - 1])
    shapes = np.array([np.log1p(-rate[:, None] * tail).mean(1) for rate in rates])
    profile = n * (np.log(-rates / shapes) - shapes - 1)
    weights = np.exp(profile - profile.max(0))
    rate = (rates * weights).sum(0) / weights.sum(0)
    shape = np.log1p(-rate[:, None] * tail).mean(1)
    return (n * shape + 5) / (n + 10), -shape / rate  # a weak prior draws the shape to 0.5


def left_out(log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log predictive density without its own data, and its Pareto k."""
    draws, lowest = log_likelihood.shape[1], log_likelihood.min(1)
    n = int(min(draws / 5, 3 * draws**0.5))
    ratios = np.sort(np.exp(lowest[:, None] - log_likelihood), 1)
    cutoff, tail = ratios[:, -n - 1, None], ratios[:, -n:]
    with np.errstate(all="ignore"):
        k, scale = (part[:, None] for part in _pareto(tail - cutoff))
        quantiles = scale * np.expm1(-k * np.log1p(-(np.arange(n) + 0.5) / n)) / k
        smoothed = np.where(np.isfinite(k), np.minimum(cutoff + quantiles, 1), tail)
        # A raw ratio times its likelihood is the same at every draw.
        above = draws - n + (smoothed / tail).sum(1)
    # A subject with no data has a constant likelihood, whose weights have no tail to fit.
    k = np.where(ratios[:, 0] > 1 - 1e-6, 0, np.nan_to_num(k[:, 0], nan=np.inf))
    return lowest + np.log(above / (ratios[:, :-n].sum(1) + smoothed.sum(1))), k
