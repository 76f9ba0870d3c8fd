"""SAS, SPSS and Stata files. Their declared missing codes arrive as missing values."""

import mmap
import re
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

from jointfit.data.readers.display_formats import as_displayed, format_name
from jointfit.data.readers.sheet import Labels, Sheet, Wants, library, numbered
from jointfit.errors import InputError
from jointfit.spec.text import decoded

READERS = {
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
    ".dta": ("Stata", "read_dta"),
}
_UNDECLARED = (".xpt", ".dta")  # these state no encoding, and hold text in any
_RECORD = 80
_MEMBER = re.compile(rb"HEADER RECORD\*{7}MEMB(ER|V8)  HEADER RECORD")
# Before the rows. Version 8 of the format may state their count in it.
_ROWS = re.compile(
    rb"HEADER RECORD\*{7}OBS(?:     |V8   )HEADER RECORD!{7}(?: {0,14}([0-9]{1,15}) )?"
)


def read_statistical(path: Path, keeps: Wants) -> Sheet:
    pyreadstat = library("pyreadstat", "stats", "SAS, SPSS and Stata files")
    suffix = path.suffix.lower()
    if suffix == ".xpt":
        _require_one_whole_member(path)
    program, reader = READERS[suffix]
    read = partial(getattr(pyreadstat, reader), path, disable_datetime_conversion=True)
    if suffix in _UNDECLARED:  # Latin-1 hands over the bytes as they are
        read = partial(read, encoding="ISO-8859-1")
    text = cache(partial(_text, path))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "column .* is duplicated")
        layout = read(metadataonly=True)[1]
        if suffix == ".xpt":
            _require_whole_rows(path, sum(layout.variable_storage_width.values()))
        stored = layout.column_names
        header = {name: text(_before_renaming(name, stored)) for name in stored}
        frame, about = read(usecols=[name for name in stored if keeps(header[name])])
    formats = about.original_variable_types
    for name, kind in about.readstat_variable_types.items():
        if kind == "string":
            frame[name] = frame[name].map(text)
            continue
        where = f"The column '{header[name]}' of {path}"
        frame[name] = as_displayed(frame[name], program, formats[name], where)
        if kind == "float" and frame[name].dtype.kind == "f":
            frame[name] = frame[name].astype("float32")
    labels: dict[str, Labels] = {
        name: {text(code): text(label) for code, label in own.items()}
        for name, own in about.variable_value_labels.items()
    }
    if program == "SAS":
        labels = _sas_labels(pyreadstat, path, formats)
    return Sheet(
        numbered(frame.rename(columns=header)),
        list(header.values()),
        {header[name]: own for name, own in labels.items()},
    )


def _text(path: Path, value: Any) -> Any:
    if path.suffix.lower() not in _UNDECLARED or not isinstance(value, str) or value.isascii():
        return value
    # Stata's long strings arrive decoded, whatever encoding was asked for.
    return value if max(value) > "\xff" else decoded(value.encode("latin-1"), path)


def _before_renaming(name: str, names: list[str]) -> str:
    """pyreadstat renames the second of two columns of one name, so that the first would win."""
    first = re.sub(r"_duplicated[0-9]+$", "", name)
    return first if first in names else name


def _require_one_whole_member(path: Path) -> None:
    """A transport file states no count of rows, so a second data set would be read as rows."""
    if path.stat().st_size % _RECORD:
        raise InputError(f"{path} is cut short, or is not a SAS transport file.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        members = len(_MEMBER.findall(content))
    if members != 1:
        raise InputError(
            f"{path} holds {members} data sets in SAS's XPORT format. Save each table as a file "
            "of its own, with the XPORT engine and not PROC CPORT."
        )


def _require_whole_rows(path: Path, width: int) -> None:
    """Rows of `width` bytes run across the records, and blanks fill the last record. So a file
    that is cut at a record's end mostly stops in the middle of a row."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        header = _ROWS.search(content)
        if header is None:
            raise InputError(f"{path} is cut short, before its first row. Copy it again.")
        rows, rest = divmod(len(content) - header.start() - _RECORD, width)
        is_filler = rest < _RECORD and not content[len(content) - rest :].strip(b" \0")
        stated = int(header[1] or 0)
    if not is_filler or rows < stated:
        raise InputError(f"{path} is cut short, after row {rows}. Copy or export it again.")


def _sas_labels(pyreadstat: Any, path: Path, formats: dict[str, str | None]) -> dict[str, Labels]:
    """SAS keeps value labels in a catalog beside the data."""
    known = {
        format_name(name): labels
        for catalog in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat"))
        if catalog.is_file()
        for name, labels in pyreadstat.read_sas7bcat(catalog)[1].value_labels.items()
    }
    names = {column: format_name(display) for column, display in formats.items()}
    return {column: known[name] for column, name in names.items() if name in known}
