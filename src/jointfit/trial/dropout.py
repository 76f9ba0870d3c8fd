"""The arms' difference in a marker, if those who left did worse than the model expects."""

import numpy as np
import pandas as pd

from jointfit.data.nonparametric import kaplan_meier
from jointfit.data.study import NO_EVENT, Study
from jointfit.errors import InputError
from jointfit.latent.draws import Draws
from jointfit.posterior.intervals import tabulated
from jointfit.predict.trajectories import trajectory_table
from jointfit.trial.effect import Contrast


def _leaving_times(study: Study, marker: str, time: float, left: np.ndarray) -> np.ndarray:
    """Those who `left` are gone half way to the visit after their last measurement. Their follow-up
    for events may go on, and a last visit that comes a little early is no missed one."""
    visits, (entry, exit_time, _, cause) = study.markers[marker].visits, study.records
    last, gaps = entry.copy(), np.diff(visits.time)
    np.maximum.at(last, visits.subject, visits.time)
    real = np.flatnonzero((np.diff(visits.subject) == 0) & (gaps > 0))
    nearest = real[np.argsort(abs(visits.time[real + 1] - time))[: 1 + len(study) // 4]]
    missed = last + (np.median(gaps[nearest]) / 2 if len(real) else 0)
    return np.where(
        left, np.minimum(missed, np.where(cause == NO_EVENT, np.inf, exit_time)), exit_time
    )


def _shares(
    stays: tuple[np.ndarray, ...], time: float, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Of those gone before this time: from a beta with Kaplan-Meier's mean and variance."""
    entry, until, left = stays
    (staying,), (variance,) = kaplan_meier(entry - 1e-9, until, left, np.nextafter([time], -np.inf))
    if not 0 < variance < staying * (1 - staying):
        return np.full(count, 1 - staying)
    size = staying * (1 - staying) / variance
    return rng.beta(size * (1 - staying), size * staying, count)


def dropout_table(
    draws: Draws,
    study: Study,
    contrast: Contrast,
    arms: list[Study],
    marker: str,
    time: float,
    left: np.ndarray | None,
    deltas: np.ndarray,
    shifted: tuple[bool, bool],
    level: float | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Each arm's mean moves by delta times its share who left, if it is `shifted`. By default
    those `left` whom an event stopped, or in a model with no events, everyone."""
    if marker not in contrast.moved_markers(draws.frozen):
        raise InputError(
            f"The formula of '{marker}' does not read '{contrast.column}', so the model holds the "
            "arms equal. Add it, as in its interaction with time, and fit again."
        )
    means = trajectory_table(draws, {"a": arms[0], "b": arms[1]}, np.array([time]), None)
    means = means[(means["scenario"] == "b - a") & (means["marker"] == marker)]
    column = next(
        (s.fixed[contrast.column] for s in study.scopes if contrast.column in s.fixed), None
    )
    if column is None or (means["statistic"] != "mean").any():
        raise InputError("This needs an arm that stays the same, and a marker that has a mean.")
    entry, until, _, cause = study.records
    if left is None and draws.frozen.spec.events:
        left = cause != NO_EVENT
    else:
        left = np.ones(len(study), bool) if left is None else left
        until = _leaving_times(study, marker, time, left)
    shares = []
    for value in contrast[1:]:
        if not len(members := np.flatnonzero(column == value)):
            raise InputError(f"No subject has {contrast.column} = {value}.")
        stays = entry[members], until[members], left[members]
        shares.append(_shares(stays, time, rng, len(means)))
    change = np.outer(shifted[1] * shares[1] - shifted[0] * shares[0], deltas)
    head = {"marker": marker, "time": time, "delta": deltas}
    table = tabulated(head, means["estimate"].to_numpy()[:, None] + change, level)
    return table.assign(
        left_reference=shares[0].mean(), left_compared=shares[1].mean(), contrast=str(contrast)
    )
