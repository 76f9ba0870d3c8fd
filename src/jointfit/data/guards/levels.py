"""A level that is another one, mistyped."""

import re
from collections.abc import Iterator

import pandas as pd

from jointfit.data.guards.doubt import Doubt, Reading
from jointfit.spec.expression import is_text

_WORD = re.compile(r"[A-Z]?[^\W\dA-Z_]+|[A-Z]+(?![a-z])|\d+|[-+<>=≤≥]")
_NUMERAL = re.compile(r"[ivx]+[abc]?")
_MOST_LEVELS = 200
# Real words that are one letter apart.
_NEIGHBOURS = [
    {"iceland", "ireland"},
    {"iran", "iraq"},
    {"gambia", "zambia"},
    {"ileum", "ilium"},
]
_OPPOSED_PREFIXES = [("a", ""), ("micro", "macro"), ("ab", "ad"), ("af", "ef")]
_KEYBOARD = {
    key: column + row / 2 + 1j * row
    for row, keys in enumerate(("qwertyuiop", "asdfghjkl", "zxcvbnm"))
    for column, key in enumerate(keys)
}
_SOUND_ALIKE = ("aeiouy", "cksz", "dt", "fv", "bp")


def _words(level: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(level)]


def _one_slip_apart(a: str, b: str) -> bool:
    """A letter changed, added or left out, or two swapped."""
    k = next((k for k, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[k:], b[k:]
    return a[1:] in (b[1:], b) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])


def _are_two_words(a: str, b: str) -> bool:
    """As Iceland and Ireland are, or typical and atypical."""
    return {a, b} in _NEIGHBOURS or any(
        x.startswith(one) and y == other + x.removeprefix(one)
        for one, other in _OPPOSED_PREFIXES
        for x, y in ((a, b), (b, a))
    )


def _is_unlikely_twice(typed: str, meant: str) -> bool:
    """One letter is replaced by another that is neither the next key nor of a like sound."""
    changed = [(a, b) for a, b in zip(typed.casefold(), meant.casefold(), strict=False) if a != b]
    if len(typed) != len(meant) or len(changed) != 1 or not set(changed[0]) <= _KEYBOARD.keys():
        return False
    a, b = changed[0]
    is_next_key = abs(_KEYBOARD[a] - _KEYBOARD[b]) < 1.5
    return not is_next_key and not any(a in sounds and b in sounds for sounds in _SOUND_ALIKE)


def is_slip_for(typed: str, meant: str) -> bool:
    """Levels that differ in a number, a numeral, a sign or a short code are different levels."""
    ours, theirs = _words(typed), _words(meant)
    if "".join(ours) == "".join(theirs):
        return not any(word.isdecimal() for word in ours) and len("".join(ours)) > 2
    differing = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
    if len(ours) != len(theirs) or len(differing) != 1:
        return False
    a, b = differing[0]
    if not (a + b).isalpha() or _NUMERAL.fullmatch(a) or _NUMERAL.fullmatch(b):
        return False
    if _are_two_words(a, b):
        return False
    if len(ours) == 1 and len(a) in (1, 3) and len(b) > len(a) + 1 and b.startswith(a):
        return True  # F, or fem, for female
    numbered = _NUMERAL.fullmatch(max(a, b, key=len)[min(len(a), len(b)) - 1 :])
    return len(b) >= 4 and _one_slip_apart(a, b) and not numbered


def misspelt_level(reading: Reading) -> Iterator[Doubt]:
    for column in reading.columns:
        if not is_text(column.values):
            continue
        counts = pd.Series(column.values).value_counts()
        if len(counts) > _MOST_LEVELS:
            continue
        for typed, count in counts.items():
            for meant in counts.index[counts >= 4 * count]:
                if is_slip_for(typed, meant) and not (
                    count > 2 and _is_unlikely_twice(typed, meant)
                ):
                    yield Doubt(
                        column.name,
                        f"'{column.name}' is '{meant}' {counts[meant]} times, and "
                        f"{reading.cells(column, column.values == typed)}.",
                        f"If '{typed}' is a slip for '{meant}', correct it.",
                    )
