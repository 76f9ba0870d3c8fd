"""What the heading of a pasted column says: which field it is, and in which unit."""

import re

from jointfit.serve.form import Field, PatientForm

SAME, SIMILAR, CONTAINS = 3, 2, 1  # how much a heading is like a field's name
_SHORTEST_ABBREVIATION = 3  # letters
_IN_BRACKETS = re.compile(r"[(\[](.*?)[)\]]")
_UNIT = re.compile(r"\S*/(?:[a-zµμ]?l|min|mol|m2|mm3)\b\S*|\b(?:mm|cm|kg|lbs?|mmhg)\b|%", re.I)
_TIME_UNITS = {
    "year": {"year", "yr", "y"},
    "month": {"month", "mo", "mth", "mon", "m"},
    "week": {"week", "wk", "w"},
    "day": {"day", "d"},
    "hour": {"hour", "hr", "h"},
}
_OF_TIME = {"time", "date", "when", "collected", "year", "yr", "month", "week", "day", "hour"}
# Words that a heading may add to a name without making it another quantity.
_HARMLESS = {"total", "serum", "plasma", "blood", "level", "value", "result", "s", "p"}
_HARMLESS_WITH_TIME = _OF_TIME | {"visit", "sample", "test", "of", "since", "entry", "baseline"}
_OF_A_PERSON = {"id", "patient", "subject", "usubjid", "mrn", "name", "surname", "hospital", "nh"}
_OF_A_PERSON |= {"birth", "dob"}


def _all_words(text: str) -> list[str]:
    """Without their plurals."""
    return [word.removesuffix("s") or word for word in re.findall(r"[^\W_]+", text.casefold())]


def _words(name: str) -> list[str]:
    """Those that are not of its unit."""
    return _all_words(_UNIT.sub(" ", _IN_BRACKETS.sub(" ", name)))


def names_a_person(heading: str) -> bool:
    return bool(_OF_A_PERSON & set(_words(heading)))


def is_a_unit(cell: str) -> bool:
    return bool(_UNIT.fullmatch(cell))


def _unit(name: str) -> str:
    written = _UNIT.findall(name) or _IN_BRACKETS.findall(name) or [""]
    return str(re.sub(r"[\s()\[\]]", "", written[0])).casefold().replace("μ", "u")


def likeness(heading: str, field: Field, form: PatientForm) -> int:
    """Or 0. "Bilirub." is similar to bilirubin, and "Direct bilirubin" only contains it."""
    words = _words(heading)
    names = [_words(name) for name in (field.name, field.label, field.marker) if name]
    if words and words in names:
        return SAME
    if field is form.time:
        alike, harmless = _OF_TIME & set(words), _HARMLESS_WITH_TIME
    else:
        harmless = _HARMLESS
        alike = {
            theirs
            for theirs in words
            for name in names
            for ours in name
            if min(len(ours), len(theirs)) >= _SHORTEST_ABBREVIATION
            and (ours.startswith(theirs) or theirs.startswith(ours))
        }
    if not alike:
        return 0
    return SIMILAR if set(words) <= alike | harmless else CONTAINS


def is_in_another_unit(heading: str, field: Field, form: PatientForm) -> bool:
    if field is form.time:
        words = set(_all_words(heading))
        theirs = next((unit for unit, spelt in _TIME_UNITS.items() if words & spelt), "")
        ours = "" if form.frozen.spec.dated else form.labels.unit
    else:
        theirs, ours = _unit(heading), _unit(field.label)
    return bool(theirs and ours and theirs != ours)
