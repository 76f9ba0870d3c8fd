"""A column for each visit, turned into a row for each visit."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from jointfit.data.readers.sheet import Labels, Sheet
from jointfit.errors import InputError, listing
from jointfit.spec.expression import label
from jointfit.spec.model import ModelSpec
from jointfit.spec.tables import wide_pattern

_LIKE_A_VISIT = (
    r"([0-9]+[^a-z]+[0-9]+|[0-9]+[a-z]{1,6}|b|bl|base|baseline|pre|screening|last|final)"
)


def lengthened(spec: ModelSpec, sheet: Sheet, title: str) -> Sheet:
    """A table that has a row for each visit already, as a simulated one does, stays as it is."""
    frame, header = sheet.frame, {name.casefold() for name in sheet.header}
    groups = {name: _matching(pattern, sheet.header, title) for name, pattern in spec.wide.items()}
    if not any(groups.values()) and spec.time.casefold() in header:
        return sheet
    for name, columns in groups.items():
        if not columns:
            raise InputError(
                f"No column of {title} matches '{spec.wide[name]}', where * stands for a number. "
                f"It has {listing(sheet.header, 30)}."
            )
    for name in (*groups, spec.time):
        if name.casefold() in header:
            raise InputError(
                f"The wide columns would make '{name}', but {title} has such a column already. "
                "Use another name in the model."
            )
    visits = sorted({number for columns in groups.values() for number in columns})
    if untimed := [n for n in visits if spec.time in groups and n not in groups[spec.time]]:
        raise InputError(
            f"No column of {title} gives the time of visit {untimed[0]:g}, as "
            f"'{spec.wide[spec.time]}' does for the others. Add it."
        )
    spread = {column for columns in groups.values() for column in columns.values()}
    rest = frame.loc[:, [name not in spread for name in frame.columns]]
    stacked = {spec.time: np.repeat(visits, len(frame))} | {
        name: _stacked([frame[columns[n]] for n in columns], [n in columns for n in visits])
        for name, columns in groups.items()
    }
    labels = {name: _shared_labels(sheet, columns.values()) for name, columns in groups.items()}
    long = rest.iloc[np.tile(np.arange(len(frame)), len(visits))].assign(**stacked)
    return Sheet(long, [*sheet.header, *stacked], {**sheet.labels, **labels})


def _matching(pattern: str, header: Sequence[str], title: str) -> dict[float, str]:
    """The columns that match, in the order of their numbers."""
    found: dict[float, str] = {}
    before, after = map(re.escape, pattern.split("*"))
    for name in header:
        if match := wide_pattern(pattern).fullmatch(name):
            if (number := float(match[1])) in found:
                raise InputError(
                    f"In {title}, both '{found[number]}' and '{name}' are visit {number:g}."
                )
            found[number] = name
        elif re.fullmatch(before + _LIKE_A_VISIT + after, name, re.IGNORECASE):
            raise InputError(
                f"In {title}, '{name}' looks like a visit of '{pattern}', but has no plain number "
                "where the * is. Rename it, with its time or unlike the others."
            )
    return dict(sorted(found.items()))


def _shared_labels(sheet: Sheet, columns: Collection[str]) -> Labels:
    merged: dict[float | str, str] = {}
    for column in columns:
        for code, text in sheet.labels.get(column, {}).items():
            if merged.setdefault(code, text) != text:
                raise InputError(
                    f"The code {label(code)} is '{text}' in '{column}', but '{merged[code]}' at an "
                    "earlier visit. Code all the visits alike."
                )
    return merged


def _stacked(columns: list[pd.Series], present: list[bool]) -> pd.api.extensions.ExtensionArray:
    """One after another, with empty cells for the visits that have no column."""
    cells = pd.concat(columns, ignore_index=True)
    return (
        cells.set_axis(np.flatnonzero(np.repeat(present, len(columns[0]))))
        .reindex(range(len(present) * len(columns[0])))
        .array
    )
