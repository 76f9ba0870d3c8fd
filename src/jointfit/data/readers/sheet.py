"""What the readers have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta, timezone
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from jointfit.errors import InputError, listing, unknown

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


def require_header(header: Sequence[str], wants: Wants, where: object) -> None:
    """Messages list the header, so one subject's row must not pass for it."""
    is_data = not any(map(wants, header)) and any(name[:1].isdecimal() for name in header)
    if is_data or not any(header):
        raise InputError(
            f"{where} has no header row that names any of the model's columns. Add one, or check "
            "that this is the right file."
        )


def chosen_table(path: Path, name: str | None, useful: Mapping[str, bool], kind: str) -> str:
    """One of a file's tables. Without a `name`, the only one with any of the model's columns."""
    if name is not None:
        matches = [title for title in useful if title.casefold() == name.casefold()]
        if name not in useful and len(matches) != 1:
            raise unknown(f"{kind} of {path}", name, useful)
        return name if name in useful else matches[0]
    titles = [title for title in useful if useful[title]]
    if len(titles) > 1:
        raise InputError(
            f"Several {kind}s of {path} have columns that the model reads: {listing(titles)}. "
            f'Name the {kind} of each table, as in "{path}#{titles[0]}".'
        )
    return next(iter(titles or useful))


def library(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"Reading {purpose} needs the extra jointfit[{extra}]. Add it with: pip install "
            f"{module.partition('.')[0]}"
        ) from None
