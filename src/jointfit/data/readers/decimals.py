"""Decimal commas in a text file."""

import re
from collections.abc import Iterable, Sequence

import pandas as pd

from jointfit.data.readers.sheet import Wants
from jointfit.errors import InputError

_WITH_COMMA = re.compile(r"\s*[-+−]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?\s*")
_WITH_POINT = re.compile(r"\s*[-+−]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?\s*")
_COULD_BE_THOUSANDS = re.compile(r"\s*[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*")


def with_decimal_points(
    frame: pd.DataFrame, is_numeric: Wants, separator: str, where: object
) -> pd.DataFrame:
    """Rewrite decimal commas, where the file leaves no doubt that they are decimal.

    Any that stay are named when their column is read.
    """
    used = [
        k
        for k, (name, dtype) in enumerate(frame.dtypes.items())
        if is_numeric(str(name)) and dtype.kind == "O"
    ]
    columns = [frame.iloc[:, k].tolist() for k in used]
    if separator != ";" and not any("," in "".join(cells) for cells in columns):
        return frame
    distinct = dict.fromkeys(cell for cells in columns for cell in cells)
    commas, points = (list(filter(kind.fullmatch, distinct)) for kind in (_WITH_COMMA, _WITH_POINT))
    if separator == ";" and points and all(map(_COULD_BE_THOUSANDS.fullmatch, points)):
        raise InputError(
            f"In {where}, the point in '{points[0].strip()}' could mark decimals or thousands. "
            "Save the numbers with no thousands separator, or separate the cells with commas."
        )
    if points or all(map(_COULD_BE_THOUSANDS.fullmatch, commas)):
        return frame
    rewritten = {cell: cell.replace(",", ".") for cell in commas}
    for k, cells in zip(used, columns, strict=True):
        frame.iloc[:, k] = [rewritten.get(cell, cell) for cell in cells]
    return frame


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Those that some cell uses beyond doubt."""
    clear = [cell for cell in cells if not _COULD_BE_THOUSANDS.fullmatch(cell)]
    kinds = {",": _WITH_COMMA, ".": _WITH_POINT}
    return {mark for mark, kind in kinds.items() if any(map(kind.fullmatch, clear))}


def is_doubtful(cell: str, marks: set[str]) -> bool:
    """Whether its mark could be for thousands, given the decimal `marks` that are in use."""
    return bool(_COULD_BE_THOUSANDS.fullmatch(cell)) and marks != set(cell) & {",", "."}


def typed_numbers(cells: Sequence[str]) -> list[float | None]:
    """Each cell's finite number, or None. Either mark is taken for a decimal one."""
    texts = [cell.replace(",", ".") if _WITH_COMMA.fullmatch(cell) else cell for cell in cells]
    found = pd.to_numeric(
        pd.Series([text.replace("−", "-") for text in texts], dtype=object), errors="coerce"
    )
    return [float(number) if abs(number) < 1e100 else None for number in found]
