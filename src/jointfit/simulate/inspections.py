"""Replicates of an interval-censored study, seen as coarsely as the study itself was."""

import numpy as np

from jointfit.data.study import NO_EVENT, Records


def as_inspected(
    replicate: Records, data: Records, imputed: Records, rng: np.random.Generator
) -> Records:
    """The replicate's records, with each event known only to lie in an interval.

    The data do not hold the times of all the inspections. But `imputed` gives each of their events
    a time under the model, so a replicated event can borrow the interval of one at about its time.
    """
    donors = np.flatnonzero(data.cause != NO_EVENT)
    if (data.exit == data.entry)[donors].all():  # current status: each was inspected just once
        has_event = (replicate.cause != NO_EVENT) & (replicate.exit <= data.upper)
        return data._replace(
            exit=np.where(has_event, data.entry, data.upper),
            cause=np.where(has_event, replicate.cause, NO_EVENT),
        )
    donors = donors[np.argsort(imputed.exit[donors])]
    time, is_exact = replicate.exit, data.exit == data.upper
    side, after = rng.integers(2, size=len(time)), np.searchsorted(imputed.exit[donors], time)
    one, other = (donors[np.clip(after - k, 0, len(donors) - 1)] for k in (side, 1 - side))
    suits = is_exact[one] | ((data.exit[one] < time) & (time <= data.upper[one]))
    donor = np.where(suits, one, other)
    is_within = (replicate.cause != NO_EVENT) & ~is_exact[donor]
    return replicate._replace(
        exit=np.where(is_within, np.clip(data.exit[donor], replicate.entry, time), time),
        upper=np.where(is_within, np.maximum(data.upper[donor], time), time),
    )
