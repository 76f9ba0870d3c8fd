"""SAS, SPSS and Stata files. Their declared missing codes arrive as missing values."""

from pathlib import Path
from typing import Any

from jointfit.data.formats.sheet import Labels, Sheet, Wants, library, numbered
from jointfit.errors import InputError

READERS = {
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".dta": "read_dta",
}


def read_statistical(path: Path, keeps: Wants) -> Sheet:
    pyreadstat = library("pyreadstat", "stats", "SAS, SPSS and Stata files")
    if path.suffix.lower() == ".xpt" and path.stat().st_size % 80:  # it states no count of rows
        raise InputError(f"{path} is cut short, or is not a SAS transport file.")
    read = getattr(pyreadstat, READERS[path.suffix.lower()])
    frame, about = read(path, dates_as_pandas_datetime=True)
    frame = frame[[name for name in frame if keeps(name)]]
    single = [name for name in frame if about.readstat_variable_types[name] == "float"]
    frame = frame.astype({name: "float32" for name in single if frame[name].dtype.kind == "f"})
    labels = about.variable_value_labels
    if path.suffix.lower() in (".sas7bdat", ".xpt"):
        labels = _sas_labels(pyreadstat, path, about.original_variable_types)
    return Sheet(numbered(frame), about.column_names, labels)


def _sas_labels(pyreadstat: Any, path: Path, formats: dict[str, str | None]) -> dict[str, Labels]:
    """SAS keeps value labels in a catalog beside the data."""

    def plain(name: str | None) -> str:
        return (name or "").upper().rstrip("0123456789.")

    known = {
        plain(name): labels
        for catalog in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat"))
        if catalog.is_file()
        for name, labels in pyreadstat.read_sas7bcat(catalog)[1].value_labels.items()
    }
    return {column: known[plain(name)] for column, name in formats.items() if plain(name) in known}
