"""Covariates set to chosen values, in every formula."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from jointfit.data.guards.doubt import Reading
from jointfit.data.guards.run import guard_study
from jointfit.data.profile import spellings
from jointfit.data.study import Covariates, Past, Study
from jointfit.errors import InputError, require_choice, unknown
from jointfit.spec.expression import columns_in, labels, on_columns
from jointfit.spec.keywords import is_number
from jointfit.structure.model import FrozenModel

Scenarios: TypeAlias = Mapping[str, Mapping[str, Any]]


def checked_scenarios(scenarios: Scenarios | None) -> Scenarios:
    scenarios = scenarios or {"all": {}}
    if not isinstance(scenarios, Mapping) or not all(
        isinstance(s, Mapping) for s in scenarios.values()
    ):
        raise InputError(
            'Name each scenario and its covariates, as in {"control": {"treated": 0}, '
            '"treated": {"treated": 1}}.'
        )
    return scenarios


def checked_scenario(scenario: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if scenario is None:
        return {}
    if not isinstance(scenario, Mapping) or any(isinstance(v, Mapping) for v in scenario.values()):
        raise InputError('A scenario gives each covariate its value, as in {"dose": 10}.')
    return scenario


def with_values(frozen: FrozenModel, study: Study, settings: Mapping[str, Any]) -> Study:
    known = dict.fromkeys(name for scope in study.scopes for name in (*scope.fixed, *scope.paths))
    chosen: dict[str, Any] = {}
    initial, states = frozen.spec.initial_column, frozen.spec.states
    for name, value in settings.items():
        if initial and [c.casefold() for c in columns_in(initial)] == [name.casefold()]:
            cells = np.array([value], object if isinstance(value, str) else float)
            (state,) = labels(on_columns(initial, {columns_in(initial)[0]: cells}.__getitem__, {}))
            require_choice("initial state", state, states.names[: len(states.transient)])
            study = replace(
                study, past=Past.uneventful(np.full(len(study), states.names.index(state)))
            )
            if not spellings(name, known):
                continue
        if not (names := spellings(name, known, frozen.constants.profile["distinct"])):
            raise unknown("covariate", name, known)
        if not isinstance(value, str | bool) and not is_number(value):
            raise InputError(f"'{name}' must be set to one number or level.")
        if any(chosen.setdefault(own, value) != value for own in names):
            raise InputError(f"'{name}' is set twice, in different letter cases. Keep one.")

    def filled(names: Any, count: int) -> dict[str, np.ndarray]:
        return {
            name: np.full(count, value, object if isinstance(value, str) else float)
            for name, value in chosen.items()
            if name in names
        }

    def changed(scope: Covariates) -> Covariates:
        own = filled({*scope.fixed, *scope.paths}, len(study))
        return Covariates(
            scope.fixed | own, {n: path for n, path in scope.paths.items() if n not in own}
        )

    markers = {
        name: m._replace(covariates=changed(m.covariates))
        for name, m in study.without_visits().markers.items()
    }
    return replace(study, markers=markers, covariates=changed(study.covariates), outcomes={})


def require_what_ifs(
    frozen: FrozenModel, study: Study, scenarios: Scenarios, confirmed: Sequence[str]
) -> None:
    spec = frozen.spec
    past = [spec.centre or "", *(columns_in(spec.initial_column) if spec.initial_column else ())]
    for name in (name for own in checked_scenarios(scenarios).values() for name in own):
        if spellings(name, past):
            raise InputError(
                f"A patient's scenario cannot set '{name}', which is part of their past."
            )
    scenario_studies(frozen, study, scenarios, confirmed)


def scenario_studies(
    frozen: FrozenModel, study: Study, scenarios: Scenarios, confirmed: Sequence[str]
) -> dict[str, Study]:
    for name in (
        name for own in scenarios.values() for name in own if name in frozen.spec.from_history
    ):
        raise InputError(f"A scenario cannot set {name}, which follows from the events.")
    studies = {name: with_values(frozen, study, own) for name, own in scenarios.items()}
    for own in studies.values():
        guard_study(Reading(frozen.spec, own.of(np.arange(1)), None, frozen.constants), confirmed)
    return studies
