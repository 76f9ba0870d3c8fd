"""Excel workbooks. A cell with an error, such as #DIV/0!, stays text, so that it gets named."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from jointfit.data.readers.sheet import (
    LINES_ABOVE_HEADER,
    Sheet,
    Wants,
    chosen_table,
    header_merit,
    require_header,
)
from jointfit.errors import InputError

_Sheets: TypeAlias = dict[str, Callable[[], Iterator[Sequence[Any]]]]


def read_workbook(path: Path, name: str | None, wants: Wants, keeps: Wants) -> Sheet:
    with (_xls if path.suffix.lower() == ".xls" else _xlsx)(path) as sheets:
        merits = {
            title: [header_merit(row, wants) for row in islice(rows(), LINES_ABOVE_HEADER)]
            for title, rows in sheets.items()
        }
        useful = {title: any(found for found, _ in own) for title, own in merits.items()}
        title = chosen_table(path, name, useful, "sheet")
        if not merits[title]:
            raise InputError(f"The sheet '{title}' of {path} is empty.")
        above = merits[title].index(max(merits[title]))
        rows = islice(sheets[title](), above, None)
        header = ["" if cell is None else str(cell).strip() for cell in next(rows)]
        require_header(header, wants, f"The sheet '{title}' of {path}")
        kept = [k for k, column in enumerate(header) if column and keeps(column)]
        body = {
            number: [row[k] if k < len(row) else None for k in kept]
            for number, row in enumerate(rows, above + 2)
            if any(cell not in (None, "") for cell in row)
        }
    frame = pd.DataFrame(list(body.values()), list(body), [header[k] for k in kept], dtype=object)
    return Sheet(frame, [column for column in header if column])


@contextmanager
def _xlsx(path: Path) -> Iterator[_Sheets]:
    from openpyxl import load_workbook

    def rows(title: str) -> Iterator[Sequence[Any]]:
        for book in (values, formulas):
            book[title].reset_dimensions()  # some programs state too small a range
        # A formula that no spreadsheet has computed yet has no value, and is not a missing one.
        for cells, typed in zip(values[title].rows, formulas[title].values, strict=True):
            yield [
                text if cell.value is None and cell.data_type == "n" else cell.value
                for cell, text in zip(cells, typed, strict=True)
            ]

    load = partial(load_workbook, path, read_only=True, keep_links=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        with closing(load(data_only=True)) as values, closing(load()) as formulas:
            yield {sheet.title: partial(rows, sheet.title) for sheet in values.worksheets}


@contextmanager
def _xls(path: Path) -> Iterator[_Sheets]:
    import xlrd
    from openpyxl.styles.numbers import is_timedelta_format

    def value(cell: Any) -> Any:
        if cell.ctype == xlrd.XL_CELL_DATE:
            shown = book.format_map[book.xf_list[cell.xf_index].format_key].format_str
            try:
                if is_timedelta_format(shown) or 0 <= cell.value < 1:
                    return timedelta(milliseconds=round(cell.value * 86_400_000))
                return xlrd.xldate_as_datetime(cell.value, book.datemode)
            except OverflowError:
                return "#VALUE!"  # as openpyxl gives it
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code[cell.value]
        return None if cell.value == "" else cell.value

    def rows(sheet: Any) -> Iterator[Sequence[Any]]:
        return ([value(cell) for cell in row] for row in sheet.get_rows())

    with xlrd.open_workbook(path, logfile=sys.stderr, formatting_info=True) as book:
        yield {sheet.name: partial(rows, sheet) for sheet in book.sheets()}
