"""A hazard that all but vanishes, once the model is taken past the end of the data."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jointfit.data.guards.doubt import Doubt
from jointfit.errors import listing

# A Weibull hazard of shape 0.5 falls this far only after 100 times the study's length. A trajectory
# that keeps falling takes the hazard there within a few.
_FAR_BELOW = 0.1
# Fewer survivors add little to a population's restricted mean, or to a patient's risk.
_FEWEST_SURVIVORS = 0.005
_LEAST_CHANCE_OF_SURVIVING = 0.05


class HazardCourse(NamedTuple):
    """One hazard over time, in groups of simulated lives: a population, or one patient's futures.

    Arrays are [time, group, life]. `seen` is within the study's follow-up, and `ahead` past it.
    """

    event: str
    ids: np.ndarray | None  # of the patients, if each group is one
    end: float  # of the study's follow-up
    seen: np.ndarray
    seen_survival: np.ndarray
    ahead: np.ndarray
    ahead_survival: np.ndarray
    ahead_times: np.ndarray  # [time, group]


def _among_survivors(values: np.ndarray, survival: np.ndarray) -> np.ndarray:
    """The mean over lives, each weighed by its chance of still being at risk."""
    return np.asarray((values * survival).sum(-1) / np.maximum(survival.sum(-1), 1e-300))


def _lowest_level(hazard: np.ndarray) -> np.ndarray:
    """The mean over all of follow-up or over its last quarter, whichever is lower.

    The very start is no guide, since a hazard that rises may begin at 0.
    """
    return np.asarray(np.minimum(hazard.mean(0), hazard[-len(hazard) // 4 :].mean(0)))


def sinking_hazard(courses: Sequence[HazardCourse]) -> Iterator[Doubt]:
    """The survivors' hazard falls far below its lowest level in the study.

    That of a mixed population also falls as its frailer members leave, which assumes nothing new.
    So most of the survivors must have seen their own hazard sink too.
    """
    for course in courses:
        lowest = _lowest_level(_among_survivors(course.seen, course.seen_survival))
        marginal = _among_survivors(course.ahead, course.ahead_survival)
        has_sunk = course.ahead < _FAR_BELOW * _lowest_level(course.seen)
        survivors = course.ahead_survival.mean(-1)
        fewest = _FEWEST_SURVIVORS if course.ids is None else _LEAST_CHANCE_OF_SURVIVING
        sinks = (
            (marginal < _FAR_BELOW * lowest)
            & (_among_survivors(has_sunk, course.ahead_survival) > 0.5)
            & (survivors > fewest)
        )
        if not sinks.any():
            continue
        first = course.ahead_times[sinks].min()
        who = "" if course.ids is None else f" for subjects {listing(course.ids[sinks.any(0)])}"
        yield Doubt(
            course.event,
            f"Past the last follow-up, {course.end:.4g}, the hazard of '{course.event}' sinks"
            f"{who}: by time {first:.3g} it is under {_FAR_BELOW:.0%} of its lowest level within "
            "the study. The model's formulas then treat the survivors as cured, which the data "
            "cannot show.",
            "Ask about an earlier time, or fit a trajectory that does not keep falling, such as "
            "stein_fojo() for a tumour's size.",
        )
