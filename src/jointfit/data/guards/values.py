"""A number that cannot belong with the rest of its column."""

from collections.abc import Iterator

import numpy as np

from jointfit.data.guards.doubt import Doubt, Reading
from jointfit.data.profile import Held
from jointfit.data.study import RESPONSE
from jointfit.data.wanted import factor_columns
from jointfit.spec.expression import is_text, label, on_columns

# As people write "unknown": 99, 999.9, 9998, 888, -9 or -1.
_NINES = 10.0 ** np.arange(2, 10)[:, None] - np.array([1, 2, 3, 0.1, 0.01])
_REPEATS = np.outer((10.0 ** np.arange(2, 7) - 1) / 9, [7, 8])
_CODES = [-1, -9, *(sign * x for x in np.append(_NINES, _REPEATS).round(2) for sign in (1, -1))]
_MOST_OUT = 0.3  # of a column


def _far_above(x: np.ndarray, is_code: np.ndarray, counts: np.ndarray, sign: int) -> float:
    """The lowest of the distinct, sorted values `x` that a wide gap cuts off from those below.

    A skewed column has wide gaps in its upper tail, but not on the log scale too.
    """
    below, gap, width = np.cumsum(counts)[:-1], np.diff(x), x[:-1] - x[0]
    wide = (below >= max(10, (1 - _MOST_OUT) * counts.sum())) & (gap > width / 3) & (width > 0)
    for k in np.flatnonzero(wide):
        rest, weights = x[: k + 1], counts[: k + 1]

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
            (k >= 9 and gap[k] > width[k] and raw > 10 * room and logged > 4 * room)
            or (is_code[k + 1] and raw > 3 and logged > 1.2)
            or (
                steps
                and gap[k] >= 4
                and gap[k] > width[k]
                and (x[k + 1] == 9 or gap[k] > 10 * width[k])
            )
        ):
            return float(x[k + 1])
    return np.inf


def far_out(values: np.ndarray) -> np.ndarray:
    x, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(x) < 3:
        return np.zeros(len(values), bool)
    is_code = np.isin(x, _CODES)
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


def outlier(reading: Reading) -> Iterator[Doubt]:
    spec, study = reading.spec, reading.study
    exempt = factor_columns(spec.expressions) | spec.change_times
    columns = [c for c in reading.columns if c.name not in exempt and not is_text(c.values)]
    for name, values in study.outcomes.items():
        if name in spec.time_columns and not is_text(values):
            columns.append(Held(name, "", np.arange(len(study)), values))
    for marker, (visits, _) in study.markers.items():
        columns.append(Held(spec.time, marker, visits.subject, visits.time))
    for column in columns:
        far = far_out(column.values)
        if far.any() and column.marker and column.name != spec.time:
            far &= ~_at_a_limit(reading, column.marker)
        if column.name in spec.time_columns:  # schedules have wide gaps, such as a 10-year visit
            far &= np.abs(column.values) > (20 if column.marker else 5) * np.abs(
                column.values[~far]
            ).max(initial=0)
            far &= np.mean(far) < 0.02
        elif np.isfinite(column.values).any():
            far |= np.isinf(column.values)
        if far.any():
            rest = column.values[~far & np.isfinite(column.values)]
            codes = ", ".join(map(label, np.unique(column.values[far])[:5]))
            yield Doubt(
                column.name,
                f"'{column.name}' is {reading.cells(column, far)}, and otherwise from "
                f"{rest.min():.4g} to {rest.max():.4g}.",
                f'Correct it, or for unknown, set missing = {{ "{column.name}" = [{codes}] }}',
            )
