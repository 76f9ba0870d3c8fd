"""Delimited text, as text cells indexed by their line numbers."""

import csv
import gzip
import io
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from jointfit.data.formats.sheet import LINES_ABOVE_HEADER, Sheet, Wants, header_merit
from jointfit.errors import InputError
from jointfit.spec.text import decoded

SEPARATORS = ",;\t|"


def read_delimited(path: Path, wants: Wants, keeps: Wants) -> tuple[Sheet, str]:
    """Also returns the separator."""
    content = gzip.decompress(path.read_bytes()) if is_gzipped(path) else path.read_bytes()
    stream = io.TextIOWrapper(io.BytesIO(decoded(content, path).encode()), "utf-8")
    del content
    head = list(islice(stream, LINES_ABOVE_HEADER)) or [""]
    above, separator = max(
        ((k, s) for k in range(len(head)) for s in SEPARATORS),
        key=lambda choice: header_merit(head[choice[0]].split(choice[1]), wants),
    )
    stream.seek(0)
    reader = csv.reader(
        islice(stream, above, None),
        delimiter=separator,
        skipinitialspace=separator != "\t",
        strict=True,
    )
    lines: list[int] = []
    cells: list[str] = []
    try:
        header = [name.strip() for name in next(reader, [])]
        width = max((k + 1 for k, name in enumerate(header) if name), default=0)
        if not width:
            raise InputError(f"{path} has no header row.")
        kept = [k for k in range(width) if keeps(header[k])]
        for row in reader:
            if not "".join(row).strip():
                continue
            if len(row) != width and (len(row) < width or "".join(row[len(header) :]).strip()):
                raise InputError(
                    f"Line {above + reader.line_num} of {path} has {len(row)} cell(s), but the "
                    f"header has {width}: '{separator.join(row)[:80]}'. Complete or remove it, and "
                    f"quote any cell that holds {separator!r}."
                )
            lines.append(above + reader.line_num)
            cells += [row[k] for k in kept]
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {above + reader.line_num} of {path}: {error}. Check its quotes."
        ) from None
    grid = np.array(cells, object).reshape(len(lines), len(kept))
    frame = pd.DataFrame(grid, np.array(lines, int), [header[k] for k in kept], dtype=object)
    return Sheet(frame, header[:width]), separator


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
