"""A column that names the scheduled visit, such as "Week 04", and the term to write for it."""

import numpy as np
import pandas as pd

from jointfit.data.study import Rows

_FEWEST_ROWS = 30  # below this, a stage that worsens could follow the clock by chance
_FEWEST_IN_A_VISIT = 3
_MOST_VISITS = 50  # as many as per_visit() takes
_MOST_LABELS = 500  # each unscheduled visit may have its own, such as "Unscheduled 4.01"
_MOST_NUMBERS = 20  # a number with more values is a measurement, such as a growing child's height
# A label whose middle half of times is this share of everyone's, or more, has no time of its own.
_WIDEST_VISIT = 0.65
_LEAST_OF_NEXT = 0.25  # of the next label's rows. Attendance falls with time.
_LEAST_SCHEDULED = 0.7  # of the rows, which leaves room for "Unscheduled" and "End of treatment"
_LEAST_CHANGING = 0.8  # of the subjects seen twice. A dose by protocol changes in one arm only.
_LEAST_AGREEMENT = 0.85  # with the clock. A stage of disease reaches about half of this.
_LEAST_NEW_LABELS = 0.9  # of successive visits
_LEAST_AGREEMENT_IF_NEW = 0.5  # as when weekly visits are a week off schedule
_ROUNDING = 0.1  # of the shortest gap between visits


def term_for_labels(rows: Rows, labels: np.ndarray, clock: str, is_category: bool) -> str | None:
    """The term that stands for these labels, if the clock all but tells which one a row has."""
    codes, distinct = pd.factorize(labels)
    most = _MOST_LABELS if is_category else _MOST_NUMBERS
    if len(codes) < _FEWEST_ROWS or not 2 <= len(distinct) <= most:
        return None
    planned = _planned_times(rows.time, codes)
    scheduled = np.isin(codes, planned.index)
    if len(planned) < 2 or scheduled.mean() < _LEAST_SCHEDULED:
        return None
    time, visit = rows.time[scheduled], planned.index.get_indexer(codes[scheduled])
    by_subject = pd.Series(visit).groupby(rows.subject[scheduled])
    changes = (by_subject.max() > by_subject.min())[by_subject.size() > 1]
    if not len(changes) or changes.mean() < _LEAST_CHANGING:
        return None
    # A stage lasts for several visits, whereas each visit has a label of its own.
    is_next = np.diff(rows.subject[scheduled]) == 0
    never_lasts = is_category and np.mean(np.diff(visit)[is_next] != 0) > _LEAST_NEW_LABELS
    least = _LEAST_AGREEMENT_IF_NEW if never_lasts and len(planned) > 2 else _LEAST_AGREEMENT
    if _agreement(time, visit, planned.to_numpy()) < least:
        return None
    if len(planned) == 2:
        switch = (np.quantile(time[visit == 0], 0.95) + np.quantile(time[visit == 1], 0.05)) / 2
        return f"I({clock} > {switch:.3g})"
    return per_visit_term(clock, planned.to_numpy())


def per_visit_term(clock: str, times: np.ndarray) -> str:
    """With the planned times named, so that it holds however far the visits stray from them."""
    times = np.unique(times)
    if len(times) > _MOST_VISITS:
        return f"ns({clock}, 4)"
    room = _ROUNDING * np.diff(times).min(initial=np.ptp(times))
    decimals = next((k for k in range(12) if np.abs(times.round(k) - times).max() <= room), 12)
    listed = ", ".join(f"{time + 0:.12g}" for time in times.round(decimals))
    return f"per_visit({clock}, at=c({listed}))"


def _planned_times(time: np.ndarray, codes: np.ndarray) -> pd.Series:
    """The median time of each label that has a time of its own, in order."""
    by_label = pd.Series(time).groupby(codes)
    spread = by_label.quantile(0.75) - by_label.quantile(0.25)
    whole_spread = np.subtract(*np.quantile(time, [0.75, 0.25]))
    is_visit = (by_label.size() >= _FEWEST_IN_A_VISIT) & (spread <= _WIDEST_VISIT * whole_spread)
    planned = by_label.median()[is_visit].sort_values()
    sizes = by_label.size()[planned.index]
    return planned[sizes >= _LEAST_OF_NEXT * sizes.shift(-1, fill_value=0)]


def _agreement(time: np.ndarray, visit: np.ndarray, planned: np.ndarray) -> float:
    """The larger of two measures. Cohen's kappa between a row's label and the nearest planned visit
    suits a few visits. The share of the variance of the times' ranks that the labels explain suits
    many, which may be closer together than they are kept."""
    nearest = np.searchsorted((planned[1:] + planned[:-1]) / 2, time)
    labelled, timed = (np.bincount(k, minlength=len(planned)) / len(k) for k in (visit, nearest))
    by_chance = labelled @ timed
    kappa = (np.mean(nearest == visit) - by_chance) / (1 - by_chance)
    ranks = pd.Series(time).rank()
    explained = ranks.groupby(visit).transform("mean").var() / (ranks.var() or np.inf)
    return float(max(kappa, explained))
