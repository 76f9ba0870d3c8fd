"""The Kaplan-Meier estimate, with delayed entry."""

import numpy as np


def risk_table(
    entry: np.ndarray, exit_time: np.ndarray, has_event: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct event times, the events at each, and the number at risk then."""
    times, events = np.unique(exit_time[has_event], return_counts=True)
    return (
        times,
        events,
        np.searchsorted(np.sort(entry), times) - np.searchsorted(np.sort(exit_time), times),
    )


def kaplan_meier(
    entry: np.ndarray, exit_time: np.ndarray, has_event: np.ndarray, at: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Survival at the times `at`, and Greenwood's variance."""
    times, events, at_risk = risk_table(entry, exit_time, has_event)
    passed = np.searchsorted(times, at, side="right")
    survival = np.append(1, np.cumprod(1 - events / at_risk))[passed]
    spread = np.append(0, np.cumsum(events / (at_risk * np.maximum(at_risk - events, 1.0))))[passed]
    return survival, survival**2 * spread
