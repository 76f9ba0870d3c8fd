"""A column's cells as dates. One that could be read in two ways is an error."""

import datetime as dt
import re

import numpy as np
import pandas as pd

from jointfit.data.readers.sheet import LOST_ZONE, MISSING
from jointfit.errors import InputError, listing
from jointfit.spec.expression import label

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEARS = (1800, 2200)  # anything else is a slip, or a code such as 9999-12-31
_FIRST_OF_TWO_DIGITS = 1940
_POSITIONS = {"day-first": (2, 1, 0), "month-first": (2, 0, 1), "year-first": (0, 1, 2)}
_WORD = r"(?:[0-9]{1,4}(?![0-9])|[a-z]{3,9}(?![a-z]))"
_GAP = r"(?:st|nd|rd|th)?[-/., ]{0,3}"
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?:([0-9]{{4}})([0-9]{{2}})([0-9]{{2}})|({_WORD}){_GAP}({_WORD}){_GAP}({_WORD}))"
    r"(?:(?:[t:]|,? +)([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}(?:\.[0-9]+)?))? *([ap]m)?"
    r" *(z|utc|[-+][0-9]{2}(?::?[0-9]{2})?)?)?",
    re.IGNORECASE,
)
_Readings = dict[str, dt.datetime]


def looks_like_a_date(text: str) -> bool:
    return not text.isdecimal() and bool(_readings(text))


def holds_dates(cells: pd.Series) -> bool:
    """Rather than times. 20200131 is a date."""
    return cells.dtype.kind == "M" or not pd.to_numeric(cells, errors="coerce").lt(1e7).any()


def read_dates(cells: pd.Series, order: str | None, where: str) -> pd.Series:
    return dates_and_order(cells, order, where)[0]


def dates_and_order(
    cells: pd.Series, order: str | None, where: str
) -> tuple[pd.Series, str | None]:
    """The whole column has one order of day and month. Unless it is given, any of the cells may
    settle it, and it is then returned too."""
    is_typed = cells.dtype.kind == "M" and not isinstance(cells.dtype, pd.ArrowDtype)
    if is_typed and cells.dt.year.dropna().between(*_YEARS).all():
        return cells, None
    codes, distinct = pd.factorize(cells)
    texts = {k: label(value).strip() for k, value in enumerate(distinct)}
    readings = {
        k: _readings(text, order) for k, text in texts.items() if text.casefold() not in MISSING
    }

    def shown(keys: list[int]) -> str:
        rows = np.flatnonzero(np.isin(codes, keys))[:50]
        return listing((f"'{texts[codes[r]]}' (row {cells.index[r]})" for r in rows), 3)

    def possible(k: int, orders: list[str]) -> set[dt.datetime]:
        return {readings[k][name] for name in orders if name in readings[k]}

    orders = [order] if order else list(_POSITIONS)
    if bad := [k for k in readings if not possible(k, orders)]:
        remedy = "Write them as 2020-01-31, or empty those that are missing."
        if all(texts[k].replace(".", "").isdecimal() for k in readings):
            remedy = (
                "If they are a spreadsheet's dates, format them as dates. If they are times "
                "already, name the columns that do hold dates, as in dates = { ..., columns = "
                '["visit"] }.'
            )
        elif order and all(readings[k] for k in bad):
            remedy = (
                "The model reads dates in that order, as its study was written. Check the others "
                "in this column too, and write them as 2020-01-31."
            )
        raise InputError(
            f"{where} must hold {order or 'real'} dates, but has {shown(bad)}. {remedy}"
        )
    fitting = [name for name in orders if all(name in own for own in readings.values())]
    if not fitting:
        day, month = ([k for k in readings if name not in readings[k]] for name in orders[1::-1])
        raise InputError(
            f"{where} mixes orders of day and month: {shown(day[:1])} and {shown(month[:1])}. "
            "Write the dates in one way."
        )
    if unsure := [k for k in readings if len(possible(k, fitting)) > 1]:
        options = " or ".join(f'order = "{name}"' for name in fitting)
        raise InputError(
            f"{where} has dates that could be {' or '.join(fitting)}: {shown(unsure)}. Say which "
            f"by adding {options} to the model's dates, or write them as 2020-01-31."
        )
    typed = [k for k in readings if isinstance(distinct[k], dt.date)]
    if typed and (left := [k for k in readings if len(readings[k]) < len(_POSITIONS)]):
        # A spreadsheet converts the dates that fit its own order, and leaves the others as text.
        raise InputError(
            f"{where} has text such as {shown(left)} among real dates, so the spreadsheet may have "
            "swapped the day and the month of the others. Import the original dates again."
        )
    instants = [readings[k][fitting[0]] if k in readings else None for k in texts]
    zones = {instant.tzinfo for instant in instants if instant}
    if len(zones) > 1 and None in zones:
        raise InputError(f"{where} has a time zone in some cells only. Give it in all or in none.")
    found = pd.to_datetime(pd.Series([*instants, None], dtype=object), utc=len(zones) > 1)
    if len(zones) > 1:
        found = found.dt.tz_convert(LOST_ZONE)
    settled = fitting[0] if order is None and len(fitting) == 1 else None
    return found.iloc[codes].set_axis(cells.index), settled


