"""How many subjects have stopped coming, when their visits follow no schedule.

A subject was last measured at L, and could have been until E. If they left at d between the two,
their silence has the chance G(d − L), where G(g) is the share of gaps between visits that exceed g.
If they stayed, it has the chance G(E − L). The hazard of leaving is piecewise constant, and is
found by the EM algorithm (Dempster, Laird and Rubin 1977).
"""

from collections.abc import Callable

import numpy as np

from jointfit.data.study import Rows

_CELLS = 48  # of time before the visit, in which a subject may have left
_CELLS_AFTER = 16
_MOST_PIECES = 4  # of the hazard before the visit; none is shorter than a long gap
_LONG_GAP = 0.95  # the quantile of the gaps
_EARLY = (
    0.25  # of the time to the visit: the first visits are often closer together than later ones
)
_FEWEST_GAPS = 100
_ITERATIONS = 100
_RESAMPLES = 50  # of a Bayesian bootstrap
_MOST_SUBJECTS = 10_000  # which give a share to about 0.01


def _chance_of_silence(
    visits: Rows, until: np.ndarray, since: float, rate: float
) -> Callable[[np.ndarray], np.ndarray]:
    """G, from the gaps that follow the visits `since` a time, or from all if those are few.

    A long gap is seen only if there was room for it before follow-up ended, and if the subject did
    not leave during it, at this `rate`. Each gap is weighed by the inverse of that chance.
    """
    gaps = np.append(np.diff(visits.time) * (np.diff(visits.subject) == 0), 0)
    used = visits.time >= since
    if np.count_nonzero(gaps[used]) < _FEWEST_GAPS:
        used[:] = True
    room = np.sort((until[visits.subject] - visits.time)[used])
    gaps = np.sort(gaps[used & (gaps > 0)])
    weights = np.exp(rate * gaps) / np.maximum(len(room) - np.searchsorted(room, gaps), 1)
    longer = np.append(np.cumsum(weights[::-1])[::-1] / weights.sum(), 0.0)
    return lambda silence: longer[np.searchsorted(gaps, silence)]


def share_who_stopped(
    visits: Rows, entry: np.ndarray, until: np.ndarray, members: np.ndarray, time: float
) -> tuple[float, float]:
    """The share of these members who had left by this time, and its variance. `until` is E."""
    start, is_gap = float(entry.min()), (np.diff(visits.subject) == 0) & (np.diff(visits.time) > 0)
    if not len(members) or time <= start or not is_gap.any():
        return 0.0, 0.0
    last = entry.copy()
    np.maximum.at(last, visits.subject, visits.time)
    # Follow-up for events may go on after the visits have ended for everyone.
    until = np.maximum(np.minimum(until, np.quantile(last, 0.99)), last)
    members = members[:: -(-len(members) // _MOST_SUBJECTS)]

    edges = np.append(
        np.linspace(start, time, _CELLS, endpoint=False),
        np.linspace(time, max(time, until[members].max()), _CELLS_AFTER + 1),
    )
    cell_ends = np.append(edges[1:], np.inf)  # the last is for those who never leave
    middles = np.append((edges[1:] + edges[:-1]) / 2, np.inf)
    silence = np.minimum(middles, until[members, None]) - last[members, None]
    is_possible, not_entered = cell_ends > last[members, None], cell_ends <= entry[members, None]
    long_gap = np.quantile(np.diff(visits.time)[is_gap], _LONG_GAP)
    pieces = int(np.clip((time - start) // long_gap, 1, _MOST_PIECES))
    piece = np.minimum(np.arange(len(edges) - 1) * pieces // _CELLS, pieces)

    def shares(rate: float, weights: np.ndarray) -> np.ndarray:
        chance = _chance_of_silence(visits, until, start + _EARLY * (time - start), rate)
        likelihood = is_possible * np.maximum(chance(silence), 1e-12)
        hazards = _hazards_of_leaving(likelihood, not_entered, piece, weights)
        return np.asarray(1 - np.prod(1 - hazards[:, :_CELLS], 1))

    each_once = np.ones((1, len(members)))
    rough = min(shares(0.0, each_once)[0], 0.9)  # which only corrects G
    rate = -np.log1p(-rough) / (time - start)
    bootstrap = np.random.default_rng(0).standard_exponential((_RESAMPLES, len(members)))
    return float(shares(rate, each_once)[0]), float(shares(rate, bootstrap).var(ddof=1))


def _hazards_of_leaving(
    likelihood: np.ndarray, not_entered: np.ndarray, piece: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """By EM, as [resample, cell]. The first two arrays are [subject, cell and then never]."""
    same_piece = piece[:, None] == piece
    waiting, ones = weights @ not_entered, np.ones((len(weights), 1))
    hazards = np.full((len(weights), len(piece)), 0.1 / _CELLS)
    for _ in range(_ITERATIONS):
        prior = np.hstack([hazards, ones]) * np.hstack([ones, np.cumprod(1 - hazards, 1)])
        expected = prior * ((weights / (prior @ likelihood.T)) @ likelihood)
        at_risk = np.cumsum(expected[:, ::-1], 1)[:, ::-1] - waiting
        exposure = np.maximum(at_risk[:, :-1] @ same_piece, 1e-9)
        hazards = np.minimum(expected[:, :-1] @ same_piece / exposure, 1 - 1e-9)
    return hazards
