"""The one loop that makes a rule finer until the answer stops changing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Level = TypeVar("Level")


class Refined(NamedTuple):
    """For each member, along the last axis."""

    position: np.ndarray  # of the first level that the next one confirmed, or of the last but one
    coarse: np.ndarray  # the answer at that level
    fine: np.ndarray  # and at the next
    error: np.ndarray


def refine(
    evaluate: Callable[[Level, np.ndarray], np.ndarray],
    levels: Sequence[Level],
    error: Callable[[np.ndarray, np.ndarray], np.ndarray | float],
    tolerance: float,
    count: int = 1,
) -> Refined:
    """`evaluate(level, members)` is [..., member]. Each member stops on their own error alone."""
    members = np.arange(count)
    fine = np.array(evaluate(levels[0], members))
    found = Refined(np.zeros(count, int), fine.copy(), fine, np.zeros(count))
    for position, level in enumerate(levels[1:]):
        before, after = fine[..., members], evaluate(level, members)
        found.position[members], found.coarse[..., members] = position, before
        with np.errstate(all="ignore"):
            fine[..., members], found.error[members] = after, error(before, after)
        members = members[~(found.error[members] < tolerance)]
        if not len(members):
            break
    return found
