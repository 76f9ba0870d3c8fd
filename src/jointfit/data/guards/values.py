"""A number that cannot belong with the rest of its column."""

import re
from collections.abc import Iterator
from math import ceil

import numpy as np
import pandas as pd
from scipy.special import bdtr, pdtr

from jointfit.catalog.families import FAMILIES
from jointfit.catalog.family import LOG
from jointfit.data.guards.doubt import Doubt, Reading
from jointfit.data.guards.groups import groupings, relative_to_groups
from jointfit.data.profile import Held
from jointfit.data.status import words_of
from jointfit.data.study import RESPONSE
from jointfit.data.wanted import factor_columns
from jointfit.spec.expression import columns_in, is_text, label, on_columns

# As people write "unknown": 99, 999.9, 9998, 888, -9 or -1.
_NINES = 10.0 ** np.arange(2, 10)[:, None] - np.array([1, 2, 3, 0.1, 0.01])
_REPEATS = np.outer((10.0 ** np.arange(2, 7) - 1) / 9, [7, 8])
_CODES = [-1, -9, *(sign * x for x in np.append(_NINES, _REPEATS).round(2) for sign in (1, -1))]
_MOST_OUT = 0.3  # of a column
_FEWEST_CODES = 3  # before a pile on one value says more than chance would

# A quantity stays away from 0 if its least value and its 5th percentile are these shares of its
# median. An adult's age and a body's weight do. A tumour's size and pack-years do not.
_LEAST_OF_MEDIAN = 0.15
_LOW_OF_MEDIAN = 0.33
_FEWEST_VALUES = 10
_AT_A_CEILING = 0.04  # of the values
# More zeros than this are a group of their own, as those who never smoked are, unless the name is
# of something that no living subject lacks.
_MOST_UNKNOWN = 0.1
_NEVER_ZERO = re.compile(
    r"\b(age|weight|wt|height|ht|bmi|bsa|[sd]?bp|pressure|pulse|temp\w*|alb\w*|creat\w*|chol\w*"
    r"|gluc\w*|ha?emoglobin|hg?b|sodium|platelets?)\d*\b"
)
_MAY_BE_NONE = re.compile(r"\b(pack|smok|cig|alcohol|drink|expos)")
_NEAR_THE_FLOOR = 0.15  # the quantile under which a subject's other values lead down to a real 0
_TRANSFORMED = re.compile(r"\b(log|ln|sqrt|root)\d*\b")  # in a name. Such a 0 is no outlier.

# The values 0, 1 and a few 2s are a slip in an arm, and ordinary in a grade. Only the name tells.
_GRADE = re.compile(
    r"ecog|zubrod|perf|grade|stag(e|ing)|score|class|nyha|sever|risk|\b(who|ps|asa|cat)\d*\b"
)
_COUNT = re.compile(r"count|num|prior|prev|lines|sites|parity|geno|snp|allele|\b(n|no|nb|rs\d+)\b")
_TWO_LEVELS = re.compile(r"\b(arm|treat(ed|ment)?|trt\w*|rx|drug|sex|gender|(fe)?male|is|has)\b")
_MOST_STRAY = 0.15  # of the subjects. A third arm is larger.
_CHANCE = 0.02  # of so few 2s, were the column a count
_CHANCE_OF_AN_ARM = 0.005  # of so few, were they one of three equal arms


def _far_above(x: np.ndarray, is_code: np.ndarray, counts: np.ndarray, sign: int) -> float:
    """The lowest of the distinct, sorted values `x` that a wide gap cuts off from those below.

    A skewed column has wide gaps in its upper tail, but not on the log scale too.
    """
    below = np.cumsum(counts)[:-1]
    first = np.searchsorted(below, ceil(max(10, (1 - _MOST_OUT) * counts.sum())))
    widths = x[first:-1] - x[0]
    wide = (np.diff(x[first:]) > widths / 3) & (widths > 0)
    for k in first + np.flatnonzero(wide):
        rest, weights = x[: k + 1], counts[: k + 1]
        gap = x[k + 1] - x[k]
        width = x[k] - x[0]

        def in_sds(values: np.ndarray, next_value: float, weights: np.ndarray = weights) -> float:
            return float((next_value - values[-1]) / np.sqrt(np.cov(values, fweights=weights)))

        raw = logged = in_sds(rest, x[k + 1])
        if sign > 0 and rest[0] >= 0:
            shift = 0 if rest[0] > 0 else np.median(np.repeat(rest, weights)[weights[0] :])
            logged = in_sds(np.log(rest + shift), np.log(x[k + 1] + shift))
        # Few values give a poor SD.
        room = 1 + 30 / below[k]
        steps = k < 9 and (np.diff(rest) == 1).all() and weights[-1] >= max(5, 0.02 * below[k])
        if (
            (k >= 9 and gap > width and raw > 10 * room and logged > 4 * room)
            or (is_code[k + 1] and raw > 3 and logged > 1.2)
            or (steps and gap >= 4 and gap > width and (x[k + 1] == 9 or gap > 10 * width))
        ):
            return float(x[k + 1])
    return np.inf


