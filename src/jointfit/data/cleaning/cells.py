"""A column's cells as numbers, text or ids. A cell that could be misread is an error."""

import re
import unicodedata

import numpy as np
import pandas as pd

from jointfit.data.cleaning.dates import looks_like_a_date
from jointfit.data.readers.sheet import MISSING
from jointfit.errors import InputError, listing
from jointfit.spec.expression import label

# An id that was saved as a float: 7.0, or R's 1e+05. Forms that round, as 1.20E+11 does, are text.
_WHOLE = re.compile(r"([0-9]+)\.0+|([1-9])(?:[.,]([0-9]*[1-9]))?e\+([0-9]{2})")
_TRUTHS = {"true": 1.0, "false": 0.0}
_NUMBER = r"(?i)[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)"
_NEARLY_A_NUMBER = r"[<>≤≥~=\s$€£(]*[-+−]?[0-9.,][0-9.,\s'/:\-]*[%)]?"
_WITH_UNIT = r"[<>≤≥]?\s*[-+]?[0-9][0-9.,]*\s*[^\d\s.,].{0,12}"
_GRADE = r"[0-9]\+?"  # 0, 1+, 2+ and 3+, as of a stain or a dipstick
_FEW_LEVELS = 12


def read_ids(cells: pd.Series) -> np.ndarray:
    """Ids as text, with None where there is none. `007` and `7` are different."""
    codes, distinct = pd.factorize(cells.to_numpy() if cells.dtype == object else cells)
    if pd.api.types.is_integer_dtype(distinct.dtype):  # A cohort's need no looking at one by one.
        return np.array([*map(str, distinct.tolist()), None], dtype=object)[codes]
    text = [
        value if type(value) is str and value.isalnum() else _in_digits(label(value).strip())
        for value in distinct
    ]
    ids = np.array([*text, None], dtype=object)
    ids[(ids == "") | (ids == "NA")] = None
    return ids[codes]


def _in_digits(text: str) -> str:
    if not (match := _WHOLE.fullmatch(text)):
        return text
    whole, first, rest, power = match.groups("")
    return whole or (first + rest.ljust(int(power), "0") if len(rest) <= int(power) else text)


def read_values(cells: pd.Series, name: str, where: str, is_factor: bool) -> np.ndarray:
    """Floats with NaN for missing, or text (dtype object) with None for missing."""
    dtype = cells.dtype
    if pd.api.types.is_numeric_dtype(dtype):
        return np.asarray(cells.to_numpy(dtype=float, na_value=np.nan))
    if dtype.kind == "m":
        raise InputError(f"{where} holds durations. Convert it to a number, such as days.")
    codes, distinct = pd.factorize(cells)
    if len(distinct) > 1000 and (numbers := _plain_numbers(distinct)) is not None:
        return np.append(numbers, np.nan)[codes]
    text = pd.Series([label(value).strip().replace("−", "-") for value in distinct], dtype=object)
    folded = text.str.casefold()
    missing = folded.isin(MISSING).to_numpy()
    numeric = text.str.fullmatch(_NUMBER).to_numpy(bool)
    declared, many = isinstance(dtype, pd.CategoricalDtype), (~missing).sum() > _FEW_LEVELS
    if not declared and (missing | folded.isin(_TRUTHS)).all():
        return np.append(folded.map(_TRUTHS).to_numpy(float), np.nan)[codes]
    if not declared and (missing | numeric).all():
        return np.append(text.where(numeric, "nan").to_numpy().astype(float), np.nan)[codes]
    words = text[~missing & ~numeric]
    if not is_factor and not numeric.any() and any(map(looks_like_a_date, words[:20])):
        raise InputError(
            f"{where} holds dates, such as '{words.iloc[0]}'. For times, set dates = {{ origin = "
            '"COLUMN", unit = "years" } in the model. Any other date must be among its columns = '
            "[...]."
        )
    if declared:
        # R makes a factor of measurements when one of them is mistyped.
        doubtful = many and numeric.mean() > 0.5 and not text[~missing].str.isdecimal().all()
    else:
        doubtful = numeric.any() or words.str.fullmatch(_NEARLY_A_NUMBER).any()
        doubtful |= many and words.str.fullmatch(_WITH_UNIT).mean() > 0.5
    are_grades = words.str.fullmatch(_GRADE).all() and text[numeric].str.fullmatch(_GRADE).all()
    if doubtful and not is_factor and not (are_grades and len(words) > 1):
        rows = np.flatnonzero(np.append(~numeric & ~missing, False)[codes])
        if not len(rows):
            raise InputError(
                f"{where} holds numbers, such as {text[numeric].iloc[0]}, but as categories. "
                "Convert it to numbers, or wrap it in factor()."
            )
        shown = listing((f"'{cells.iloc[r]}' (row {cells.index[r]})" for r in rows[:50]), 5)
        raise InputError(
            f"{where} looks numeric, but {len(rows)} cell(s) are not plain numbers: {shown}. "
            f'Correct them, or if they mean missing, set missing = {{ "{name}" = ["..."] }} in '
            "the model. If the column holds categories, wrap it in factor()."
        )
    levels = _in_one_form([label(value).strip() for value in distinct])
    _refuse_near_twins(levels[~missing], where)
    return np.append(np.where(missing, None, levels), None)[codes]  # type: ignore[call-overload]


def _plain_numbers(distinct: pd.Index) -> np.ndarray | None:
    """The quick way through a large column of numbers as text. None if it is anything else."""
    if isinstance(distinct.dtype, pd.CategoricalDtype):
        return None
    try:
        text = ["nan" if cell in ("", ".", "NA") else cell for cell in distinct.tolist()]
        return None if "_" in "".join(text) else np.array(text, float)
    except (TypeError, ValueError):
        return None


def _in_one_form(levels: list[str]) -> np.ndarray:
    """Unicode has two ways to write é. Where a column has both, they are one level."""
    present, composed = set(levels), (unicodedata.normalize("NFC", level) for level in levels)
    pairs = zip(levels, composed, strict=True)
    return np.array([new if new in present else old for old, new in pairs], object)


def _refuse_near_twins(levels: np.ndarray, where: str) -> None:
    seen: dict[str, str] = {}
    for level in levels:
        letters = "".join(unicodedata.normalize("NFKC", level).casefold().split())
        twin = seen.setdefault("".join(filter(str.isprintable, letters)).rstrip(".,;"), level)
        if twin != level:
            raise InputError(
                f"{where} has both {twin!r} and {level!r}, which differ only by case, spaces or "
                "the way they were typed. Spell them alike, or give them distinct names."
            )
