"""Draws, over the first axis, as estimates with intervals."""

import numpy as np

from jointfit.errors import InputError

_BATCHES = 40


def tails(level: float) -> np.ndarray:
    if not 0 < level < 1:
        raise InputError(f"An interval's level lies between 0 and 1, as in 0.95; got {level}.")
    return np.array([1 - level, 1 + level]) / 2


def interval(draws: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """Equal-tailed."""
    ordered = np.array(np.moveaxis(draws, 0, -1), order="C")
    ordered.sort()  # NumPy sorts adjacent numbers several times faster than it finds a quantile
    if np.isnan(ordered[..., -1]).any():
        lower, upper = np.nanquantile(ordered, tails(level), -1)
    else:
        shares, ranks = np.modf(tails(level) * (len(draws) - 1))
        pairs = (ordered[..., rank : rank + 2] for rank in ranks.astype(int))
        lower, upper = (np.quantile(*own, -1) for own in zip(pairs, shares, strict=True))
    return {"lower": lower, "upper": upper}


def mcse(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo error of the mean, from the means of batches of consecutive draws."""
    count = min(_BATCHES, len(draws))
    batches = draws[: len(draws) // count * count].reshape(
        count, len(draws) // count, *draws.shape[1:]
    )
    return np.asarray(batches.mean(1).std(0, ddof=1) / np.sqrt(count))


def described(draws: np.ndarray, level: float, name: str = "estimate") -> dict[str, np.ndarray]:
    return {name: draws.mean(0), **interval(draws, level), "mcse": mcse(draws)}


def ratios(logs: np.ndarray, level: float, name: str) -> dict[str, np.ndarray]:
    """The median of a ratio, from draws of its logarithm."""
    with np.errstate(over="ignore", invalid="ignore"):
        found = {
            key: np.exp(v)
            for key, v in ({name: np.median(logs, 0)} | interval(logs, level)).items()
        }
        return found | {"mcse": found[name] * mcse(logs) * np.sqrt(np.pi / 2)}


def weighted_interval(
    weights: np.ndarray, draws: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    """For weights [draw, subject] and draws [draw, quantity, subject]."""
    draws, weights = np.ascontiguousarray(draws.transpose(1, 2, 0)), np.ascontiguousarray(weights.T)
    order, found = draws.argsort(-1), {}
    passed = np.cumsum(np.take_along_axis(weights[None], order, -1), -1)
    for name, share in zip(("lower", "upper", "median"), (*tails(level), 0.5), strict=True):
        rank = (passed[..., :-1] < share).sum(-1, keepdims=True)
        found[name] = np.take_along_axis(draws, np.take_along_axis(order, rank, -1), -1)[..., 0]
    return found
