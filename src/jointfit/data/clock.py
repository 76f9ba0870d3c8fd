"""Dates as times since each subject's origin, and back."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from jointfit.data.cleaning.dates import elapsed, looks_like_a_date, read_dates
from jointfit.data.sources import Linked, Sources
from jointfit.data.table import Table
from jointfit.data.wanted import Wanted
from jointfit.errors import InputError, unknown
from jointfit.spec.model import ModelSpec
from jointfit.spec.tables import DAYS_IN, date_order

ANY_DAY = pd.Timestamp("2000-01-01")  # for simulated subjects who were given no origin


def on_the_clock(wanted: Wanted, sources: Sources) -> Sources:
    """The same tables, with the model's date columns as numbers."""
    spec, tables = wanted.spec, [sources.subjects, *sources.visits.values()]
    if not any(_dated(wanted, linked) for linked in tables):
        return sources
    # An empty table needs no origin, as when a population is described by its covariates alone.
    filled = any(t.table.cells(name).notna().any() for t in tables for name in _dated(wanted, t))
    origins = read_origins(spec, sources) if filled else planned_origins(spec, sources)

    def converted(linked: Linked) -> Linked:
        table, start = linked.table, origins.iloc[linked.subject]
        for name in _dated(wanted, linked):
            times = elapsed(linked.table.cells(name), start, DAYS_IN[spec.dates["unit"]])
            table = table.with_cells(name, pd.Series(times, table.frame.index))
        return linked._replace(table=table)

    visits = {name: converted(linked) for name, linked in sources.visits.items()}
    return replace(sources, subjects=converted(sources.subjects), visits=visits)


def _dated(wanted: Wanted, linked: Linked) -> list[str]:
    """The origin stays a date, unless the model reads it too, as a time of 0."""
    spec, table = wanted.spec, linked.table
    names = [n for n in wanted.dates if n != spec.dates["origin"] or n in spec.date_columns]
    return [name for name in names if name in table and table.cells(name).dtype.kind == "M"]


def _holders(spec: ModelSpec, sources: Sources) -> list[Linked]:
    if spec.dates["origin"] in sources.subjects.table:
        return [sources.subjects]
    return [linked for linked in sources.visits.values() if spec.dates["origin"] in linked.table]


def read_origins(spec: ModelSpec, sources: Sources) -> pd.Series:
    """Each subject's origin, from the subjects' rows or else from their visits."""
    name = spec.dates["origin"]
    holders = _holders(spec, sources)
    if not holders:
        table = sources.subjects.table
        raise unknown(f"column for the dates' origin in {table.title}", name, table.header)
    cells = pd.concat([linked.table.cells(name) for linked in holders], ignore_index=True)
    own = cells.groupby(np.concatenate([linked.subject for linked in holders]))
    origins = own.min().reindex(range(len(sources.ids)))
    if (varying := (own.nunique() > 1)).any():
        raise InputError(
            f"The origin '{name}' varies within a subject, for "
            f"{sources.named(varying.index[varying].to_numpy())}. Give each subject one."
        )
    sources.require_complete(name, origins.to_numpy(), np.arange(len(origins)))
    return origins


def planned_origins(spec: ModelSpec, sources: Sources) -> pd.Series:
    if _holders(spec, sources):
        return read_origins(spec, sources)
    return pd.Series(ANY_DAY, range(len(sources.ids)))


def settled_orders(sources: Sources) -> dict[str, str]:
    """The order of day and month in each column whose dates show one, and only one."""
    tables = [linked.table for linked in (sources.subjects, *sources.visits.values())]
    shown = sorted({pair for table in tables for pair in table.date_orders.items()})
    counts = Counter(name for name, _ in shown)
    return {name: order for name, order in shown if counts[name] == 1}


def subject_times(spec: ModelSpec, table: Table, name: str) -> np.ndarray:
    """A column that the model does not read, on its clock if it holds dates."""
    cells = table.cells(name)
    if not (spec.dated and any(looks_like_a_date(str(cell).strip()) for cell in cells[:100])):
        return table.values(name)
    dates, origins = (
        read_dates(table.cells(column), date_order(spec.dates, column), table.describe(column))
        for column in (name, spec.dates["origin"])
    )
    return elapsed(dates, origins, DAYS_IN[spec.dates["unit"]])


def as_dates(spec: ModelSpec, times: pd.DataFrame, origins: pd.Series) -> pd.DataFrame:
    """A simulated table as the model reads it. `origins` has one for each row."""
    names = {name.casefold() for name in spec.date_columns}
    start, days = origins.set_axis(times.index), DAYS_IN[spec.dates["unit"]]
    dates = {
        name: start + pd.to_timedelta((times[name].astype(float) * days * 864e8).round(), "us")
        for name in times
        if name.casefold() in names and times[name].dtype.kind != "M"
    }
    return times.assign(**dates)
