"""Delimited text as programs write it: a line for each row, with the same cells in every line.

pandas' compiled parser reads a cohort's file some twenty times as fast as `delimited.py` does row
by row. But it overlooks short rows and stray quotes, and does not say which line a row came from.
So it is given only text in which none of that can matter, and both ways give the same table.
"""

import io
import warnings
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

_MISSING_NUMBER = ("", ".", "NA")  # Any other word makes its column text, to be judged later.


def regular_cells(
    content: bytes,
    separator: str,
    header_line: int,
    width: int,
    kept: Sequence[int],
    numeric: Collection[int],
) -> pd.DataFrame | None:
    """The `kept` columns, by position and line number, or None if the text is not regular.

    A `numeric` column comes as numbers if it holds nothing else. All the others come as text.
    """
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n")
    if separator == " " or not kept or b"\r" in content or b"\0" in content:
        return None
    stream = io.BytesIO(content)
    for _ in range(header_line):
        stream.readline()
    start = stream.tell()
    rows = _regular_rows(content, start, separator.encode(), width)
    if not rows:
        return None

    def parsed(columns: Sequence[int], numbers: Collection[int]) -> pd.DataFrame:
        stream.seek(start)
        return _parsed(stream, separator, width, rows, columns, numbers)

    frame = parsed(kept, numeric)
    if with_words := [k for k in numeric if frame[k].dtype.kind not in "if"]:
        frame[with_words] = parsed(with_words, ())
    if _has_empty_row(frame):
        return None
    return frame.set_axis(pd.RangeIndex(header_line + 1, header_line + 1 + rows))


def _regular_rows(content: bytes, start: int, separator: bytes, width: int) -> int:
    """How many lines there are from `start` on, or 0 unless all have `width` simple cells.

    A simple cell holds no separator or line break, and has quotes only around the whole of it.
    """
    others = bytes(set(range(256)) - set(separator + b'"\n'))
    above = len(content[:start].translate(None, others))
    marks = content.translate(None, others)[above:].rstrip(b"\n") + b"\n"
    if quotes := marks.count(b'"'):
        at_edges = content.endswith(b'"') + sum(
            content.count(edge + b'"', start - 1) + content.count(b'"' + edge, start)
            for edge in (separator, b"\n")
        )
        if at_edges != quotes:
            return 0
        marks = marks.replace(b'""', b"")
    rows = marks.count(b"\n")
    # A last line without a separator leaves no mark, and might pass for an empty one.
    last_line = content.rfind(b"\n", 0, content.rfind(separator)) + 1
    is_last_whole = b"\n" not in content[last_line:].rstrip(b"\n")
    is_even = marks == (separator * (width - 1) + b"\n") * rows
    return rows if width > 1 and is_even and is_last_whole else 0


def _parsed(
    stream: io.BytesIO,
    separator: str,
    width: int,
    rows: int,
    columns: Sequence[int],
    numbers: Collection[int],
) -> pd.DataFrame:
    with warnings.catch_warnings():
        # From pandas 3.1, numbers are read exactly without asking, and it says so.
        warnings.filterwarnings("ignore", ".*float_precision")
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # such a column is read again
        return pd.read_csv(
            stream,
            sep=separator,
            header=None,
            names=range(width),
            nrows=rows,
            usecols=columns,
            dtype={k: object for k in columns if k not in numbers},
            keep_default_na=False,
            na_values=dict.fromkeys(numbers, _MISSING_NUMBER),
            skipinitialspace=not separator.isspace(),
            float_precision="round_trip",
        )


def _has_empty_row(frame: pd.DataFrame) -> bool:
    """Whether such a row is skipped or refused depends on its exact text, and on unused cells."""
    is_text = frame.dtypes == np.dtype(object)
    rows = np.flatnonzero(frame.loc[:, ~is_text].isna().all(axis=1))
    for k in frame.columns[is_text]:
        rows = rows[[not cell.strip() for cell in frame[k].to_numpy()[rows]]]
    return len(rows) > 0
