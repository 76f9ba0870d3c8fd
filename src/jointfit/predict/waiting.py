"""When a subject's risk reaches a level."""

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

from jointfit.data.history import History
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.latent.draws import Draws
from jointfit.posterior.intervals import each_draw, interval, require_room
from jointfit.predict.patients import by_subject, head_of, risk_draws

# Roots of shares of the time that is left. The mean hazard so far is smooth in them.
_COARSE, _CLOSE, _FINE = (np.arange(1, count + 1) / count for count in (12, 60, 240))
_MARGIN = 2  # times the cumulative hazard that is asked for


def _shares(roots: np.ndarray, curves: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """From risks [..., event, time, subject] to [..., event and level, subject]."""
    totals = -np.log1p(-np.clip(curves, 1e-12, 1 - 1e-12))
    rates = PchipInterpolator(roots, np.log(totals / roots[:, None] ** 2), -2)(_FINE)
    logs = np.maximum.accumulate(rates + 2 * np.log(_FINE[:, None]), -2)
    found = []
    for aim in np.log(-np.log1p(-levels)):
        after = np.clip((logs < aim).sum(-2, keepdims=True), 1, len(_FINE) - 1)
        low, high = (np.take_along_axis(logs, k, -2) for k in (after - 1, after))
        step = np.clip((aim - low) / np.maximum(high - low, 1e-12), -30, 1)
        share = (_FINE[after - 1] * (_FINE[after] / _FINE[after - 1]) ** step) ** 2
        found.append(np.where(logs[..., -1:, :] < aim, np.inf, share))
    return np.concatenate(found, -2).reshape(*curves.shape[:-3], -1, curves.shape[-1])


def _reached(
    draws: Draws, study: Study, risks: np.ndarray, span: np.ndarray, level: float | None
) -> np.ndarray:
    """Waits within the `span`, as [draw or summary, event and level, subject]."""
    events, count = len(draws.frozen.events), len(draws) if level is None else 3
    found = np.empty((count, events * len(risks), len(study)))
    has_kinks = any(hazard.spec.baseline == "piecewise" for hazard in draws.frozen.hazards)
    roots = _CLOSE if has_kinks else _COARSE
    horizons = study.records.exit + span * roots[:, None] ** 2
    for own, risk, _ in risk_draws(draws, study, horizons):
        if level is not None:  # a higher risk comes sooner
            risk = np.array([risk.mean(0), *reversed(interval(risk, level).values())])
        for k in range(0, count, 100):
            curves = risk[k : k + 100].reshape(-1, events, len(roots), len(own))
            found[k : k + 100, :, own] = _shares(roots, curves, risks)
    return span * found


def waiting_table(
    draws: Draws, history: History, risks: np.ndarray, end: np.ndarray, level: float | None
) -> pd.DataFrame:
    """The estimate is when the mean risk reaches each level. `end` is how far to look."""
    if not ((risks > 0) & (risks < 1)).all():
        raise InputError("'risk' holds probabilities between 0 and 1, such as [0.05, 0.5].")
    events, start, alive = draws.frozen.events, history.study.records.exit, ~history.ended
    study, span = history.study.of(np.flatnonzero(alive)), np.maximum(end - start, 1e-12)[alive]
    count = len(draws) if level is None else 3
    require_room(count * len(events) * len(risks) * len(start))
    # Long after the answer, a risk is nearly 1, which is costly to integrate and tells nothing.
    beyond = 1 - (1 - risks.max(keepdims=True)) ** _MARGIN
    typical = Draws(draws.frozen, draws.typical[None])
    near = np.minimum(_reached(typical, study, beyond, span, None)[0].max(0), span)
    waits = _reached(draws, study, risks, near, level)
    if len(again := np.flatnonzero(np.isinf(waits).any((0, 1)) & (near < span))):
        waits[..., again] = _reached(draws, study.of(again), risks, span[again], level)
    found = np.full((*waits.shape[:2], len(start)), np.nan)
    found[..., alive] = waits
    found, levels = start + found, {"risk": risks[:, None].repeat(len(start), 1)}
    if level is None:
        flat = found.swapaxes(1, 2).reshape(count, -1)
        return each_draw(head_of(history, {"event": events}, levels), flat, "time")
    columns = dict(zip(("time", "lower", "upper"), found, strict=True))
    table = by_subject(history, {"event": events}, levels, columns | {"ahead": found[0] - start})
    late = pd.Series([f"not reached by {time:.4g}" for time in end.repeat(len(found[0]))])
    table["note"] = table["note"].mask(
        np.isinf(table["time"]), (table["note"] + "; " + late).str.removeprefix("; ")
    )
    return table
