"""SAS, SPSS and Stata store dates and durations as numbers. Only the display format tells."""

import re

import numpy as np
import pandas as pd

from jointfit.data.readers.times import DAY, durations, instants

_EPOCH, _SPSS_EPOCH = "1960-01-01", "1582-10-14"
_SAS_DATES = (
    "DATE|DAY|DOWNAME|JULDAY|JULIAN|MINGUO|NENGO|MONNAME|MONTH|MONYY|QTRR?|YEAR|YYMON"
    "|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(WEEK|WORD)DAT[EX]|WEEKDAY|(YY)?WEEK[UVW]"
    "|(B|E|IS)8601DA|NLDATE[A-Z]*|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_INSTANTS = (
    "DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(B|E|IS)8601(D[NTXZ]|LX)"
    "|NLDATM[A-Z]*|[A-Z]{3}DFDT"
)
_SAS_CLOCKS = "TOD|TIMEAMPM|NLTIME|NLTIMAP|(B|E|IS)8601(T[MXZ]|LZ)"
# Each program's formats, with the seconds in one unit, and the epoch or None for a duration.
_FORMATS: dict[str, dict[str, tuple[float, str | None]]] = {
    "SAS": {
        _SAS_DATES: (DAY, _EPOCH),
        f"{_SAS_INSTANTS}|{_SAS_CLOCKS}": (1, _EPOCH),
        "TIME|HHMM|HOUR|MMSS": (1, None),
    },
    "SPSS": {
        "[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS": (1, _SPSS_EPOCH),
        "[DM]?TIME": (1, None),
    },
    "Stata": {"%-?t?d.*": (DAY, _EPOCH), "%-?t[cC].*": (1e-3, _EPOCH)},
}
# These show only the time of day, of an instant or of a duration.
_CLOCKS = rf"{_SAS_CLOCKS}|%-?t[cC]([Hh][Hh]|[Mm]M|[Ss][Ss]|[aApP]\.?[mM]|[s:._ ])+"
_PER_YEAR = {"h": 2, "q": 4, "m": 12, "w": 52}


def as_displayed(cells: pd.Series, program: str, display: str | None, where: str) -> pd.Series:
    """A column of numbers as dates or durations, if its format is one of theirs."""
    name = display or ""
    if program != "Stata":
        name = format_name(display)
    elif period := re.match("%-?t([hqmw])", name):
        return pd.Series(_first_days(cells.to_numpy(float), _PER_YEAR[period[1]], where))
    for pattern, (unit, epoch) in _FORMATS[program].items():
        if re.fullmatch(pattern, name):
            seconds = cells.to_numpy(float) * unit
            if epoch is None or (re.fullmatch(_CLOCKS, name) and not (seconds > 366 * DAY).any()):
                return pd.Series(durations(seconds, where))
            return pd.Series(instants(seconds, epoch, where))
    return cells


def format_name(display: str | None) -> str:
    """Without its width and decimals."""
    return (display or "").upper().rstrip("0123456789.")


def _first_days(periods: np.ndarray, per_year: int, where: str) -> np.ndarray:
    """Stata counts half-years, quarters, months and weeks, and starts the weeks anew each year."""
    years, rest = np.divmod(np.nan_to_num(periods).astype(int), per_year)
    months, days = (0, 7 * rest) if per_year == 52 else (rest * (12 // per_year), 0)
    starts = np.datetime64(_EPOCH, "M") + (12 * years + months).astype("m8[M]")
    seconds = ((starts - np.datetime64(_EPOCH)).astype(float) + days) * DAY
    return instants(np.where(np.isnan(periods), np.nan, seconds), _EPOCH, where)
