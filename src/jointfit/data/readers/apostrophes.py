"""The apostrophe that keeps a spreadsheet from running a text cell, such as +ve, as a formula.

We add it when we write a CSV file, and take it off again when we read one.
"""

import re

# A spreadsheet may also start a new cell after a semicolon or a tab.
_CELL_START = r"(^|[;\t\r\n])"
# Text that has apostrophes there already gets one more, so that it too reads back as it was.
_BEFORE_FORMULA = r"(?='*[\s\"]*[=+\-@＝＋－＠].)"
_UNMARKED = re.compile(_CELL_START + _BEFORE_FORMULA, re.DOTALL)
_MARKED = re.compile(_CELL_START + "'" + _BEFORE_FORMULA, re.DOTALL)
_NUMBER = re.compile(r"[-+][0-9.]+([eE][-+]?[0-9]+)?")


def with_apostrophe(text: str) -> str:
    return text if _NUMBER.fullmatch(text) else _UNMARKED.sub(r"\1'", text)


def without_apostrophe(cell: str) -> str:
    """The inverse of `with_apostrophe`. A cell that it could not have written stays as it is."""
    if "'" not in cell:
        return cell
    text = _MARKED.sub(r"\1", cell)
    return text if with_apostrophe(text) == cell else cell
