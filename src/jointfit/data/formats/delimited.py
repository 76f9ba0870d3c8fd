"""Delimited text files as tables of text cells, indexed by their line numbers."""

import csv
import io
import re
from collections.abc import Collection
from os import PathLike

import pandas as pd

from jointfit.errors import InputError
from jointfit.spec.text import read_text

SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_DECIMAL_COMMA = r"[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?"
_COULD_BE_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_DECIMAL_POINT = r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?"


def read_table(path: str | PathLike[str], wanted: Collection[str]) -> pd.DataFrame:
    """The header is the line that names most of the `wanted` columns; a title may precede it."""
    stream = io.StringIO(read_text(path), newline=None)
    names = {name.casefold() for name in wanted}
    head = [stream.readline() for _ in range(_LINES_ABOVE_HEADER)]

    def matches(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = [
            cell.strip().strip('"').casefold() for cell in head[candidate[0]].split(candidate[1])
        ]
        found = len(names.intersection(cells))
        return found, sum(map(bool, cells)) if found else len(cells) > 1

    line, separator = max(((k, s) for k in range(len(head)) for s in SEPARATORS), key=matches)
    stream.seek(sum(map(len, head[:line])))
    reader = csv.reader(
        stream, delimiter=separator, skipinitialspace=separator != "\t", strict=True
    )
    try:
        header = [name.strip() for name in next(reader, [])]
        rows = {line + reader.line_num: row for row in reader if "".join(row).strip()}  # noqa: B035
    except csv.Error as error:
        raise InputError(f"Cannot read line {line + reader.line_num} of {path}: {error}.") from None
    width = max((k + 1 for k, name in enumerate(header) if name), default=0)
    if not width:
        raise InputError(f"{path} has no header row.")
    for number, row in rows.items():
        if len(row) < width or "".join(row[len(header) :]).strip():
            raise InputError(
                f"Line {number} of {path} has {len(row)} cell(s), but the header has {width}: "
                f"'{separator.join(row)[:80]}'. Complete or remove it, and quote any cell that "
                f"holds {separator!r}."
            )
        del row[width:]
    table = pd.DataFrame(
        list(rows.values()), index=list(rows), columns=header[:width], dtype=object
    )
    return _with_decimal_points(table, names)


def _with_decimal_points(table: pd.DataFrame, wanted: Collection[str]) -> pd.DataFrame:
    """Rewrite decimal commas, where the file leaves no doubt that they are decimal."""
    used = [k for k, name in enumerate(table.columns) if name.casefold() in wanted]
    if not any("," in "".join(table.iloc[:, k].tolist()) for k in used):
        return table
    cells = pd.Series(pd.unique(table.iloc[:, used].to_numpy().ravel()), dtype=object).str.strip()
    commas = cells[cells.str.fullmatch(_DECIMAL_COMMA).astype(bool)]
    if commas.empty:
        return table
    points = cells[cells.str.fullmatch(_DECIMAL_POINT).astype(bool)]
    if not points.empty or commas.str.fullmatch(_COULD_BE_THOUSANDS).all():
        return table  # the cells that have a comma are named when their column is read
    pattern = re.compile(_DECIMAL_COMMA)
    for k in used:
        table.iloc[:, k] = [
            cell.replace(",", ".") if pattern.fullmatch(cell.strip()) else cell
            for cell in table.iloc[:, k]
        ]
    return table
