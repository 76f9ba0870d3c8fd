"""Delimited text, as cells indexed by their line numbers."""

import csv
import gzip
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from jointfit.data.readers.apostrophes import without_apostrophe
from jointfit.data.readers.regular import regular_cells
from jointfit.data.readers.sheet import (
    LINES_ABOVE_HEADER,
    Sheet,
    Wants,
    header_merit,
    require_header,
)
from jointfit.errors import InputError, listing
from jointfit.spec.text import decoded

SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class _Text:
    path: Path
    content: bytes  # in UTF-8
    above: int = 0  # the lines before the header
    separator: str = ","

    def lines(self) -> Iterator[str]:
        stream = io.TextIOWrapper(io.BytesIO(self.content), "utf-8", newline="")
        return islice(stream, self.above, None)

    def is_quoted(self, line: int) -> bool:
        return next(islice(self.lines(), line - self.above - 1, None)).startswith('"')

    @property
    def is_aligned(self) -> bool:
        """By runs of spaces. Under a quoted header, two spaces are R's empty cell instead."""
        return self.separator == " " and not self.is_quoted(self.above + 1)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The header and the other rows that are not empty, each with its last line's number."""
        padded = self.is_aligned or not self.separator.isspace()
        reader = csv.reader(
            self.lines(), delimiter=self.separator, skipinitialspace=padded, strict=True
        )
        try:
            for row in reader:
                if "".join(row).strip():
                    yield self.above + reader.line_num, row
        except csv.Error as error:
            raise InputError(
                f"Cannot read line {self.above + reader.line_num} of {self.path}: {error}. Check "
                "its quotes."
            ) from None


def read_delimited(
    path: Path, wants: Wants, keeps: Wants, takes_numbers: Wants
) -> tuple[Sheet, str]:
    """Also returns the separator. The cells are text, though a column of which the model only
    `takes_numbers` may come as numbers already."""
    content = gzip.decompress(path.read_bytes()) if is_gzipped(path) else path.read_bytes()
    if not content.isascii() or b"\0" in content:
        content = decoded(content, path).encode()
    text = _at_header(_Text(path, content), wants)
    del content
    try:
        return _sheet(text, wants, keeps, takes_numbers), text.separator
    except InputError:
        if b'\\"' in text.content:  # R's write.table escapes a quote with a backslash
            with suppress(InputError):
                text = replace(text, content=text.content.replace(b'\\"', b'""'))
                return _sheet(text, wants, keeps, takes_numbers), text.separator
        raise


def _at_header(text: _Text, wants: Wants) -> _Text:
    def merit(choice: tuple[int, str]) -> tuple[int, bool, bool, int]:
        found, names = header_merit(head[choice[0]].split(choice[1]), wants)
        return found, names > 0, choice[1] != " ", names  # a title has spaces too

    head = list(islice(text.lines(), LINES_ABOVE_HEADER)) or [""]
    choices = [
        (k, separator)
        for k, line in enumerate(head)
        for separator in SEPARATORS + ("" if set(line) & set(SEPARATORS) else " ")
    ]
    above, separator = max(choices, key=merit)
    return replace(text, above=above, separator=separator)


def _sheet(text: _Text, wants: Wants, keeps: Wants, takes_numbers: Wants) -> Sheet:
    header_line, names = next(text.rows(), (0, []))
    header = [without_apostrophe(name).strip() for name in names]
    require_header(header, wants, text.path)
    if _has_row_names(text, len(header)):
        header.insert(0, "")
    width = max(k + 1 for k, name in enumerate(header) if name)
    kept = [k for k in range(width) if keeps(header[k])]
    numeric = [k for k in kept if takes_numbers(header[k])]
    if text.separator == ";" or (text.separator != "," and b"," in text.content):
        numeric = []  # The decimal mark is yet to be settled, from the text of every column.
    frame = regular_cells(text.content, text.separator, header_line, len(header), kept, numeric)
    if frame is None:
        frame = _row_by_row(text, width, len(header), kept)
    if b"'" in text.content:
        for k in frame.columns[frame.dtypes == np.dtype(object)]:
            frame[k] = pd.Series(list(map(without_apostrophe, frame[k])), frame.index, object)
    frame.columns = pd.Index([header[k] for k in kept])
    if b"\0" in text.content:
        _refuse_nul(frame, text.path)
    return Sheet(frame, header[:width])


def _row_by_row(text: _Text, width: int, most: int, kept: Sequence[int]) -> pd.DataFrame:
    """A row needs `width` cells, up to the header's last name. Any beyond the `most` are empty."""
    lines: list[int] = []
    cells: list[str] = []
    for line, row in islice(text.rows(), 1, None):
        if len(row) != width and (len(row) < width or "".join(row[most:]).strip()):
            # No cell is shown: in such a row, any of them may belong to an unused column.
            raise InputError(
                f"Line {line} of {text.path} has {len(row)} cell(s), but the header has {width}. "
                f"Complete or remove it, and quote any cell that holds {text.separator!r}."
            )
        lines.append(line)
        cells += [row[k] for k in kept]
    grid = np.array(cells, object).reshape(len(lines), len(kept))
    return pd.DataFrame(grid, np.array(lines, int), kept, dtype=object)


def _refuse_nul(frame: pd.DataFrame, path: Path) -> None:
    for name, cells in frame.items():
        if lines := [line for line, cell in cells.items() if "\0" in cell]:
            raise InputError(
                f"The column '{name}' of {path} has a NUL character in rows {listing(lines)}. "
                "Remove it, or export the file again."
            )


def _has_row_names(text: _Text, width: int) -> bool:
    """R's write.table starts each row with a name of its own, for which the header has no cell."""
    names: set[str] = set()
    first, short, filled = 0, 0, False
    for line, row in islice(text.rows(), 1, None):
        if len(row) <= width:  # a few such rows are faults, and are named later
            short += 1
        elif row[0] in names:
            return False
        else:
            names.add(row[0])
            first, filled = first or line, filled or bool("".join(row[width:]).strip())
        if short >= len(names):
            return False
    if not names:
        return False
    counted = all(name.isdecimal() for name in names)
    if text.is_quoted(text.above + 1):
        like_r = text.is_quoted(first)
    else:
        like_r = counted and text.separator in "\t "
    if like_r and counted and not filled and not text.is_aligned:
        raise InputError(
            f"Each row of {text.path} has one cell more than the header, and its last is empty, so "
            "the first could be an id or R's row name. Save it with row.names = FALSE, or remove "
            "the separator that ends each row."
        )
    return like_r and filled


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
