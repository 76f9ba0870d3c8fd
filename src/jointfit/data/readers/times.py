"""Dates and durations, from the ways in which files store them."""

import datetime as dt

import numpy as np
import pandas as pd

from jointfit.data.readers.sheet import MISSING
from jointfit.errors import InputError, listing

DAY = 86_400
_MOST_SECONDS = 1e12  # beyond any calendar, and within NumPy's range


def durations(seconds: np.ndarray, where: str) -> np.ndarray:
    if (beyond := np.abs(seconds) > _MOST_SECONDS).any():
        raise InputError(
            f"{where} has an infinite or impossible date or duration in rows "
            f"{listing(np.flatnonzero(beyond) + 1)}. Correct it, or make it missing."
        )
    missing = np.isnan(seconds)
    found = np.round(np.where(missing, 0, seconds) * 1e6).astype("int64").astype("m8[us]")
    found[missing] = np.timedelta64("NaT", "us")
    return found


def instants(seconds: np.ndarray, epoch: str, where: str) -> np.ndarray:
    return np.asarray(np.datetime64(epoch, "us") + durations(seconds, where))


def with_durations(frame: pd.DataFrame) -> pd.DataFrame:
    """Give a column of Python's durations their type. Excel stores 2:30 hours as a time of day."""
    frame = frame.copy(deep=False)
    for k in np.flatnonzero([pd.api.types.is_object_dtype(dtype) for dtype in frame.dtypes]):
        cells = frame.iloc[:, k].to_numpy()
        if all(map(_could_be_duration, cells)) and any(map(_is_duration, cells)):
            spans = [
                str(c) if isinstance(c, dt.time) else c if _is_duration(c) else None for c in cells
            ]
            frame.isetitem(int(k), pd.to_timedelta(spans).array)
    return frame


def _is_duration(cell: object) -> bool:
    return isinstance(cell, dt.timedelta | np.timedelta64) or (
        isinstance(cell, dt.time) and cell.tzinfo is None
    )


def _could_be_duration(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.strip().casefold() in MISSING
    return _is_duration(cell) or pd.isna(cell) is True