def _readings(text: str, order: str | None = None) -> _Readings:
    """What the text means under each order of day, month and year that it fits."""
    if len(text) > 60 or not (match := _DATE.fullmatch(text)):
        return {}
    parts = [part.casefold() for part in match.groups()[:6] if part]
    named = [k for k, part in enumerate(parts) if not part.isdecimal()]
    positions = _POSITIONS
    if (len(parts[0]) == 4 and parts[0].isdecimal()) or (
        order == "year-first" and named == [1] and len(parts[2]) < 3
    ):
        positions = dict.fromkeys(_POSITIONS, _POSITIONS["year-first"])
    elif named:  # as in 31JAN20 or Jan 31, 2020
        own = _POSITIONS["month-first" if named == [0] else "day-first"]
        positions = dict.fromkeys(_POSITIONS, own)
    found = {}
    for name, (y, m, d) in positions.items():
        try:
            month = int(parts[m]) if parts[m].isdecimal() else _MONTHS.index(parts[m][:3]) + 1
            day = dt.datetime(_year(parts[y]), month, int(parts[d]))
            found[name] = _at_time(day, *match.groups()[6:])
        except ValueError:
            continue
    return found


def _year(text: str) -> int:
    year = _FIRST_OF_TWO_DIGITS + (int(text) - _FIRST_OF_TWO_DIGITS) % 100
    year = year if len(text) == 2 else int(text)
    if not _YEARS[0] <= year <= _YEARS[1]:
        raise ValueError(text)
    return year


def _at_time(day: dt.datetime, *clock: str | None) -> dt.datetime:
    hour, minute, second, half, zone = clock
    if hour is None:
        return day
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    offset = (zone or "").upper().replace("UTC", "Z")
    time = dt.time.fromisoformat(f"{hours:02}:{minute}:{second or '00'}{offset}")
    return dt.datetime.combine(day, time)


def elapsed(dates: pd.Series, origins: pd.Series, days: float) -> np.ndarray:
    """In units of `days`. A date with no time zone is on the same clock as one that has a zone."""
    start = origins.set_axis(dates.index)
    if (dates.dt.tz is None) != (start.dt.tz is None):
        if str(LOST_ZONE) in (str(dates.dt.tz), str(start.dt.tz)):
            raise InputError(
                f"Of '{dates.name}' and '{start.name}', one has no time zone, and the other has "
                "several or an unnamed one. Save both as plain dates, or both with a zone."
            )
        dates, start = dates.dt.tz_localize(None), start.dt.tz_localize(None)
    gap = (dates - start) / pd.Timedelta(days=1)
    return np.asarray(gap.to_numpy(float, na_value=np.nan) / days)
