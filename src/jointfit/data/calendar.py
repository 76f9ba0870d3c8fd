"""A trial's own calendar, on which its subjects enter at different times."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jointfit.data.cleaning.dates import read_dates
from jointfit.data.clock import read_origins
from jointfit.data.sources import Sources
from jointfit.data.study import Study
from jointfit.data.subject_columns import subject_origins, subject_values
from jointfit.data.table import TableLike
from jointfit.errors import InputError
from jointfit.spec.expression import is_text
from jointfit.spec.keywords import is_number
from jointfit.spec.model import ModelSpec
from jointfit.spec.tables import DAYS_IN

_EPOCH = pd.Timestamp("1970-01-01")


def origin_days(spec: ModelSpec, sources: Sources) -> np.ndarray | None:
    """In a model with dates, each subject's origin as days since 1970, by the local clock."""
    if not spec.dated:
        return None
    try:
        origins = read_origins(spec, sources)
    except InputError:  # the tables held times and no dates, so reading them needed no origin
        return None
    return np.asarray((origins.dt.tz_localize(None) - _EPOCH) / pd.Timedelta(days=1))


def marked(spec: ModelSpec, study: Study, text: str, subjects: TableLike | None) -> np.ndarray:
    values = subject_values(spec, study, text, subjects)
    if is_text(values) or not np.isin(values, (0, 1)).all():
        raise InputError(
            f"'{text}' must be true or false for each subject, as in \"status == 'lost'\"."
        )
    return np.asarray(values == 1)


class Calendar(NamedTuple):
    spec: ModelSpec
    offsets: np.ndarray  # what each subject's own clock is behind it
    is_staggered: bool
    start: pd.Timestamp | None = None  # its 0, if it has dates

    @classmethod
    def of(
        cls, spec: ModelSpec, study: Study, entered: str | None, subjects: TableLike | None
    ) -> "Calendar":
        if (
            spec.dated
            and (entered or spec.dates["origin"]).casefold() == spec.dates["origin"].casefold()
        ):
            if subjects is None:
                raise InputError(
                    f"A fit keeps no dates. Give the subjects table, for '{spec.dates['origin']}'."
                )
            start, offsets = subject_origins(spec, study, subjects)
            return cls(spec, offsets, True, start)
        if entered is None:
            return cls(spec, np.zeros(len(study)), False)
        if is_text(times := subject_values(spec, study, entered, subjects)):
            raise InputError(f"'{entered}' must hold times. For dates, the model needs 'dates'.")
        return cls(spec, times - study.records.entry, True)

    @property
    def _unit(self) -> pd.Timedelta:
        return pd.Timedelta(days=DAYS_IN[self.spec.dates["unit"]])

    def times(self, given: Any) -> Any:
        cells = pd.Series(list(given) if np.ndim(given) else [given])
        if self.start is None or all(map(is_number, cells)):
            return given
        dates = read_dates(cells, self.spec.dates.get("order"), "'horizon'")
        return ((dates - self.start) / self._unit).to_numpy()

    def with_dates(self, table: pd.DataFrame) -> pd.DataFrame:
        """Beside the horizons, and beside the times of the targets."""
        if self.start is None:
            return table
        times = {"horizon_date": table["horizon"]} if "horizon" in table else {}
        if "target" in table:
            names = {"estimate": "date", "lower": "lower_date", "upper": "upper_date"}
            own = table["target"].notna()
            times |= {new: table[old].where(own) for old, new in names.items() if old in table}
        seconds = {
            name: (
                t.where(abs(t * self._unit.total_seconds()) < 3e9) * self._unit.total_seconds()
            ).round()
            for name, t in times.items()
        }
        return table.assign(
            **{name: (self.start + pd.to_timedelta(t, "s")).dt.date for name, t in seconds.items()}
        )
