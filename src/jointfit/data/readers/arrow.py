"""Parquet files, and tables that speak Arrow, as those of Polars do."""

from pathlib import Path
from typing import Any

from jointfit.data.readers.sheet import Sheet, Wants, library, numbered


def read_parquet(path: Path, keeps: Wants) -> Sheet:
    with library("pyarrow.parquet", "arrow", "Parquet files").ParquetFile(path) as file:
        header = file.schema_arrow.names
        sheet = _sheet(file.read([name for name in header if keeps(name)]), header)
    return sheet._replace(frame=numbered(sheet.frame))


def read_arrow(source: Any, keeps: Wants) -> Sheet:
    as_table = library("pyarrow", "arrow", "Polars and Arrow tables").table
    if hasattr(source, "get_columns"):  # Polars has types that Arrow lacks, so choose first
        header = source.columns
        return _sheet(as_table(source[[name for name in header if keeps(name)]]), header)
    table = as_table(source)
    header = table.column_names
    return _sheet(table.select([k for k, name in enumerate(header) if keeps(name)]), header)


def _sheet(table: Any, header: list[str]) -> Sheet:
    # Whole numbers stay exact beside missing values, since they may be ids.
    frame = table.to_pandas(integer_object_nulls=True, date_as_object=False, ignore_metadata=True)
    # pandas and R record an order that the user chose. Others list levels as they first met them,
    # and the reference level must not depend on the order of the rows.
    if not {b"pandas", b"r"} & set(table.schema.metadata or ()):
        for name, column in frame.select_dtypes("category").items():
            if not column.cat.ordered:
                levels = sorted(column.cat.categories, key=lambda level: str(level).casefold())
                frame[name] = column.cat.reorder_categories(levels)
    return Sheet(frame, header)
