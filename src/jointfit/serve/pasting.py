"""A table that was pasted from a spreadsheet or a record system, matched to the form's columns.

No cell is lost on the way. Each is in the header, in a row, or in a line that is called skipped.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from jointfit.data.cleaning.dates import looks_like_a_date
from jointfit.data.readers.decimals import typed_numbers
from jointfit.errors import InputError
from jointfit.serve import headings
from jointfit.serve.cells import TODAY
from jointfit.serve.form import Field, PatientForm
from jointfit.serve.requests import MOST_VISITS

_MOST_COLUMNS = 60
_MOST_ABOVE = 10  # lines, among which the header is sought
_ONE_NUMBER = re.compile(r"\s*[-+−]?\d*,?\d*\s*")
Lines = list[list[str]]


class Column(NamedTuple):
    heading: str
    field: str | None = None  # the name of the one that it fills
    by: Literal["name", "similar name", "position", ""] = ""
    remark: str = ""


class Pasted(NamedTuple):
    columns: list[Column]
    rows: list[list[str]]
    skipped: list[list[str]]  # the lines above the rows, other than the header
    doubts: list[str]  # why the user should look at the matching before it is used


def _separator(text: str, is_first_column: bool) -> str:
    """Lines such as 1,4 are numbers with decimal commas, if they go into a column of values."""
    for separator in "\t;|":
        if separator in text:
            return separator
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if all(map(looks_like_a_date, lines)):
        return "\t"
    if all(len(line.split()) > 1 and ", " not in line for line in lines):
        is_spaced = all(map(_ONE_NUMBER.fullmatch, lines[-1].split()[1:])) or "," not in text
        return " " if is_spaced else ","
    return "," if is_first_column or not all(map(_ONE_NUMBER.fullmatch, lines)) else "\t"


def _lines(text: str, separator: str) -> Lines:
    """All of one length, and without the empty columns and lines at the end."""

    def parsed(quoting: Literal[0, 3]) -> Lines:
        stream, padded = io.StringIO(text, newline=""), separator != "\t"
        reader = csv.reader(
            stream, delimiter=separator, skipinitialspace=padded, quoting=quoting, strict=True
        )
        return [[cell.strip() for cell in line] for line in reader]

    if len(text) > csv.field_size_limit():
        raise InputError("That is too much text for one patient's visits. Copy less.")
    try:
        lines = parsed(csv.QUOTE_MINIMAL)
    except csv.Error:  # then its quotation marks are only text, as in a note
        lines = parsed(csv.QUOTE_NONE)
    while lines and not any(lines[-1]):
        lines.pop()
    width = max((k + 1 for line in lines for k, cell in enumerate(line) if cell), default=0)
    if width > _MOST_COLUMNS or len(lines) > 2 * MOST_VISITS + _MOST_ABOVE:
        raise InputError(f"At most {MOST_VISITS} visits, in {_MOST_COLUMNS} columns, can be used.")
    return [(line + [""] * width)[:width] for line in lines]


def _holds_data(line: Sequence[str], fields: Sequence[Field]) -> bool:
    levels = {level.casefold() for field in fields for level in field.levels} | {TODAY}
    return any(number is not None for number in typed_numbers(line)) or any(
        looks_like_a_date(cell) or cell.casefold() in levels for cell in line
    )


def _by_name(header: Sequence[str], form: PatientForm) -> list[Column]:
    """A column and a field are matched only if neither has an equally good rival."""
    columns, free = [Column(heading) for heading in header], list(form.visits)
    for likeness in (headings.SAME, headings.SIMILAR, headings.CONTAINS):
        pairs = [
            (k, field)
            for k, column in enumerate(columns)
            for field in free
            if column.field is None and headings.likeness(column.heading, field, form) == likeness
        ]
        for k, field in pairs:
            if sum(k == j or field is other for j, other in pairs) == 1:
                is_same = likeness == headings.SAME
                columns[k] = Column(header[k], field.name, "name" if is_same else "similar name")
                free.remove(field)
    return columns


def _by_position(columns: list[Column], fields: Sequence[Field]) -> list[Column]:
    """The columns that have no field take these, from left to right."""
    spare = iter(fields)
    return [
        column._replace(field=field.name, by="position")
        if column.field is None and (field := next(spare, None))
        else column
        for column in columns
    ]


def _header(lines: Lines, form: PatientForm) -> int | None:
    """The position of the line that names most fields, which a title or a line of units does not.
    One that names none is a header only if no data come before it."""
    best, position, is_below_data = (0, 0), None, False
    for k, line in enumerate(lines[:_MOST_ABOVE]):
        if _holds_data(line, form.visits):
            is_below_data = True
            continue
        named = sum(bool(column.field) for column in _by_name(line, form))
        merit = named, sum(map(bool, line))
        if merit > best and (named > max(best[0], 1) or not is_below_data):
            best, position = merit, k
    return position


def _with_a_column_for_each_test(
    header: list[str], rows: Lines, form: PatientForm
) -> tuple[list[str], Lines]:
    """A laboratory's report names the test in one column, and has its value in the next."""
    markers = [field for field in form.visits if field.marker]
    for k in range(len(header) - 1):
        tests = list(dict.fromkeys(row[k] for row in rows if any(row)))
        is_named = any(
            headings.likeness(t, f, form) >= headings.SIMILAR for t in tests for f in markers
        )
        if is_named and all(tests) and _holds_data([row[k + 1] for row in rows], markers):
            spread = [[row[k + 1] if row[k] == test else "" for test in tests] for row in rows]
            rows = [[*row[:k], *new, *row[k + 2 :]] for row, new in zip(rows, spread, strict=True)]
            return [*header[:k], *tests, *header[k + 2 :]], rows
    return header, rows


