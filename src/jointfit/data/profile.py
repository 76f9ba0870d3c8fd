"""The columns that a study holds, and what a fitted model remembers of them.

The profile goes into exported models, so it holds no subject's own value.
"""

import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jointfit.data.changing import changing_shares
from jointfit.data.study import RESPONSE, Rows, Study
from jointfit.spec.expression import columns_in, compared_texts, is_text, labels
from jointfit.spec.model import ModelSpec

_FEWEST_IN_A_LEVEL = 3
_MOST_LEVELS = 30


class Held(NamedTuple):
    """A column's values, without the missing ones."""

    name: str
    marker: str  # whose response it is, if anyone's
    subject: np.ndarray
    values: np.ndarray

    @property
    def key(self) -> str:
        return f"{self.name} of {self.marker}" if self.marker else self.name


def held_columns(spec: ModelSpec, study: Study) -> list[Held]:
    """Each covariate once, and the columns of each response."""
    everyone = np.arange(len(study))
    found: dict[str, Held] = {}

    def add(name: str, marker: str, subject: np.ndarray, values: np.ndarray) -> None:
        known = ~pd.isna(values)
        column = Held(name, marker, subject[known], values[known])
        if column.key not in found or len(found[column.key].values) < known.sum():
            found[column.key] = column

    for covariates in study.scopes:
        for name, values in covariates.fixed.items():
            add(name, "", everyone, values)
    for name, path in study.covariates.paths.items():
        if name not in spec.from_history:
            add(name, "", path.subject, path.columns[name])
    for marker, (visits, covariates) in study.markers.items():
        responses = columns_in(spec.markers[marker].response)
        for name, values in visits.columns.items():
            if name in responses:
                add(name, marker, visits.subject, values)
            elif name not in (RESPONSE, spec.time, *covariates.fixed):
                add(name, "", visits.subject, values)
    return list(found.values())


def observed_levels(study: Study, column: str) -> set[str]:
    """Every value that a column takes, as text."""
    tables = [study.outcomes, *(marker.visits.columns for marker in study.markers.values())]
    for covariates in study.scopes:
        tables += [covariates.fixed, *(path.columns for path in covariates.paths.values())]
    return {
        level
        for table in tables
        if column in table
        for level in labels(pd.unique(table[column][~pd.isna(table[column])]))
    }


def spellings(name: str, columns: Iterable[str], distinct: Collection[str] = ()) -> list[str]:
    """The names under which a model reads one column. Letter case tells apart only `distinct`."""
    if name in distinct:
        return [name]
    return [column for column in columns if column.casefold() == name.casefold()]


def fingerprint(level: str) -> int:
    """Twelve bits: enough to notice a new level, and too few to give a name back."""
    return zlib.crc32(level.encode()) % 4096


def _two_digits(x: float, direction: Any) -> float:
    unit = 10.0 ** (np.floor(np.log10(abs(x) or 1.0)) - 1)
    return float(f"{direction(x / unit) * unit:.2g}")


def plausible_range(values: np.ndarray, room: float = 0.5) -> list[float]:
    """Wide enough for any ordinary new subject. A code, such as 0 or 1, has no room to spare."""
    low, high = float(values.min()), float(values.max())
    if len(np.unique(values)) <= 2 and high > low:
        return [_two_digits(low, np.floor), _two_digits(high, np.ceil)]
    width = high - low or abs(high) or 1.0
    least, most = low - room * width, high + room * width
    if low >= 0 and high > 0:  # a skewed quantity reaches further up, and never below 0
        smallest = max(values[values > 0].min(), float(np.median(values[values > 0])) ** 2 / high)
        least, most = max(least, 0.0), max(most, high * (high / smallest) ** 0.3)
    return [_two_digits(least, np.floor), _two_digits(most, np.ceil)]


def visit_gaps(visits: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The times between successive visits, and whose they are."""
    gap = np.diff(visits.time)
    own = (np.diff(visits.subject) == 0) & (gap > 0)
    return gap[own], visits.subject[1:][own]


def _compared(spec: ModelSpec) -> Iterator[str]:
    return (column for root in spec.expressions for _, column, _ in compared_texts(root))


def profile_of(spec: ModelSpec, study: Study) -> dict[str, Any]:
    ranges, levels, columns = {}, {}, held_columns(spec, study)
    compared = set(_compared(spec))
    for column in columns:
        if column.name in compared:
            counts = pd.Series(labels(column.values)).value_counts()
            if 0 < len(counts) <= _MOST_LEVELS and counts.median() >= _FEWEST_IN_A_LEVEL:
                levels[column.key] = sorted(map(fingerprint, counts.index))
        elif not (is_text(column.values) or column.name in spec.change_times):
            finite = column.values[np.isfinite(column.values)]
            if len(finite):  # a new patient may be sicker than any in the study, but hardly older
                ranges[column.key] = plausible_range(finite, 1.0 if column.marker else 0.5)
    long_gaps = {}
    for name, marker in study.markers.items():
        gap, subject = visit_gaps(marker.visits)
        if len(gap):
            first = gap[np.diff(subject, prepend=-1) > 0]
            long_gaps[name] = _two_digits(max(5 * np.median(gap), 1.25 * first.max()), np.ceil)
    times = [study.records.entry, *(marker.visits.time for marker in study.markers.values())]
    first = min(own.min(initial=np.inf) for own in times)
    return {
        "earliest": _two_digits(first - (study.records.exit.max() - first) / 4, np.floor),
        "ranges": ranges,
        "levels": levels,
        "long_gaps": long_gaps,
        "changing_shares": changing_shares(spec, study),
        "distinct": [
            a.name
            for a in columns
            for b in columns
            if a.name != b.name
            and a.name.casefold() == b.name.casefold()
            and set(a.values) != set(b.values)
        ],
    }
