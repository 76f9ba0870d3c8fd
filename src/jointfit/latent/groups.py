"""Share the subjects of a large job among threads, in groups whose arrays fit in memory."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import TypeVar

import numpy as np

from jointfit.arrays.devices import available_threads, in_threads
from jointfit.data.study import Study
from jointfit.latent.tiles import COHORT
from jointfit.progress import shown

T = TypeVar("T")
_NUMBERS_IN_A_GROUP = 20_000_000  # if every subject turns out to need every draw
# A group is a multiple of these, so that its tiles are full. Building its arrays has a fixed cost,
# which this many multiples make small.
_UNIT = 32
_UNIT_IN_A_COHORT = 256
_MOST_UNITS = 8


def in_groups(
    study: Study, numbers: int, work: Callable[[np.ndarray], T]
) -> Iterator[tuple[np.ndarray, T]]:
    """Groups of subjects' positions, and `work` of each. A subject has up to so many `numbers`."""
    count = len(study)
    visits = np.zeros(count)
    for marker in study.markers.values():
        visits += np.bincount(marker.visits.subject, minlength=count)
    unit = _UNIT if count < COHORT else _UNIT_IN_A_COHORT
    for_each_thread = ceil(count / (unit * available_threads()))
    units = min(_NUMBERS_IN_A_GROUP // (numbers * unit), for_each_thread, _MOST_UNITS)
    size = unit * max(units, 1)
    # Subjects with similar numbers of visits need little padding.
    groups = np.split(np.argsort(visits, kind="stable"), range(size, count, size)) if count else []
    done = zip(groups, in_threads(work, groups), strict=True)
    return shown(done, len(groups), "Integrating over subjects")
