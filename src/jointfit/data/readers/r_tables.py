"""A data frame from R's saveRDS() or save()."""

from pathlib import Path

import numpy as np
import pandas as pd

from jointfit.data.readers.r_objects import RValue, load
from jointfit.data.readers.sheet import LOST_ZONE, Labels, Sheet, Wants, chosen_table, numbered
from jointfit.data.readers.times import DAY, durations, instants
from jointfit.errors import InputError

_SECONDS = {"secs": 1, "mins": 60, "hours": 3600, "days": DAY, "weeks": 7 * DAY}
_IN_SECONDS = {"Duration", "Interval", "ITime"}  # of the packages lubridate and data.table
_EPOCH = "1970-01-01"


def read_r(path: Path, name: str | None, wants: Wants, keeps: Wants) -> Sheet:
    members = list(_data_frame(path, name, wants).members())
    kept = [(title, column) for title, column in members if keeps(title)]
    cells = [_cells(column, f"The column '{title}' of {path}").array for title, column in kept]
    frame = pd.DataFrame(dict(enumerate(cells))).set_axis([title for title, _ in kept], axis=1)
    labels = {title: _labels(column) for title, column in kept}
    return Sheet(numbered(frame), [title for title, _ in members], labels)


def _data_frame(path: Path, name: str | None, wants: Wants) -> RValue:
    saved = load(path)
    objects = [(path.stem, saved)] if "data.frame" in saved.listed("class") else saved.members()
    frames = {title: one for title, one in objects if title and "data.frame" in one.listed("class")}
    if not frames:
        raise InputError(f"{path} does not hold a data frame. Save one with saveRDS().")
    useful = {title: any(wants(c) for c, _ in one.members()) for title, one in frames.items()}
    return frames[chosen_table(path, name, useful, "data frame")]


def _cells(column: RValue, where: str) -> pd.Series:
    classes = set(column.listed("class"))
    if "Period" in classes:
        raise InputError(f"{where} holds periods of no fixed length. Apply as.duration() to it.")
    try:
        values = column.vector()
    except TypeError:
        raise InputError(
            f"{where} is a list, or is raw or complex. Save it as numbers, text or dates."
        ) from None
    if np.prod(column.listed("dim")[1:]) != 1:  # scale() leaves a matrix of one column
        raise InputError(f"{where} is a matrix. Save each of its columns on its own.")
    if "integer64" in classes:  # the package bit64 stores whole numbers in the bits of doubles
        whole = values.view("int64")
        return pd.Series(whole, dtype="Int64").mask(whole == -(2**63))
    if values.dtype.kind == "f":  # R's NA is a NaN that makes arithmetic warn
        values = np.where(np.isnan(values), np.nan, values)
    if "factor" in classes:
        # addNA() makes NA a level, which R prints thus.
        levels = ["<NA>" if level is None else level for level in column.listed("levels")]
        text = pd.Series(values).map(dict(enumerate(levels, 1)))
        return text.astype(pd.CategoricalDtype(list(dict.fromkeys(levels)), "ordered" in classes))
    if "Date" in classes:
        return pd.Series(instants(values.astype(float) * DAY, _EPOCH, where))
    if "POSIXct" in classes:
        zone = next(iter(column.listed("tzone")), "") or LOST_ZONE
        utc = pd.Series(instants(values.astype(float), _EPOCH, where)).dt.tz_localize("UTC")
        return utc.dt.tz_convert(zone)
    if "difftime" in classes or classes & _IN_SECONDS:
        unit = next(iter(column.listed("units")), "secs")
        return pd.Series(durations(values.astype(float) * _SECONDS[unit], where))
    # The package haven keeps SPSS's missing codes.
    cells = pd.Series(values)
    missing = cells.isin(column.listed("na_values"))
    if span := column.listed("na_range"):
        missing |= cells.between(*span)
    return cells.mask(missing)


def _labels(column: RValue) -> Labels:
    labels = column.attribute("labels")
    if labels is None or not {"haven_labelled", "labelled"} & set(column.listed("class")):
        return {}
    pairs = zip(labels.vector().tolist(), labels.listed("names"), strict=False)
    return {code: text for code, text in pairs if not pd.isna(code)}
