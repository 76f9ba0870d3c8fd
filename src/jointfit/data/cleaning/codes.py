"""Cells that stand for something else: codes for a missing value, and value labels."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from jointfit.data.readers.sheet import Labels
from jointfit.data.wanted import Use
from jointfit.errors import InputError, listing
from jointfit.spec.expression import label

_IF_LABELLED = (Use.TERM, Use.RANK, Use.ID)  # these take the labels, if every value has one


def _among(values: Iterable[object], codes: Sequence[float | str]) -> np.ndarray:
    """As text in any letter case, as a date at midnight, or as a number."""

    def plain(items: Iterable[object]) -> tuple[pd.Series, pd.Series]:
        text = [label(item).strip().casefold().removesuffix(" 00:00:00") for item in items]
        numbers = pd.Series([item.replace(",", ".") for item in text], dtype=object)
        return pd.Series(text, dtype=object), pd.to_numeric(numbers, errors="coerce")

    (text, numbers), (texts_given, numbers_given) = plain(values), plain(codes)
    return np.asarray(text.isin(texts_given) | numbers.isin(numbers_given.dropna()), bool)


def without_missing_codes(
    cells: pd.Series, codes: Sequence[float | str], labels: Labels
) -> pd.Series:
    """A code may also be given by its label."""
    texts = [code for code in codes if isinstance(code, str)]
    named = [code for code, hit in zip(labels, _among(labels.values(), texts), strict=True) if hit]
    position, distinct = pd.factorize(cells)
    return cells.mask(np.append(_among(distinct, [*codes, *named]), False)[position])


def with_labels(
    cells: pd.Series, labels: Labels, uses: Collection[Use], name: str, where: str
) -> pd.Series:
    """The labels where the model takes categories, and the codes where it takes numbers."""
    present = sorted(code for code in cells.dropna().unique() if code != "")
    labelled = [code for code in present if code in labels]
    whole = len(labelled) == len(present) > 0
    takes = {use: use is Use.CATEGORY or (whole and use in _IF_LABELLED) for use in uses}
    as_codes = f'missing = {{ "{name}" = [] }}'
    if len(set(takes.values())) > 1:
        raise InputError(
            f"{where} has value labels ({_shown(labelled, labels)}), and the model uses it both "
            "as categories and as numbers. Compare it with its labels throughout, or read its "
            f"codes alone by setting {as_codes} in the model."
        )
    as_labels = all(takes.values())
    if not as_labels and _are_other_numbers(labelled, labels):
        raise InputError(
            f"{where} has labels that are other numbers than its codes: "
            f"{_shown(labelled, labels)}. "
            f"Save the values themselves, or read the codes by setting {as_codes} in the model."
        )
    # A label on a measurement is usually a code such as 99 for "unknown", left undeclared.
    trusted: Sequence[float] = labelled
    if Use.RANK in uses or (not as_labels and {Use.NUMBER, Use.TERM} & set(uses)):
        trusted = _scale(labels) if whole else []
    elif Use.TIME in uses and not (whole and len(labels) > 1):
        trusted = [0]
    if suspects := [code for code in labelled if code not in trusted]:
        raise InputError(
            f"{where} has labelled codes that may not be values: {_shown(suspects, labels)}. If "
            f'they mean missing, set missing = {{ "{name}" = [{label(suspects[0])}] }} in the '
            f"model. If they are real values, set {as_codes}."
        )
    if not as_labels:
        return cells
    names = {code: str(labels.get(code, label(code))).strip() for code in present}
    levels = pd.CategoricalDtype(list(dict.fromkeys(names.values())), ordered=True)
    return cells.map(names).astype(levels)


def _are_other_numbers(codes: Sequence[float | str], labels: Labels) -> bool:
    """As when Stata's `encode` has numbered the distinct values of a column of text."""
    numbers = pd.to_numeric(pd.Series([labels[c] for c in codes], dtype=object), errors="coerce")
    return bool(numbers.notna().mean() > 0.5 and (numbers.notna() & (numbers != codes)).any())


def _scale(labels: Labels) -> list[float]:
    """The run of consecutive codes from 0 or 1."""
    codes = sorted(code for code in labels if not isinstance(code, str) and code >= 0)
    return [code for k, code in enumerate(codes) if codes[0] <= 1 and code == codes[0] + k]


def _shown(codes: Sequence[float | str], labels: Labels) -> str:
    return listing(f"{label(code)} is '{labels[code]}'" for code in codes)
