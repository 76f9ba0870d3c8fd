"""Tables of risks and of marker forecasts, for subjects with a history."""

import warnings

import numpy as np
import pandas as pd

from jointfit.analysis.prediction.conditional import TOLERANCE, Outlook, outlooks
from jointfit.analysis.prediction.trajectories import mean_trajectories
from jointfit.data.history import History
from jointfit.data.study import Study
from jointfit.design.design import Design
from jointfit.errors import ConvergenceWarning, InputError, listing
from jointfit.posterior.tables import interval


def real_events(design: Design) -> list[str]:
    return [name for name, event in design.spec.events.items() if event.role == "event"]


def _vouch_for(study: Study, outlook: Outlook) -> None:
    ids = study.ids[outlook.subjects]
    if (undefined := ~np.isfinite(outlook.risk).all((0, 1, 2))).any():
        raise InputError(
            "The hazard is undefined for plausible trajectories of subjects "
            f"{listing(ids[undefined])}. Check their measurements."
        )
    if (rough := outlook.error > 10 * TOLERANCE).any():
        warnings.warn(
            f"The risks of subjects {listing(ids[rough])} could be integrated only to about "
            f"{outlook.error.max():.2g}. Their histories are very unlike the study's: check their "
            "values and units.",
            ConvergenceWarning,
            stacklevel=4,
        )


def risk_table(
    design: Design,
    history: History,
    horizons: np.ndarray,
    values: np.ndarray,
    level: float,
    with_effects: bool,
) -> pd.DataFrame:
    """`horizons` is [horizon, subject]."""
    study = history.study
    landmark, events = study.records.exit, real_events(design)
    if (early := (horizons < landmark).any(0)).any():
        raise InputError(
            f"A horizon is before the landmark, for subjects {listing(study.ids[early])}. A "
            "horizon is a time on the study's clock; for a distance from the landmark, use "
            "'ahead'."
        )
    shape = (len(study), len(events), len(horizons))
    columns = {name: np.empty(shape) for name in ("risk", "lower", "upper")}
    for outlook in outlooks(design, study, horizons, values, with_effects):
        _vouch_for(study, outlook)
        spread = outlook.risk if outlook.sampled_risk is None else outlook.sampled_risk
        for name, found in ({"risk": outlook.risk.mean(0)} | interval(spread, level)).items():
            columns[name][outlook.subjects] = np.moveaxis(found, -1, 0)
    subject, event, horizon = np.indices(shape).reshape(3, -1)
    head = {
        "id": study.ids[subject],
        "event": np.array(events)[event],
        "landmark": landmark[subject],
        "horizon": horizons[horizon, subject],
    }
    return pd.DataFrame(head | {name: found.ravel() for name, found in columns.items()})


def forecast_table(
    design: Design, history: History, times: np.ndarray, values: np.ndarray, level: float
) -> pd.DataFrame:
    """Each marker's mean on the response scale. `times` is [time, subject]."""
    study = history.study
    landmark, shape = study.records.exit, (len(study), len(design.markers), len(times))
    columns = {name: np.empty(shape) for name in ("mean", "lower", "upper")}
    # A risk over some time to come is what tells whether the rule is fine enough.
    gauge = landmark[None] + (design.end - design.origin) / 10
    for outlook in outlooks(design, study, gauge, values, sampled=True):
        _vouch_for(study, outlook)
        assert outlook.sampled_effects is not None
        draws = np.repeat(values, len(outlook.sampled_effects) // len(values), axis=0)
        for k in range(len(design.markers)):
            mean = mean_trajectories(
                design,
                k,
                study,
                outlook.subjects,
                times[:, outlook.subjects],
                draws,
                outlook.sampled_effects,
            )
            for name, found in ({"mean": mean.mean(0)} | interval(mean, level)).items():
                columns[name][outlook.subjects, k] = found.T
    subject, own, time = np.indices(shape).reshape(3, -1)
    head = {
        "id": study.ids[subject],
        "marker": np.array(list(design.spec.markers))[own],
        "landmark": landmark[subject],
        "time": times[time, subject],
    }
    return pd.DataFrame(head | {name: found.ravel() for name, found in columns.items()})
