"""One of the user's tables, read column by column."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd

from jointfit.data.cleaning.cells import read_ids, read_values
from jointfit.errors import InputError, listing, unknown
from jointfit.spec.expression import label

_TOTAL = re.compile(r"(?i)((grand|sub)[ -]?)?totals?:?")
_FOOT = 5  # rows at the end of a table, where a spreadsheet's totals are


class ArrowTable(Protocol):
    """A table of Polars or PyArrow, or any other that can hand itself over as Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


TableLike: TypeAlias = pd.DataFrame | ArrowTable | str | PathLike[str]


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame  # the columns that the model reads
    title: str
    factors: Collection[str]  # those that it treats as categories
    header: Sequence[str]  # every column that the user has
    # Of day and month, in the columns whose own dates settled it.
    date_orders: Mapping[str, str] = field(default_factory=dict)
    _read: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    def find(self, name: str) -> int | None:
        """The position of a column. Its letter case need not match, unless that is ambiguous."""
        header = [str(column).strip() for column in self.frame.columns]
        found = [k for k, column in enumerate(header) if column == name]
        found = found or [
            k for k, column in enumerate(header) if column.casefold() == name.casefold()
        ]
        if len(found) > 1:
            raise InputError(
                f"There are {len(found)} columns named '{name}' in {self.title}. Keep one."
            )
        return found[0] if found else None

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def prefers(self, name: str, other: "Table") -> bool:
        """Whether to read a column here: it is here, and the other has no closer spelling of it."""
        return name in self and (name in self.frame.columns or name not in other.frame.columns)

    def cells(self, name: str) -> pd.Series:
        position = self.find(name)
        if position is None:
            raise unknown(f"column in {self.title}", name, self.header)
        return self.frame.iloc[:, position]

    def describe(self, name: str) -> str:
        return f"The column '{name}' of {self.title}"

    def with_cells(self, name: str, cells: pd.Series) -> "Table":
        frame = self.frame.copy(deep=False)
        frame.isetitem(self.find(name), cells.array)
        return replace(self, frame=frame)

    def values(self, name: str) -> np.ndarray:
        if name not in self._read:
            self._read[name] = read_values(
                self.cells(name), name, self.describe(name), name in self.factors
            )
        return self._read[name]

    def declared_levels(self, name: str, ordered: bool) -> list[str] | None:
        dtype = self.cells(name).dtype
        if not isinstance(dtype, pd.CategoricalDtype) or (ordered and not dtype.ordered):
            return None
        return [label(level).strip() for level in dtype.categories]

    def identified(self, name: str) -> tuple["Table", np.ndarray]:
        """The table without its empty rows, and each row's id."""
        ids = read_ids(self.cells(name))
        for row in range(max(len(ids) - _FOOT, 1), len(ids)):
            if _TOTAL.fullmatch(str(ids[row])):
                raise InputError(
                    f"'{name}' is '{ids[row]}' in {self.rows(np.array([row]))}. A row of totals "
                    "is no subject: remove it."
                )
        nameless = pd.isna(ids)
        if not nameless.any():
            return self, ids
        rest = self.frame[nameless]
        filled = (rest.notna() & (rest.astype(str).map(str.strip, na_action="ignore") != "")).any(
            axis=1
        )
        if filled.any():
            raise InputError(
                f"'{name}' is empty in {self.title}, in rows {listing(rest.index[filled])}. Fill "
                "it in, or remove any row that holds units, totals or notes."
            )
        return self.take(~nameless), ids[~nameless]

    def take(self, rows: np.ndarray) -> "Table":
        return replace(self, frame=self.frame.iloc[rows])

    def rows(self, where: np.ndarray) -> str:
        """For a message: the labels of some rows."""
        return f"rows {listing(self.frame.index[where])} of {self.title}"
