"""Draws, over the first axis, as estimates with intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jointfit.errors import InputError

_BATCHES = 40
_MOST_ROWS = 20_000_000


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


def require_room(rows: int) -> None:
    if rows > _MOST_ROWS:
        raise InputError(
            f"This needs {rows:,} draws to be held, and the limit is {_MOST_ROWS:,}. Ask for "
            "fewer subjects or times at once."
        )


def each_draw(head: Mapping[str, Any], draws: np.ndarray, name: str = "estimate") -> pd.DataFrame:
    """`draws` is [draw, row], and `head` names the rows."""
    require_room(draws.size)
    draw, row = np.indices(draws.shape).reshape(2, -1)
    table = pd.DataFrame(dict(head), range(draws.shape[1])).iloc[row].reset_index(drop=True)
    return table.assign(**{"draw": draw, name: draws.ravel()})


def tabulated(
    head: Mapping[str, Any], draws: np.ndarray, level: float | None, name: str = "estimate"
) -> pd.DataFrame:
    """With no level, here and wherever a level may be None, it has a row for each draw."""
    if level is None:
        return each_draw(head, draws, name)
    known = np.nan_to_num(draws)
    found = described(known, level, name) | {"p_positive": np.mean(known > 0, 0)}
    return pd.DataFrame(dict(head) | {k: v + 0 * draws[0] for k, v in found.items()})


def ratios(logs: np.ndarray, level: float, name: str) -> dict[str, np.ndarray]:
    """The median of a ratio, from draws of its logarithm."""
    with np.errstate(over="ignore", invalid="ignore"):
        found = {
            key: np.exp(v)
            for key, v in ({name: np.median(logs, 0)} | interval(logs, level)).items()
        }
        return found | {"mcse": found[name] * mcse(logs) * np.sqrt(np.pi / 2)}


def ratio_table(
    head: Mapping[str, Any], logs: np.ndarray, level: float | None, name: str
) -> pd.DataFrame:
    if level is None:
        return each_draw(head, np.exp(logs), name)
    return pd.DataFrame(dict(head) | ratios(logs, level, name))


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