def far_out(values: np.ndarray) -> np.ndarray:
    x, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(x) < 3:
        return np.zeros(len(values), bool)
    nearest = np.searchsorted(x, _CODES).clip(max=len(x) - 1)
    is_code = np.zeros(len(x), bool)
    is_code[nearest[x[nearest] == _CODES]] = True
    high, low = (
        _far_above(x, is_code, counts, 1),
        -_far_above(-x[::-1], is_code[::-1], counts[::-1], -1),
    )
    if is_code[0] and x[0] < 0 <= x[1] and len(x) > 30 and x[1] - x[0] > 2.5 * np.diff(x).min():
        low = x[0]  # a negative code in a quantity that cannot be negative
    return np.asarray((values >= high) | (values <= low)) & np.isfinite(values)


def _at_a_limit(reading: Reading, name: str) -> np.ndarray:
    """Beyond a detection limit, the number that was written down changes nothing."""
    columns, spec = reading.study.markers[name].visits.columns, reading.spec
    found = np.zeros(len(columns[RESPONSE]), bool)
    for side, limit in spec.markers[name].known.items():
        if side != "trials":
            found |= columns[RESPONSE] == on_columns(limit, columns.__getitem__, spec.functions)
    return found


def _is_ordinary_count(reading: Reading, column: Held, far: np.ndarray) -> bool:
    """Beside the grades 0 to 3, a 9 means unknown. Beside such counts, it is a count."""
    if not (column.values[far] == 9).all():
        return False
    if column.marker:
        family = FAMILIES[reading.spec.markers[column.marker].family]
        return family.link is LOG and family.discrete and far.mean() < 0.01
    rest = column.values[~far]
    is_count = rest.min() == 0 and rest.max() >= 2 and not _GRADE.search(words_of(column.name))
    return bool(is_count and far.sum() < _FEWEST_CODES)


def _far_values(reading: Reading, column: Held) -> np.ndarray:
    far = far_out(column.values)
    if far.any() and column.marker:
        far &= ~_at_a_limit(reading, column.marker)
    if far.any():
        # A hormone may be many times higher in men. Then each is judged among their own.
        far &= far_out(relative_to_groups(reading, column)) | np.isin(column.values, _CODES)
    if far.any() and np.mean(is_zero := column.values == 0) > 1 / 2:
        # The zeros would narrow the spread that the other values are judged by.
        amounts = np.where(is_zero, np.nan, column.values)
        if len(np.unique(column.values)) > _FEWEST_VALUES:
            far &= far_out(amounts) | np.isin(column.values, _CODES)
    if far.any() and _is_ordinary_count(reading, column, far):
        far[:] = False
    return far | np.isinf(column.values) if np.isfinite(column.values).any() else far


def _far_times(column: Held) -> np.ndarray:
    """Schedules have wide gaps, such as a 10-year visit."""
    far, size = far_out(column.values), np.abs(column.values)
    far &= size > (20 if column.marker else 5) * size[~far].max(initial=0)
    return np.asarray(far & (np.mean(far) < 0.02))


def _zeros_for_unknown(reading: Reading, column: Held) -> np.ndarray:
    """The zeros of a quantity that otherwise stays well away from 0, as an adult's age does."""
    is_zero, rest = column.values == 0, column.values[column.values != 0]
    most = _MOST_OUT if _NEVER_ZERO.search(words_of(column.name)) else _MOST_UNKNOWN
    if not 0 < is_zero.sum() <= most * len(is_zero) or not _may_not_be_zero(reading, column):
        return np.zeros(len(is_zero), bool)
    least, low, median = np.quantile(rest, [0, 0.05, 0.5])
    distinct = np.unique(rest)
    is_cut_off = (
        len(distinct) >= _FEWEST_VALUES
        and least > max(_LEAST_OF_MEDIAN * median, 3 * np.median(np.diff(distinct)))
        and low > _LOW_OF_MEDIAN * median
        and not _has_ceiling(rest)
        and not (least < median / 2 and _sinks_to_zero(column))
    )
    # A dose is 0 throughout the placebo arm.
    for group in groupings(reading, column) if is_cut_off else ():
        share, size = (pd.Series(is_zero).groupby(group).transform(f) for f in ("mean", "size"))
        is_zero &= ~((share == 1) & (size >= _FEWEST_CODES)).to_numpy()
    return np.asarray(is_zero & is_cut_off)


