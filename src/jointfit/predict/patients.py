"""Tables of risks and of marker forecasts, for subjects with a history."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from jointfit.arrays import grids
from jointfit.arrays.features import TimeFeatures
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array, namespace
from jointfit.data.history import History
from jointfit.data.study import Study, just_after
from jointfit.errors import ConvergenceWarning, InputError, listing
from jointfit.latent.draws import Draws
from jointfit.latent.posterior import Quantity, SubjectPosteriors, first_block
from jointfit.likelihood.forward import COUNTS, RISKS, STATES, Forward
from jointfit.likelihood.incidence import Future, future_of, incidences
from jointfit.likelihood.trajectory import Subjects, trajectory
from jointfit.posterior.intervals import described, mcse, weighted_interval
from jointfit.predict.conditional import TOLERANCE, each_subject
from jointfit.predict.trajectories import without_a_mean
from jointfit.quadrature.time import Rule
from jointfit.spec.expression import Association
from jointfit.spec.inverse import measured
from jointfit.structure.form import Form
from jointfit.structure.model import FrozenModel

_ROUGH = 0.005
_TINY = 1e-7  # a risk below this is not worth telling from 0


def log_odds(p: np.ndarray) -> np.ndarray:
    p = np.clip(p, 0, 1)
    return np.asarray(np.log((p + _TINY) / (1 - p + _TINY)))


def probability(x: np.ndarray) -> np.ndarray:
    p = (1 + 2 * _TINY) / (1 + np.exp(-np.maximum(x, -50))) - _TINY
    return np.where(p < 1e-15, 0.0, np.minimum(p, 1))


def _log_count(count: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(np.maximum(count, 0) + _TINY))


def _samples(draws: Draws) -> int:
    """The parameters' own uncertainty needs more of them, and a large study has little."""
    return 1024 if sum(sum(h.constants.events) for h in draws.frozen.hazards) > 2000 else 4096


def _vouch_for(ids: np.ndarray, found: np.ndarray, error: np.ndarray) -> None:
    if (undefined := ~np.isfinite(found).reshape(-1, len(ids)).all(0)).any():
        raise InputError(
            "The hazard is undefined for plausible trajectories of subjects "
            f"{listing(ids[undefined])}. Check their measurements."
        )
    if (rough := error > _ROUGH).any():
        warnings.warn(
            f"The risks of subjects {listing(ids[rough])} could be integrated only to about "
            f"{error.max():.2g}. Their histories are very unlike the study's: check their values "
            "and units.",
            ConvergenceWarning,
            stacklevel=5,
        )


def _risks(form: Form, subjects: Subjects, future: Future) -> Array:
    found = incidences(form, subjects, future)
    return found.reshape(-1, found.shape[-1])


def _labels(frozen: FrozenModel, wanted: str) -> dict[str, list[str]]:
    states = frozen.spec.states
    return (
        {"state": list(states.names[: states.real])}
        if wanted == STATES
        else {"event": frozen.events}
    )


def risk_draws(
    draws: Draws,
    study: Study,
    horizons: np.ndarray,
    level: float | None = None,
    wanted: str = RISKS,
) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
    """Groups of subjects, and their risks, counts or states [draw, name and horizon, subject]. With
    a `level`, also the interval that includes the spread of their random effects."""
    frozen = draws.frozen
    forward = Forward.of(frozen, wanted) if frozen.spec.has_history or wanted != RISKS else None

    def quantity(layout: Layout, subjects: np.ndarray, rule: Rule) -> Quantity:
        ahead = layout, layout.study.records.exit, horizons[:, subjects], rule
        if forward:
            return Quantity(forward, grids.grids_of(*ahead), is_costly=True)
        return Quantity(_risks, first_block(future_of(*ahead)))

    def finish(own: SubjectPosteriors) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        wide = {} if level is None else weighted_interval(*own.sample(_samples(draws)), level)
        if wanted == COUNTS:  # the tolerance of a large count is relative
            found, error = own.expect(tolerance, _log_count, lambda x: np.log1p(np.exp(x) - _TINY))
            return np.where(found < 1e-15, 0.0, np.expm1(found)), error, wide
        found, error = own.expect(tolerance, log_odds, probability)
        if wanted == STATES:
            by_state = found.reshape(len(found), -1, len(horizons), found.shape[-1])
            found = (by_state / by_state.sum(1, keepdims=True)).reshape(found.shape)
        return found, error, wide

    (names,), tolerance = (
        _labels(frozen, wanted).values(),
        grids.TOLERANCE if forward else TOLERANCE,
    )
    results = len(draws) * len(horizons) * len(names)
    for subjects, in_time, (risk, error, wide) in each_subject(
        draws, study, quantity, results, finish, tolerance
    ):
        _vouch_for(study.ids[subjects], risk.sum(0), in_time + abs(error).max(0))
        yield subjects, risk, wide


