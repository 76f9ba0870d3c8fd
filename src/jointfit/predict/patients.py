"""Tables of risks, states and counts, for subjects with a history."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jointfit.arrays import grids
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.data.history import History
from jointfit.data.study import Study
from jointfit.errors import ConvergenceWarning, InputError, listing
from jointfit.latent.densities import Quantity
from jointfit.latent.draws import Draws
from jointfit.latent.posterior import SubjectPosteriors, first_block
from jointfit.likelihood.forward import COUNTS, RISKS, STATES, Forward
from jointfit.likelihood.incidence import Future, future_of, incidences
from jointfit.likelihood.trajectory import Subjects, subjects_given
from jointfit.posterior.intervals import described, require_room, tabulated, weighted_interval
from jointfit.predict.conditional import TOLERANCE, each_subject
from jointfit.predict.history_notes import with_history_notes
from jointfit.predict.populations import with_differences
from jointfit.predict.scenarios import Scenarios, with_values
from jointfit.quadrature.time import Rule
from jointfit.structure.form import Form
from jointfit.structure.model import FrozenModel

_ROUGH = 0.005
_MANY = 8  # horizons, which cut the time into pieces short enough for half the nodes
_TINY = 1e-7  # a risk below this is not worth telling from 0


def log_odds(p: np.ndarray) -> np.ndarray:
    p = np.clip(p, 0, 1)
    return np.asarray(np.log((p + _TINY) / (1 - p + _TINY)))


def probability(x: np.ndarray) -> np.ndarray:
    p = (1 + 2 * _TINY) / (1 + np.exp(-np.maximum(x, -50))) - _TINY
    return np.where(p < 1e-15, 0.0, np.minimum(p, 1))


def _log_count(count: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(np.maximum(count, 0) + _TINY))


def sample_size(draws: Draws) -> int:
    """The parameters' own uncertainty needs more of them, and a large study has little."""
    return 1024 if sum(sum(h.constants.events) for h in draws.frozen.hazards) > 2000 else 4096


def vouch_for(ids: np.ndarray, found: np.ndarray, error: np.ndarray) -> None:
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


@dataclass(frozen=True)
class _Otherwise:
    """A function of the same subjects, with other covariates."""

    function: Callable[[Form, Subjects, Any], Array]

    def __call__(self, form: Form, subjects: Subjects, arrays: Any) -> Array:
        features = subjects.features._replace(own=arrays[0], strata=arrays[1])
        changed = subjects_given(form, subjects.values, subjects.effects, features)
        return self.function(form, changed, arrays[2])


class Total(NamedTuple):
    """The risk of any of several events that exclude each other. It comes after their own."""

    name: str
    events: list[int]  # their positions


def _labels(frozen: FrozenModel, wanted: str, total: Total | None = None) -> dict[str, list[str]]:
    states = frozen.spec.states
    if wanted == STATES:
        return {"state": list(states.names[: states.real])}
    return {"event": frozen.events + ([total.name] if total else [])}


def risk_draws(
    draws: Draws,
    study: Study,
    horizons: np.ndarray,
    level: float | None = None,
    wanted: str = RISKS,
    settings: Mapping[str, Any] | None = None,
    total: Total | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
    """Groups of subjects, and their risks, counts or states [draw, name and horizon, subject]. With
    a `level`, also the interval that includes the spread of their random effects. Covariates may
    have other `settings` in the future, while the past still tells of the random effects."""
    frozen = draws.frozen
    forward = Forward.of(frozen, wanted) if frozen.spec.has_history or wanted != RISKS else None

    def quantity(layout: Layout, subjects: np.ndarray, rule: Rule) -> Quantity:
        if settings:
            layout = replace(layout, study=with_values(frozen, layout.study, settings))
        if not forward and len(horizons) >= _MANY:
            rule = replace(rule, order=rule.order // 2)
        ahead = layout, layout.study.records.exit, horizons[:, subjects], rule
        if forward:
            found = Quantity(forward, grids.grids_of(*ahead), is_costly=True)
        else:
            found = Quantity(_risks, first_block(future_of(*ahead)))
        if not settings:
            return found
        own, strata, *_ = first_block(layout.subjects)
        return found._replace(
            function=_Otherwise(found.function), arrays=(own, strata, found.arrays)
        )

    def finish(own: SubjectPosteriors) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        wide = {} if level is None else weighted_interval(*own.sample(sample_size(draws)), level)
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
        vouch_for(study.ids[subjects], risk.sum(0), in_time + abs(error).max(0))
        if total:
            by_event = risk.reshape(len(risk), -1, len(horizons), len(subjects))
            risk = np.hstack([risk, np.minimum(by_event[:, total.events].sum(1), 1)])
        yield subjects, risk, wide


def head_of(
    history: History, names: dict[str, list[str]], times: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The first columns. `names` and `times` each have one entry, the latter [time, subject]."""
    ((what, labels),), ((when, grid),), study = names.items(), times.items(), history.study
    subject, own, time = np.indices((len(study), len(labels), len(grid))).reshape(3, -1)
    return {
        "id": study.ids[subject],
        what: np.array(labels, object)[own],
        "landmark": study.records.exit[subject],
        when: grid[time, subject],
    }


def by_subject(
    history: History,
    names: dict[str, list[str]],
    times: dict[str, np.ndarray],
    columns: dict[str, np.ndarray],
) -> pd.DataFrame:
    """`columns` are [name and time, subject]."""
    table = pd.DataFrame(
        head_of(history, names, times) | {name: own.T.ravel() for name, own in columns.items()}
    )
    return table.assign(note=history.notes.repeat(len(table) // len(history.notes)))


def risk_table(
    draws: Draws,
    history: History,
    horizons: np.ndarray,
    level: float | None,
    with_effects: bool,
    wanted: str,
    scenarios: Scenarios | None = None,
    total: Total | None = None,
) -> pd.DataFrame:
    """`horizons` is [horizon, subject]."""
    history = with_history_notes(draws.frozen, history)
    study, labels = history.study, _labels(draws.frozen, wanted, total)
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
    alive = np.flatnonzero(~history.ended)
    groups = partial(
        risk_draws, draws, study.of(alive), horizons[:, alive], wanted=wanted, total=total
    )
    if level is not None and not scenarios:
        columns = {name: known.copy() for name in (value, "lower", "upper")} | {"mcse": 0 * known}
        for subjects, risk, wide in groups(level if with_effects else None):
            for name, found in (described(risk, level, value) | wide).items():
                if name in columns:
                    columns[name][:, alive[subjects]] = found
        return by_subject(history, labels, {"horizon": horizons}, columns)

    if with_effects:
        raise InputError("'with_effects' is not supported together with scenarios or kept draws.")
    require_room(len(draws) * known.size * (2 * len(scenarios or [0]) - 1))
    head, kept = head_of(history, labels, {"horizon": horizons}), {}
    for name, settings in (scenarios or {"": {}}).items():
        whole = np.tile(known, (len(draws), 1, 1))
        for subjects, risk, _ in groups(settings=settings):
            whole[..., alive[subjects]] = risk
        kept[name] = whole.swapaxes(1, 2).reshape(len(whole), -1)
    tables = [
        tabulated(({"scenario": name} if scenarios else {}) | head, own, level, value)
        for name, own in with_differences(kept).items()
    ]
    if level is not None:
        tables = [own.assign(note=history.notes.repeat(len(known))) for own in tables]
    return pd.concat(tables, ignore_index=True)
