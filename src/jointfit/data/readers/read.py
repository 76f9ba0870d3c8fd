"""Choose the reader for a table or a file."""

from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from jointfit.data.readers import arrow, statistical
from jointfit.data.readers.decimals import with_decimal_points
from jointfit.data.readers.delimited import read_delimited
from jointfit.data.readers.r_tables import read_r
from jointfit.data.readers.reticulate import require_no_lost_na, without_integer_na
from jointfit.data.readers.sheet import Sheet
from jointfit.data.readers.times import with_durations
from jointfit.data.readers.workbooks import read_workbook
from jointfit.data.wanted import Wanted
from jointfit.errors import InputError
from jointfit.files import file_and_sheet

_WORKBOOKS = (".xlsx", ".xlsm", ".xls")
_SAVE_INSTEAD = {
    **dict.fromkeys((".ods", ".xlsb", ".numbers"), "Save it as .xlsx or .csv."),
    **dict.fromkeys((".zip", ".7z", ".bz2", ".xz"), "Unpack it, or compress it with gzip."),
}


def is_table(source: object) -> bool:
    return isinstance(source, str | PathLike | pd.DataFrame) or (
        hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns")
    )


def read_sheet(source: Any, title: str, wanted: Wanted) -> Sheet:
    sheet = _read(source, title, wanted)
    return sheet._replace(frame=with_durations(without_integer_na(sheet.frame)))


def _read(source: Any, title: str, wanted: Wanted) -> Sheet:
    if isinstance(source, pd.DataFrame):
        inside = [n for n in source.index.names if n and n not in source and wanted.reads(str(n))]
        frame = source.reset_index(inside) if inside else source
        require_no_lost_na(frame, wanted.reads, title)
        header = [str(name).strip() for name in frame.columns]
        kept = [wanted.keeps(name) for name in header]
        return Sheet(frame.set_axis(header, axis=1).loc[:, kept], header)
    if hasattr(source, "__arrow_c_stream__"):
        return arrow.read_arrow(source, wanted.keeps)
    if not isinstance(source, str | PathLike):
        raise InputError(
            f"The {title} must be a pandas, Polars or Arrow table, or a file's path, not "
            f"{type(source).__name__}."
        )
    path, sheet = file_and_sheet(source)
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from None
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty. Save or copy it again.")
    try:
        return _read_file(path, sheet, wanted)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        # Its message is left out, because it may quote any cell.
        raise InputError(
            f"Cannot read {path} as a {path.suffix} file ({type(error).__name__}). It may be cut "
            "short, protected by a password, or of another format or encoding than it says."
        ) from None


def _read_file(path: Path, sheet: str | None, wanted: Wanted) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in _SAVE_INSTEAD:
        raise InputError(
            f"{suffix} files, such as {path}, are not supported. {_SAVE_INSTEAD[suffix]}"
        )
    if suffix in _WORKBOOKS:
        return read_workbook(path, sheet, wanted.reads, wanted.keeps)
    if suffix in statistical.READERS:
        return statistical.read_statistical(path, wanted.keeps)
    if suffix in (".rds", ".rda", ".rdata"):
        return read_r(path, sheet, wanted.reads, wanted.keeps)
    if suffix in (".parquet", ".pq"):
        return arrow.read_parquet(path, wanted.keeps)
    found, separator = read_delimited(path, wanted.reads, wanted.keeps, wanted.takes_numbers)
    frame = with_decimal_points(found.frame, wanted.may_be_numeric, separator, path)
    return found._replace(frame=frame)
