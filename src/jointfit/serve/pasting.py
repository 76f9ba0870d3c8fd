"""A table that was pasted from a spreadsheet or a record system, matched to the form's columns.

No cell is lost on the way. Each is in the header, in a row, or in a line that is called skipped.
"""

import csv
import io
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jointfit.data.cleaning.dates import looks_like_a_date
from jointfit.data.readers.decimals import typed_numbers
from jointfit.display.labels import time_unit
from jointfit.errors import InputError
from jointfit.serve.cells import TODAY
from jointfit.serve.form import Field, Form
from jointfit.serve.requests import MOST_VISITS

_MOST_COLUMNS = 60
_SHORTEST_ABBREVIATION = 3  # letters
_TIME_WORDS = {"time", "date", "when", "year", "month", "week", "day", "hour"}
_ID_WORDS = {"id", "patient", "subject", "usubjid", "mrn"}
_IN_BRACKETS = re.compile(r"[(\[](.*?)[)\]]")
_ONE_NUMBER = re.compile(r"\s*[-+−]?\d*,?\d*\s*")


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


def _lines(text: str, separator: str) -> list[list[str]]:
    """Those that are not empty, all of one length, and without the empty columns at their end."""
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        skipinitialspace=separator != "\t",
        strict=True,
    )
    try:
        lines = [[cell.strip() for cell in line] for line in reader]
    except csv.Error:
        raise InputError(
            f"Line {reader.line_num} of what was pasted has a stray quotation mark. Remove it, or "
            "copy only the columns that are needed."
        ) from None
    lines = [line for line in lines if any(line)]
    width = max((k + 1 for line in lines for k, cell in enumerate(line) if cell), default=0)
    if width > _MOST_COLUMNS:
        raise InputError(f"At most {_MOST_COLUMNS} columns can be pasted. Copy fewer.")
    return [(line + [""] * width)[:width] for line in lines]


def _holds_data(line: Sequence[str], fields: Sequence[Field]) -> bool:
    levels = {level.casefold() for field in fields for level in field.levels} | {TODAY}
    return any(number is not None for number in typed_numbers(line)) or any(
        looks_like_a_date(cell) or cell.casefold() in levels for cell in line
    )


def _words(name: str) -> list[str]:
    """Without a unit in brackets, and without plurals."""
    words = re.findall(r"[^\W_]+", _IN_BRACKETS.sub(" ", name).casefold())
    return [word.removesuffix("s") or word for word in words]


def _unit(name: str) -> str:
    return "".join(_IN_BRACKETS.findall(name)[:1]).casefold().replace(" ", "").replace("μ", "u")


def _likeness(heading: str, field: Field, form: Form) -> int:
    """2 for the field's own name or label, 1 for a similar one, and otherwise 0."""
    words = _words(heading)
    names = [_words(name) for name in (field.name, field.label, field.marker) if name]
    if words and words in names:
        return 2
    if field is form.time:
        return int(bool(_TIME_WORDS & set(words)))
    return int(
        any(
            min(len(ours), len(theirs)) >= _SHORTEST_ABBREVIATION
            and (ours.startswith(theirs) or theirs.startswith(ours))
            for name in names
            for ours in name
            for theirs in words
        )
    )


def _unit_doubt(heading: str, field: Field, form: Form) -> str:
    if field is form.time:
        theirs, ours = time_unit(heading), "" if form.frozen.spec.dated else form.labels.unit
    else:
        theirs, ours = _unit(heading), _unit(field.label)
    if theirs and ours and theirs != ours:
        return f"'{heading}' seems to be in another unit than '{field.label}'."
    return ""


def _by_name(header: Sequence[str], form: Form) -> list[Column]:
    """A column and a field are matched only if neither has an equally good rival."""
    columns, free = [Column(heading) for heading in header], list(form.visits)
    ways: dict[int, Literal["name", "similar name"]] = {2: "name", 1: "similar name"}
    for likeness, by in ways.items():
        pairs = [
            (k, field)
            for k, column in enumerate(columns)
            for field in free
            if column.field is None and _likeness(column.heading, field, form) == likeness
        ]
        for k, field in pairs:
            if sum(k == j or field is other for j, other in pairs) == 1:
                columns[k] = Column(header[k], field.name, by)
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


def _doubts(columns: list[Column], rows: list[list[str]], form: Form, is_named: bool) -> list[str]:
    fields, doubts = {field.name: field for field in form.visits}, []
    used = [fields[column.field] for column in columns if column.field]
    has_unused = len(used) < len(columns)
    if any(column.by == "position" for column in columns) and (is_named or has_unused):
        doubts.append("Some columns could only be matched by their position.")
    elif has_unused and len(used) < len(fields):
        doubts.append("Some of the form's columns have found no match.")
    for k, column in enumerate(columns):
        is_id = not column.field and _ID_WORDS & set(_words(column.heading))
        if is_id and len({row[k] for row in rows} - {""}) > 1:
            doubts.append(f"'{column.heading}' has several values. Are these rows of one patient?")
    return doubts


def read_pasted(form: Form, text: str, first: int = 0) -> Pasted:
    """`first` is the position of the form's column into which it was pasted."""
    lines = _lines(text, _separator(text, first == 0))
    top = next((k for k, line in enumerate(lines) if _holds_data(line, form.visits)), None)
    if top is None:
        raise InputError("What was pasted has no row with a number or a date.")
    above, rows, under_header = lines[:top], lines[top:], []
    if len(rows) > MOST_VISITS:
        raise InputError(f"That is {len(rows)} rows. At most {MOST_VISITS} visits can be used.")
    if above:  # the header is the line that names most fields, and not a title or a line of units
        named = [_by_name(line, form) for line in above]
        merits = [(sum(bool(c.field) for c in n), sum(bool(c.heading) for c in n)) for n in named]
        best = merits.index(max(merits))
        columns, matched = named[best], {column.field for column in named[best]}
        del above[best]
        under_header = above[best:]
        left = [field for field in form.visits if field.name not in matched]
        if len(left) == sum(column.field is None for column in columns):
            columns = _by_position(columns, left)
    else:
        first = first if len(rows[0]) <= len(form.visits) - first else 0
        columns = _by_position([Column("")] * len(rows[0]), form.visits[first:])
    columns = [c if c.field else c._replace(remark="This column is not used.") for c in columns]
    doubts = _doubts(columns, rows, form, top > 0)
    fields = {field.name: field for field in form.visits}
    for k, column in enumerate(columns):
        if column.field:
            units = "".join(f" ({line[k]})" for line in under_header if line[k])
            doubts += filter(
                None, [_unit_doubt(column.heading + units, fields[column.field], form)]
            )
    return Pasted(columns, rows, above, doubts)
