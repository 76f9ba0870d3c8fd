"""What the readers have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta, timezone
from importlib import import_module
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from jointfit.errors import InputError

Wants: TypeAlias = Callable[[str], bool]
"""Whether the model reads a column of this name."""

Labels: TypeAlias = Mapping[float | str, str]
MISSING = frozenset({"", ".", "na", "nan"})
# Of instants whose own zone was not kept, so that their time of day is unknown.
LOST_ZONE = timezone(timedelta(0), "unknown")
LINES_ABOVE_HEADER = 50


class Sheet(NamedTuple):
    frame: pd.DataFrame  # indexed by the row numbers that the user sees
    header: Sequence[str]  # every column, read or not
    labels: Mapping[str, Labels] = MappingProxyType({})  # the value labels, by column


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def header_merit(cells: Iterable[object], wants: Wants) -> tuple[int, int]:
    """The header is the row that names most of the model's columns; a title may precede it."""
    names = [str(cell).strip().strip('"') for cell in cells if cell is not None]
    found = len({name.casefold() for name in names if wants(name)})
    return found, sum(map(bool, names)) if found else len(names) > 1


def library(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"Reading {purpose} needs the extra jointfit[{extra}]. Add it with: pip install "
            f"{module.partition('.')[0]}"
        ) from None
