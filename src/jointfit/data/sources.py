"""The user's tables, linked by subject."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jointfit.data.cells import read_ids
from jointfit.data.codes import without_missing_codes
from jointfit.data.opening import open_table
from jointfit.data.table import Table, TableLike
from jointfit.data.wanted import Wanted
from jointfit.errors import InputError, listing, require_choice, unknown
from jointfit.spec.expression import columns_in
from jointfit.spec.model import ModelSpec

Visits: TypeAlias = TableLike | Mapping[str, TableLike]


class Linked(NamedTuple):
    table: Table
    subject: np.ndarray  # each row's position among the ids

    def take(self, rows: np.ndarray) -> "Linked":
        return Linked(self.table.take(rows), self.subject[rows])


class IncompleteError(InputError):
    """Some subjects lack a value that the model needs."""

    def __init__(self, column: str, ids: np.ndarray) -> None:
        super().__init__(column, ids)
        self.column, self.ids = column, ids

    def __str__(self) -> str:
        return (
            f"'{self.column}' is missing for {len(self.ids)} subject(s): {listing(self.ids)}. "
            'Fill it in, or leave these subjects out by setting incomplete = "drop" in the '
            "model."
        )


@dataclass(frozen=True)
class Sources:
    ids: np.ndarray
    subjects: Linked
    visits: dict[str, Linked]  # by marker
    one_table: bool

    def named(self, subjects: np.ndarray) -> str:
        """For a message: the ids of some subjects."""
        return f"subjects {listing(self.ids[np.unique(subjects)])}"

    def require_complete(self, column: str, values: np.ndarray, subject: np.ndarray) -> None:
        missing = pd.isna(values)
        if missing.any():
            raise IncompleteError(column, self.ids[np.unique(subject[missing])])

    def without(self, ids: np.ndarray) -> "Sources":
        kept = ~pd.Index(self.ids).isin(ids)
        renumbered = np.cumsum(kept) - 1

        def narrow(linked: Linked) -> Linked:
            rows = kept[linked.subject]
            return Linked(linked.table.take(rows), renumbered[linked.subject[rows]])

        visits = {name: narrow(linked) for name, linked in self.visits.items()}
        return replace(self, ids=self.ids[kept], subjects=narrow(self.subjects), visits=visits)


def one_per_group(
    values: np.ndarray, group: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's value (missing if it has none), and the groups that have several."""
    present = ~pd.isna(values)
    single = np.full(count, None if values.dtype == object else np.nan, values.dtype)
    single[group[present]] = values[present]
    return single, np.unique(group[present & (values != single[group])])


def link(wanted: Wanted, visits: Visits, subjects: TableLike | Table | None) -> Sources:
    spec = wanted.spec
    subject_id = spec.roster_id

    def read(source: TableLike, title: str) -> tuple[Table, np.ndarray]:
        return open_table(source, title, wanted).identified(spec.id)

    if isinstance(visits, Mapping):
        for name in visits:
            require_choice("marker among the visits tables", name, spec.markers)
        if spec.wide:
            raise InputError("Wide columns are not supported with a visits table for each marker.")
        if subjects is None or len(visits) < len(spec.markers):
            raise InputError(
                f"Give a visits table for each of {listing(spec.markers)}, and a subjects table."
            )
        tables = {name: read(visits[name], f"{name} visits") for name in spec.markers}
    else:
        tables = dict.fromkeys(spec.markers, read(visits, "visits"))

    if subjects is None:
        roster, roster_ids = next(iter(tables.values()))
        for name in (*columns_in(spec.surv.exit), spec.dates.get("origin")):
            if name in wanted.uses and name not in roster:
                raise InputError(
                    f"{unknown(f'column in {roster.title}', name, roster.header)} If it is in a "
                    "table of subjects, give that too (--subjects)."
                )
    else:
        roster = open_table(subjects, "subjects", wanted)
        if subject_id not in roster:
            raise InputError(
                f"The visits' id column is '{spec.id}', but {roster.title} has no '{subject_id}': "
                f"it has {listing(roster.header, 20)}. Name its id column by setting "
                'subject_id = "..." in the model.'
            )
        roster, roster_ids = roster.identified(subject_id)
    if not len(roster_ids):
        raise InputError(f"There are no rows in {roster.title}.")
    # Shorter ids first, so that whole numbers are in numerical order.
    ids = np.array(sorted(set(roster_ids), key=lambda text: (len(text), text)), dtype=object)
    index = pd.Index(ids, dtype=object)

    linked = {}
    for name, (table, row_ids) in tables.items():
        subject = index.get_indexer(row_ids)
        if (subject < 0).any():
            raise InputError(
                f"These ids are in {table.title} but not in {roster.title}: "
                f"{listing(pd.unique(row_ids[subject < 0]))}. Add the subjects, or remove their "
                "visits. Ids are compared as text, so 007 is not 7."
            )
        linked[name] = Linked(table, subject)
        if spec.long is not None:
            linked[name] = _one_test(spec, linked[name], columns_in(spec.markers[name].response))
    return Sources(ids, Linked(roster, index.get_indexer(roster_ids)), linked, subjects is None)


def _one_test(spec: ModelSpec, linked: Linked, response: list[str]) -> Linked:
    """The rows of a long table that hold one test, with the value column named after it."""
    assert spec.long is not None
    table, (test, value) = linked.table, spec.long
    wanted = [name for name in response if name not in table]
    if len(wanted) != 1:
        raise InputError(
            f"With a long table, each response reads one test, named as in the column '{test}' "
            f"and unlike any column; this one reads {listing(response)}."
        )
    codes, tests = pd.factorize(read_ids(table.cells(test)))
    if (codes < 0).any():
        raise InputError(f"'{test}' is empty in {table.rows(codes < 0)}. Fill it in.")
    rows = np.array([name.casefold() == wanted[0].casefold() for name in tests], bool)[codes]
    frame = table.frame.iloc[rows].rename(columns={table.cells(value).name: wanted[0]})
    if missing := spec.missing.get(wanted[0]):
        frame[wanted[0]] = without_missing_codes(frame[wanted[0]], missing, {})
    return Linked(replace(table, frame=frame), linked.subject[rows])
