"""The arms' difference in a marker, if those who left did worse than the model expects."""

import numpy as np
import pandas as pd

from jointfit.data.nonparametric import kaplan_meier
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.latent.draws import Draws
from jointfit.posterior.intervals import tabulated
from jointfit.predict.trajectories import trajectory_table
from jointfit.trial.effect import Contrast


def _shares(
    study: Study, left: np.ndarray, time: float, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Of those gone before this time: from a beta with Kaplan-Meier's mean and variance."""
    entry, exit_time, *_ = study.records
    (staying,), (variance,) = kaplan_meier(entry - 1e-9, exit_time, left, np.nextafter([time], 0))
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
    left: np.ndarray,
    deltas: np.ndarray,
    shifted: tuple[bool, bool],
    level: float | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Each arm's mean moves by delta times its share who left, if it is `shifted`."""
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
    shares = []
    for value in contrast[1:]:
        if not len(members := np.flatnonzero(column == value)):
            raise InputError(f"No subject has {contrast.column} = {value}.")
        shares.append(_shares(study.of(members), left[members], time, rng, len(means)))
    change = np.outer(shifted[1] * shares[1] - shifted[0] * shares[0], deltas)
    head = {"marker": marker, "time": time, "delta": deltas}
    table = tabulated(head, means["estimate"].to_numpy()[:, None] + change, level)
    return table.assign(left_reference=shares[0].mean(), left_compared=shares[1].mean())
