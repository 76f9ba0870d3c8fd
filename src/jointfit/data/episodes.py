"""When each subject was at risk of each hazard."""

from typing import NamedTuple

import numpy as np

from jointfit.data.study import Study
from jointfit.spec.model import ModelSpec


class Intervals(NamedTuple):
    """Stretches of subjects' time, sorted by subject."""

    subject: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of_everyone(cls, start: np.ndarray | float, stop: np.ndarray) -> "Intervals":
        return cls(np.arange(len(stop)), start + np.zeros(len(stop)), stop)


class Episodes(NamedTuple):
    """For hazards that share their time at risk. Each gives δ log h(stop) − ∫ h."""

    at_risk: Intervals
    upper: np.ndarray  # the event lies in (stop, upper], if it is interval-censored
    events: dict[str, np.ndarray]  # by hazard: whether it ends the episode


def episodes_of(spec: ModelSpec, study: Study, origin: float) -> list[Episodes]:
    """Events are integrated from the origin, since the entry divisor takes out the time before
    entry. Nobody is lost before they enter."""
    entry, exit_time, upper, cause = study.records
    delayed = spec.surv.entry is not None
    shared: dict[bool, dict[str, np.ndarray]] = {}
    for k, (name, event) in enumerate(spec.events.items()):
        from_entry = delayed and (event.role == "censoring" or not spec.has_effects)
        shared.setdefault(from_entry, {})[name] = cause == k
    return [
        Episodes(Intervals.of_everyone(entry if from_entry else origin, exit_time), upper, events)
        for from_entry, events in shared.items()
    ]
