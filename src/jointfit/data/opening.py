"""From whatever the user gave to a table whose cells mean what they say."""

from dataclasses import replace
from os import PathLike

import pandas as pd

from jointfit.data.cleaning.codes import with_labels, without_missing_codes
from jointfit.data.cleaning.dates import dates_and_order, holds_dates
from jointfit.data.cleaning.wide import lengthened
from jointfit.data.readers.read import read_sheet
from jointfit.data.table import Table, TableLike
from jointfit.data.wanted import Use, Wanted
from jointfit.spec.tables import DAYS_IN, date_order


def open_table(source: TableLike | Table, kind: str, wanted: Wanted) -> Table:
    if isinstance(source, Table):
        return source
    spec, sheet = wanted.spec, read_sheet(source, kind, wanted)
    title = (
        f"the {kind} file {source}" if isinstance(source, str | PathLike) else f"the {kind} table"
    )
    sheet = sheet._replace(frame=_in_double_precision(sheet.frame))
    if spec.wide and kind == "visits":
        sheet = lengthened(spec, sheet, title)
    factors = [name for name, uses in wanted.uses.items() if Use.CATEGORY in uses]
    table = Table(sheet.frame, title, factors, sheet.header)
    for name in (name for name in wanted.uses if name in table):
        cells = original = table.cells(name)
        labels, where = sheet.labels.get(original.name, {}), table.describe(name)
        if codes := spec.missing.get(name):
            cells = without_missing_codes(cells, codes, labels)
        if labels and codes != ():
            cells = with_labels(cells, labels, wanted.uses[name], name, where)
        if _holds_durations(cells):
            day = pd.Timedelta(days=DAYS_IN[spec.dates.get("unit", "days")])
            cells = (pd.to_timedelta(cells) / day).astype(float)
        elif name in wanted.dates:
            optional = wanted.planned and name != spec.dates["origin"]
            if not optional or holds_dates(cells):
                cells, order = dates_and_order(cells, date_order(spec.dates, name), where)
                if order:
                    table = replace(table, date_orders={**table.date_orders, name: order})
        if cells is not original:
            table = table.with_cells(name, cells)
    return table


def _holds_durations(cells: pd.Series) -> bool:
    return cells.dtype.kind == "m" or (
        cells.dtype == object and pd.api.types.infer_dtype(cells) == "timedelta"
    )


def _in_double_precision(frame: pd.DataFrame) -> pd.DataFrame:
    """By way of text. Otherwise the 0.1 that the user sees would be over 0.1."""
    frame = frame.copy(deep=False)
    for k, dtype in enumerate(frame.dtypes):
        if dtype.kind == "f" and dtype.itemsize == 4:
            single = frame.iloc[:, k].to_numpy("float32", na_value=float("nan"))
            frame.isetitem(k, single.astype(str).astype(float))
    return frame
