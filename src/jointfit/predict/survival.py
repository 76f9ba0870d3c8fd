"""A population's survival, states and counts, from the origin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from jointfit.arrays import grids
from jointfit.arrays.features import SubjectFeatures
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.latent.draws import Draws
from jointfit.likelihood.forward import COUNTS, RISKS, STATES, TIME_IN_STATES, Forward
from jointfit.likelihood.incidence import Future, future_of, incidences
from jointfit.likelihood.population import Population
from jointfit.likelihood.trajectory import Subjects, subjects_given
from jointfit.predict.populations import Average, averages, by_scenario
from jointfit.quadrature.time import Rule
from jointfit.structure.form import Form
from jointfit.structure.model import FrozenModel


@dataclass(frozen=True)
class _OfPeople:
    function: Callable[[Form, Subjects, Any], Array]

    def __call__(
        self, form: Form, given: Population, b: Array, features: SubjectFeatures, arrays: Any
    ) -> Array:
        return self.function(form, subjects_given(form, given.values, b, features), arrays)


def _incidences(form: Form, subjects: Subjects, future: Future) -> Array:
    found = incidences(form, subjects, future, True)
    return found.reshape(-1, found.shape[-1])


def _units(frozen: FrozenModel, kind: str, length: np.ndarray) -> np.ndarray:
    if kind == COUNTS:
        usual = [
            h.constants.follow_up if h.spec.recurrent else np.inf
            for h in frozen.hazards
            if not h.censoring
        ]
        return np.maximum(2 * length / np.array(usual)[:, None], 1)
    count = len(frozen.events) if kind == RISKS else frozen.spec.states.real
    return np.tile(length if kind == TIME_IN_STATES else 1 + 0 * length, (count, 1))


def _from_origin(
    draws: Draws, studies: dict[str, Study], times: np.ndarray, *wanted: str
) -> np.ndarray:
    """[draw, scenario, quantity, time]. With nothing `wanted`: competing risks, and time alive."""
    frozen, length = draws.frozen, np.maximum(times - draws.frozen.origin, 1e-12)
    if times.min() < frozen.origin:
        raise InputError(f"Survival starts at the origin, {frozen.origin:g}.")

    def arrays(layout: Layout, rule: Rule) -> Any:
        n = len(layout.study)
        ahead = layout, np.full(n, frozen.origin), times[:, None].repeat(n, 1), rule
        return (
            jax.tree.map(lambda x: x[None], grids.grids_of(*ahead)) if wanted else future_of(*ahead)
        )

    chosen = list(studies.values())
    if wanted:
        units = np.concatenate([_units(frozen, kind, length) for kind in wanted]).ravel()
        average = Average(
            _OfPeople(Forward.of(frozen, *wanted)), arrays, units, grids.TOLERANCE, True
        )
        chosen = [study.at_entry(np.full(len(study), frozen.origin)) for study in chosen]
    else:
        average = Average(
            _OfPeople(_incidences), arrays, np.append(_units(frozen, RISKS, length), length)
        )
    found = np.maximum(averages(draws, chosen, average), 0)
    return np.asarray(found.reshape(*found.shape[:2], -1, len(times)))


def _table(
    studies: dict[str, Study],
    found: np.ndarray,
    labels: dict[str, Sequence[str]],
    times: np.ndarray,
    level: float | None,
) -> pd.DataFrame:
    columns = {name: np.repeat(own, len(times)) for name, own in labels.items()}
    columns["time"] = np.tile(times, found.shape[2])
    return by_scenario(list(studies), found.reshape(*found.shape[:2], -1), columns, level)


def survival_draws(draws: Draws, studies: dict[str, Study], times: np.ndarray) -> np.ndarray:
    """[draw, scenario, quantity, time]: each event's incidence, and then the restricted mean."""
    spec, events = draws.frozen.spec, draws.frozen.events
    if spec.has_history:
        found = _from_origin(draws, studies, times, RISKS, TIME_IN_STATES)
        alive = found[:, :, len(events) : len(events) + len(spec.states.transient)]
        return np.append(found[:, :, : len(events)], alive.sum(2, keepdims=True), 2)
    return _from_origin(draws, studies, times)


def survival_table(
    draws: Draws, studies: dict[str, Study], times: np.ndarray, level: float | None
) -> pd.DataFrame:
    spec, events, found = (
        draws.frozen.spec,
        draws.frozen.events,
        survival_draws(draws, studies, times),
    )
    ends = np.flatnonzero(spec.states.is_terminal[spec.states.is_real])
    survival = np.maximum(1 - found[:, :, ends].sum(2, keepdims=True), 0)
    labels: dict[str, Sequence[str]] = {
        "quantity": ["survival", *["incidence"] * len(events), "restricted mean"],
        "event": ["any", *events, "any"],
    }
    return _table(studies, np.append(survival, found, 2), labels, times, level)


def states_table(
    draws: Draws, studies: dict[str, Study], times: np.ndarray, level: float | None
) -> pd.DataFrame:
    states, found = (
        draws.frozen.spec.states,
        _from_origin(draws, studies, times, STATES, TIME_IN_STATES),
    )
    labels: dict[str, Sequence[str]] = {
        "quantity": ["probability"] * states.real + ["restricted mean"] * states.real,
        "state": states.names[: states.real] * 2,
    }
    return _table(studies, found, labels, times, level)


def counts_table(
    draws: Draws, studies: dict[str, Study], times: np.ndarray, level: float | None
) -> pd.DataFrame:
    found = _from_origin(draws, studies, times, COUNTS)
    return _table(studies, found, {"event": draws.frozen.events}, times, level)