def _has_ceiling(values: np.ndarray) -> bool:
    """A score that many reach the top of, such as the MMSE, has a real 0 as its floor."""
    return bool((values == values.max()).sum() >= max(_FEWEST_CODES, _AT_A_CEILING * len(values)))


def _sinks_to_zero(column: Held) -> bool:
    """A marker that reaches its floor does so in the subjects who are lowest at other visits. A
    value that is unknown may be anyone's."""
    is_zero = column.values == 0
    theirs = np.isin(column.subject, column.subject[is_zero]) & ~is_zero
    if not theirs.any():
        return False
    low = np.quantile(column.values[~is_zero], _NEAR_THE_FLOOR)
    return bool(np.median(column.values[theirs]) < low)


def _may_not_be_zero(reading: Reading, column: Held) -> bool:
    """A dose that changes may be stopped, and some markers say what their zeros mean."""
    if _TRANSFORMED.search(words_of(column.name)):
        return False
    if _MAY_BE_NONE.search(words_of(column.name)):
        return False
    if not column.marker:
        return not any(column.name in scope.paths for scope in reading.study.scopes)
    marker = reading.spec.markers[column.marker]
    expects_zeros = marker.family.startswith(("hurdle", "gaussian_")) or "lower" in marker.known
    return not expects_zeros and not FAMILIES[marker.family].discrete


def _times(reading: Reading) -> Iterator[Held]:
    """A start is left out: it is known to lie between the origin and its stop."""
    spec, study = reading.spec, reading.study
    records = [event.surv for event in spec.events.values()]
    ends = {c for surv in records for n in (surv.exit, surv.upper) if n for c in columns_in(n)}
    for name, values in study.outcomes.items():
        if name in ends and not is_text(values):
            yield Held(name, "", np.arange(len(study)), values)
    for marker, (visits, _) in study.markers.items():
        yield Held(spec.time, marker, visits.subject, visits.time)


def outlier(reading: Reading) -> Iterator[Doubt]:
    spec, study = reading.spec, reading.study
    exempt = factor_columns(spec.expressions) | spec.change_times | set(spec.time_columns)
    suspects = [(column, _far_times(column)) for column in _times(reading)]
    for column in reading.columns:
        if column.name not in exempt and not is_text(column.values):
            far = _far_values(reading, column)
            suspects.append((column, far if far.any() else _zeros_for_unknown(reading, column)))
    if spec.surv.entry is not None and spec.surv.entry.kind == "name":
        entry = Held(spec.surv.entry.value, "", np.arange(len(study)), study.records.entry)
        suspects.append((entry, _zeros_for_unknown(reading, entry)))
    for column, far in suspects:
        if far.any():
            rest = column.values[~far & np.isfinite(column.values)]
            codes = ", ".join(map(label, np.unique(column.values[far])[:5]))
            yield Doubt(
                column.name,
                f"'{column.name}' is {reading.cells(column, far)}, and otherwise from "
                f"{rest.min():.4g} to {rest.max():.4g}.",
                f'Correct it, or for unknown, set missing = {{ "{column.name}" = [{codes}] }}',
            )


def stray_code(reading: Reading) -> Iterator[Doubt]:
    """A third value in a column of two, such as an arm. As a number, a 2 is a double dose."""
    categories = factor_columns(reading.spec.expressions)
    fixed = {name for scope in reading.study.scopes for name in scope.fixed}
    for column in reading.columns:
        if column.name not in fixed - categories or is_text(column.values):
            continue
        counts = pd.Series(column.values).value_counts()
        if not 3 <= len(counts) <= 4 or far_out(column.values).any():
            continue
        low, high = np.sort(counts.index[:2])
        stray, words = ~np.isin(column.values, (low, high)), words_of(column.name)
        if high - low != 1 or (counts.index % 1).any() or _GRADE.search(words):
            continue
        if _TWO_LEVELS.search(words):
            is_stray = stray.mean() < _MOST_STRAY
            is_stray &= bdtr(stray.sum(), len(stray), 1 / 3) < _CHANCE_OF_AN_ARM
        else:
            # Even two independent chances, as of a gene's copies, give this many 2s.
            expected = counts[high] ** 2 / (4 * counts[low])
            is_stray = low == 0 and pdtr(stray.sum(), expected / 2) < _CHANCE
            is_stray &= not _COUNT.search(words)
        if is_stray:
            yield Doubt(
                column.name,
                f"'{column.name}' is {label(low)} or {label(high)}, except that it is "
                f"{reading.cells(column, stray)}.",
                f"Correct it. If that is a level of its own, write factor({column.name}).",
            )