def _table(
    history: History,
    names: dict[str, list[str]],
    times: dict[str, np.ndarray],
    columns: dict[str, np.ndarray],
) -> pd.DataFrame:
    """`columns` are [name and time, subject]. `names` and `times` each have one entry."""
    ((what, labels),), ((when, grid),), study = names.items(), times.items(), history.study
    subject, own, time = np.indices((len(study), len(labels), len(grid))).reshape(3, -1)
    head = {
        "id": study.ids[subject],
        what: np.array(labels, object)[own],
        "landmark": study.records.exit[subject],
    }
    body = {name: values.T.ravel() for name, values in columns.items()}
    return pd.DataFrame(
        head | {when: grid[time, subject]} | body | {"note": history.notes[subject]}
    )


def risk_table(
    draws: Draws,
    history: History,
    horizons: np.ndarray,
    level: float,
    with_effects: bool,
    wanted: str,
) -> pd.DataFrame:
    """`horizons` is [horizon, subject]."""
    study, labels, alive = (
        history.study,
        _labels(draws.frozen, wanted),
        np.flatnonzero(~history.ended),
    )
    if (early := (horizons < study.records.exit).any(0) & ~history.ended).any():
        raise InputError(
            f"A horizon is before the landmark, for subjects {listing(study.ids[early])}. A "
            "horizon is a time on the study's clock; for a distance from the landmark, use "
            "'ahead'."
        )
    (names,), value = labels.values(), "risk" if wanted == RISKS else "estimate"
    known = np.full((len(names) * len(horizons), len(study)), np.nan)
    if wanted == STATES:  # an absorbing state is certain
        final = np.array(draws.frozen.spec.states.targets)[history.cause]
        known = (np.arange(len(names)).repeat(len(horizons))[:, None] == final) * 1.0
    columns = {name: known.copy() for name in (value, "lower", "upper")} | {"mcse": 0 * known}
    for subjects, risk, wide in risk_draws(
        draws, study.of(alive), horizons[:, alive], level if with_effects else None, wanted
    ):
        for name, found in (described(risk, level, value) | wide).items():
            if name in columns:
                columns[name][:, alive[subjects]] = found
    return _table(history, labels, {"horizon": horizons}, columns)


def _means(form: Form, subjects: Subjects, at: TimeFeatures) -> Array:
    xp, times = namespace(subjects.values), at.leaves[0]
    readings = (Association("expected", marker.name) for marker in form.markers)
    return xp.concatenate(
        [trajectory(form, subjects, a, at.readings[a]) + 0 * times for a in readings]
    )


def forecast_table(draws: Draws, history: History, times: np.ndarray, level: float) -> pd.DataFrame:
    """Each marker's mean on the response scale. `times` is [time, subject]."""
    frozen, alive = draws.frozen, np.flatnonzero(~history.ended)
    readings, count = (
        [Association("expected", name) for name in frozen.spec.markers],
        _samples(draws),
    )

    sizes = np.repeat([marker.response_size for marker in frozen.markers], len(times))[:, None]
    heavy = without_a_mean(draws, history.study, times.max())
    has_mean = np.repeat([name not in heavy for name in frozen.spec.markers], len(times))[:, None]

    def quantity(layout: Layout, subjects: np.ndarray, rule: Rule) -> Quantity:
        own = times[:, alive[subjects]]
        return Quantity(
            _means, first_block(layout.at(just_after(own), (), readings))._replace(leaves=(own,))
        )

    def finish(own: SubjectPosteriors) -> dict[str, np.ndarray]:
        found = own.expect(4 * TOLERANCE, lambda x: np.where(has_mean, x / sizes, 0), np.positive)
        means = found.draws * sizes
        return weighted_interval(*own.sample(count), level) | {
            "mean": means.mean(0),
            "mcse": mcse(means),
        }

    shape, study = (len(readings) * len(times), len(history.study)), history.study.of(alive)
    found = {name: np.full(shape, np.nan) for name in ("mean", "lower", "upper", "median", "mcse")}
    for subjects, error, own in each_subject(draws, study, quantity, count * shape[0], finish):
        _vouch_for(study.ids[subjects], own["mean"], error)
        for name in found:
            found[name][:, alive[subjects]] = own[name]
    found |= {name: np.where(has_mean, found[name], np.nan) for name in ("mean", "mcse")}
    columns = {name: found[name] for name in ("mean", "lower", "upper", "mcse")}
    columns |= {name: np.empty(shape, object) for name in ("scale", "column")}
    columns |= {name: np.empty(shape) for name in ("measured", "measured_lower", "measured_upper")}
    for k, marker in enumerate(frozen.spec.markers.values()):
        rows, back = (
            slice(k * len(times), (k + 1) * len(times)),
            partial(measured, frozen.spec, marker.response),
        )
        column, (median, *ends) = back(
            np.stack([found[name][rows] for name in ("median", "lower", "upper")])
        )
        columns["scale"][rows], columns["column"][rows], columns["measured"][rows] = (
            marker.response.text,
            column,
            median,
        )
        columns["measured_lower"][rows], columns["measured_upper"][rows] = np.sort(ends, 0)
    return _table(history, {"marker": list(frozen.spec.markers)}, {"time": times}, columns)
