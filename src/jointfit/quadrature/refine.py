"""The one loop that makes a rule finer until the answer stops changing.

The difference between two successive rules estimates the error of the coarser one. The *members*,
which are usually subjects, stop one by one, so only the hard ones pay for the finest rules.
"""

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
    coarse = fine.copy()
    position = np.zeros(count, int)
    errors = np.zeros(count)
    for step, level in enumerate(levels[1:]):
        before = fine[..., members]
        after = evaluate(level, members)
        position[members] = step
        coarse[..., members] = before
        with np.errstate(all="ignore"):
            fine[..., members] = after
            errors[members] = error(before, after)
        members = members[~(errors[members] < tolerance)]  # An error of NaN does not pass.
        if not len(members):
            break
    return Refined(position, coarse, fine, errors)