def _doubts_of_columns(columns: list[Column], form: PatientForm, has_header: bool) -> Iterator[str]:
    fields = {field.name: field for field in form.visits}
    used = [fields[column.field] for column in columns if column.field]
    has_unused, has_choice = len(used) < len(columns), len(used) > 2
    if any(column.by == "position" for column in columns):
        if has_header or has_unused or has_choice:
            yield "Some columns could only be matched by their position."
    elif has_unused and len(used) < len(fields):
        yield "Some of the form's columns have found no match."
    for heading, name, by, _ in columns:
        if (
            name
            and by != "position"
            and headings.likeness(heading, fields[name], form) == headings.CONTAINS
        ):
            yield f"Is '{heading}' the same as '{fields[name].label}'?"


def _doubts_of_cells(
    columns: list[Column], rows: Lines, under_header: Lines, form: PatientForm
) -> Iterator[str]:
    """A unit may stand in a heading, in a line under it, or in a column beside the values."""
    fields = {field.name: field for field in form.visits}
    unused = [k for k, column in enumerate(columns) if not column.field]
    for k, (heading, name, *_) in enumerate(columns):
        if name:
            said = [heading, *(f"({line[k]})" for line in under_header)]
            beside = [j for j in unused if fields[name].marker and _is_unit_of(k, j, columns, rows)]
            said += [row[j] for j in beside for row in rows if row[k]]
            if any(headings.is_in_another_unit(text, fields[name], form) for text in said):
                yield f"'{heading}' seems to be in another unit than '{fields[name].label}'."
        elif headings.names_a_person(heading) and len({row[k] for row in rows} - {""}) > 1:
            yield f"'{heading}' has several values. Are these the rows of one patient?"


def _is_unit_of(values: int, other: int, columns: list[Column], rows: Lines) -> bool:
    """Whether a column holds units, and follows the values with no other test's in between."""
    filled = [row for row in rows if row[values]]
    between = (row[k] for row in filled for k in range(values + 1, other) if columns[k].field)
    return other > values and not any(between) and any(headings.is_a_unit(r[other]) for r in filled)


def read_pasted(form: PatientForm, text: str, first: int = 0) -> Pasted:
    """`first` is the position of the form's column into which it was pasted."""
    lines = _lines(text, _separator(text, first == 0))
    position = _header(lines, form)
    below = 0 if position is None else position + 1
    data = [k for k in range(below, len(lines)) if _holds_data(lines[k], form.visits)]
    if not data:
        raise InputError("What was pasted has no row with a number or a date.")
    under_header = [line for line in lines[below : data[0]] if any(line)]
    above = [line for line in lines[: position or 0] if any(line)]
    rows = lines[data[0] if under_header else below :]
    if position is None:
        first = first if len(rows[0]) <= len(form.visits) - first else 0
        columns = _by_position([Column("")] * len(rows[0]), form.visits[first:])
    else:
        header = lines[position]
        if not under_header:
            header, rows = _with_a_column_for_each_test(header, rows, form)
        columns = _by_name(header, form)
        left = [f for f in form.visits if f.name not in {column.field for column in columns}]
        if len(left) == sum(column.field is None for column in columns):
            columns = _by_position(columns, left)
    # Values that go beside times which are there already have to keep their empty rows.
    if any(column.field == form.time.name for column in columns):
        rows = [row for row in rows if any(row)]
    if len(rows) > MOST_VISITS:
        raise InputError(f"That is {len(rows)} rows. At most {MOST_VISITS} visits can be used.")
    doubts = [
        *_doubts_of_columns(columns, form, position is not None),
        *_doubts_of_cells(columns, rows, under_header, form),
    ]
    if any(_holds_data(line, form.visits) for line in above):
        doubts.append("A line above the header holds a number or a date, and is not used.")
    columns = [c if c.field else c._replace(remark="This column is not used.") for c in columns]
    return Pasted(columns, rows, above + under_header, doubts)
