"""Turnbull's (1976) estimator, which is to interval-censored events what Kaplan-Meier is to exact
ones. It allows delayed entry, with Frydman's (1994) correction of where the events may lie."""

import numpy as np

# With more distinct times, they are rounded up to this many quantiles, so that the cost of an
# iteration does not grow with the study.
_MOST_TIMES = 1000
# The EM algorithm's last steps are tiny. With these, the curve is within about 0.002 of its limit.
_LEAST_CHANGE, _MOST_ITERATIONS = 1e-5, 2000
_HIGHEST_HAZARD = 1 - 1e-7  # at 1, nobody who enters later could have an event


def turnbull(
    entry: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    has_event: np.ndarray,
    at: np.ndarray,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Survival at the times `at`. An event lies in (left, right], or at `right` if the two are
    equal, and the other subjects are censored at `left`. The `weights` are sampling weights.

    The data cannot say where within the shortest intervals the curve falls, so it is a line there.
    """
    weights = np.ones(len(entry)) if weights is None else weights
    left = np.where(has_event & (left == right), np.nextafter(left, -np.inf), left)
    times = np.unique(np.concatenate([entry, left, right[has_event]]))
    if len(times) > _MOST_TIMES:
        every = np.concatenate([entry, left, right])
        times = np.unique(np.quantile(every, np.linspace(0, 1, _MOST_TIMES), method="higher"))
    # From here on, a time is its position, and cell j runs from time j to time j + 1.
    last = np.maximum(np.searchsorted(times, right[has_event]), 1)
    known = np.searchsorted(times, left)
    known[has_event] = np.minimum(known[has_event], last - 1)
    entered = np.minimum(np.searchsorted(times, entry), known)

    def tally(positions: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(positions, weights, len(times))

    followed = np.cumsum(tally(entered, weights) - tally(known[~has_event], weights[~has_event]))[
        :-1
    ]
    is_innermost = (tally(known)[:-1] > 0) & ((tally(last) + tally(entered))[1:] > 0)
    intervals, interval = np.unique(known[has_event] * len(times) + last, return_inverse=True)
    counts = np.bincount(interval, weights[has_event])
    first, last = np.divmod(intervals, len(times))
    survival = np.append(1, np.cumprod(1 - is_innermost / (1 + is_innermost.sum())))
    for _ in range(_MOST_ITERATIONS):
        # Each event is shared among its interval's cells by their present probabilities, and the
        # next curve is Kaplan-Meier's of those shares.
        ratios = counts / np.maximum(survival[first] - survival[last], 1e-300)
        events = -np.diff(survival) * np.cumsum(tally(first, ratios) - tally(last, ratios))[:-1]
        at_risk = followed - np.cumsum(events) + events
        hazards = np.clip(events / np.maximum(at_risk, 1e-9), 0, _HIGHEST_HAZARD)
        survival, before = np.append(1, np.cumprod(1 - hazards)), survival
        if np.abs(survival - before).max() < _LEAST_CHANGE:
            break
    return np.asarray(np.interp(at, times, survival))
