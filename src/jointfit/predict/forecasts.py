"""A table of the markers' forecasts, for subjects with a history."""

import numpy as np
import pandas as pd

from jointfit.arrays.features import TimeFeatures
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array, namespace
from jointfit.catalog.family import LOG
from jointfit.data.history import History
from jointfit.data.study import Study, just_after
from jointfit.latent.draws import Draws
from jointfit.latent.posterior import SubjectPosteriors, first_block
from jointfit.latent.summary import Scale
from jointfit.latent.tiles import Quantity
from jointfit.likelihood.trajectory import Subjects, trajectory
from jointfit.posterior.intervals import each_draw, require_room, tails
from jointfit.predict.conditional import TOLERANCE, each_subject, require_defined, spread_of
from jointfit.predict.patients import by_subject, head_of
from jointfit.predict.trajectories import without_a_mean
from jointfit.quadrature.time import Rule
from jointfit.spec.expression import Association
from jointfit.spec.inverse import measured
from jointfit.spec.syntax import Node
from jointfit.structure.form import Form
from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import FrozenMarker

# Forecasts are integrated in SDs of the marker, where they may be rougher than a risk.
_OF_A_RISK = 0.25
_TOLERANCE = TOLERANCE / _OF_A_RISK
_IN_SDS = Scale(negligible=4 * _TOLERANCE, is_relative=True)


def _means(form: Form, subjects: Subjects, arrays: tuple[TimeFeatures, Array]) -> Array:
    xp, (at, sizes) = namespace(subjects.values), arrays
    readings = (Association("expected", marker.name) for marker in form.markers)
    means = [trajectory(form, subjects, a, at.readings[a]) + 0 * at.leaves[0] for a in readings]
    return xp.concatenate(means) / sizes[..., 0]


def _detection_limits(
    frozen: FrozenModel, marker: FrozenMarker, study: Study, times: np.ndarray
) -> list[np.ndarray]:
    """The lower and the upper, as [time, subject], or NaN where there is none. One that is a column
    is carried forward. Like the trajectory, they leave out the offset."""
    covariates, subject = study.markers[marker.name].covariates, np.arange(len(study))[None]

    def evaluated(node: Node) -> np.ndarray:
        def column(name: str) -> np.ndarray:
            is_clock = name == frozen.spec.time
            return times if is_clock else covariates.at(name, subject, just_after(times))

        return marker.coding.evaluate(node, column).astype(float)

    limits = []
    for side in ("lower", "upper"):
        limit = np.full(times.shape, np.nan)
        if side in marker.spec.known:
            limit[:] = evaluated(marker.spec.known[side])
            offset = sum(map(evaluated, marker.spec.offsets))
            limit = limit * np.exp(-offset) if marker.family.link is LOG else limit - offset
        limits.append(limit)
    return limits


def forecast_table(
    draws: Draws, history: History, times: np.ndarray, level: float | None
) -> pd.DataFrame:
    """Each marker's mean on the response scale. `times` is [time, subject]."""
    frozen, alive = draws.frozen, np.flatnonzero(~history.ended)
    readings = [Association("expected", name) for name in frozen.spec.markers]
    study = history.study.of(alive)
    if level is not None:
        tails(level)
    sizes = np.repeat([marker.response_size for marker in frozen.markers], len(times))[:, None]
    heavy = without_a_mean(draws, history.study, times.max())
    has_mean = np.repeat([name not in heavy for name in frozen.spec.markers], len(times))[:, None]

    def quantity(layout: Layout, subjects: np.ndarray, rule: Rule) -> Quantity:
        own = times[:, alive[subjects]]
        at = first_block(layout.at(just_after(own), (), readings))._replace(leaves=(own,))
        return Quantity(_means, (at, sizes[:, :, None]))

    def finish(
        subjects: np.ndarray, posteriors: SubjectPosteriors
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        summary = posteriors.expect(_TOLERANCE, _IN_SDS, has_mean)
        require_defined(study.ids[subjects], summary)
        if level is None:
            numbers = {"mean": summary.draws()}
        else:
            described = summary.described(level)
            numbers = spread_of(posteriors, level) | {
                "mean": described.estimate,
                "mcse": described.mcse,
            }
        return _OF_A_RISK * summary.errors(), {name: x * sizes for name, x in numbers.items()}

    groups = each_subject(draws, study, quantity, len(draws) * len(sizes), finish)
    shape = (len(sizes), len(history.study))
    names = {"marker": list(frozen.spec.markers)}
    if level is None:
        require_room(len(draws) * shape[0] * shape[1])
        kept = np.full((len(draws), *shape), np.nan)
        for subjects, own in groups:
            kept[..., alive[subjects]] = np.where(has_mean, own["mean"], np.nan)
        flat = kept.swapaxes(1, 2).reshape(len(kept), -1)
        return each_draw(head_of(history, names, {"time": times}), flat, "mean")
    found = {name: np.full(shape, np.nan) for name in ("mean", "lower", "upper", "median", "mcse")}
    for subjects, own in groups:
        for name in found:
            found[name][:, alive[subjects]] = own[name]
    found |= {name: np.where(has_mean, found[name], np.nan) for name in ("mean", "mcse")}
    columns = {name: found[name] for name in ("mean", "lower", "upper", "mcse")}
    columns |= {name: np.empty(shape, object) for name in ("scale", "column")}
    columns |= {name: np.empty(shape) for name in ("measured", "measured_lower", "measured_upper")}
    is_held = np.zeros(shape, bool)
    for k, marker in enumerate(frozen.markers):
        rows, response = slice(k * len(times), (k + 1) * len(times)), marker.spec.response
        quantiles = np.stack([found[name][rows] for name in ("median", "lower", "upper")])
        lowest, highest = _detection_limits(frozen, marker, history.study, times)
        is_low, is_high = quantiles < lowest, quantiles > highest
        is_held[rows] = (is_low | is_high).any(0)
        quantiles = np.select([is_low, is_high], [lowest, highest], quantiles)
        column, (median, *ends) = measured(frozen.spec, response, quantiles)
        columns["scale"][rows] = response.text
        columns["column"][rows] = column
        columns["measured"][rows] = median
        columns["measured_lower"][rows], columns["measured_upper"][rows] = np.sort(ends, 0)
    table = by_subject(history, names, {"time": times}, columns)
    noted = (table["note"] + "; measured values stop at the detection limit").str.removeprefix("; ")
    return table.assign(note=table["note"].mask(is_held.T.ravel(), noted))
