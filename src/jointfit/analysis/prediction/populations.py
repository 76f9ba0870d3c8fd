"""Survival and trajectories of a population with set covariates, and their contrasts.

The random effects are integrated over N(0, D), and any covariate that is not set is averaged
over a table of subjects.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import numpy as np
import pandas as pd
from scipy import special, stats

from jointfit.analysis.prediction.patients import real_events
from jointfit.analysis.prediction.setup import design_for, future_of, initial_rule
from jointfit.analysis.prediction.trajectories import trajectory_matrices
from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array, float64
from jointfit.data.study import Covariates, Measurements, Study
from jointfit.density.hazard import subjects_given
from jointfit.density.incidence import Future, incidences
from jointfit.density.population import covariance, population
from jointfit.design.blocks import Layout
from jointfit.design.design import Design
from jointfit.design.features import SubjectFeatures
from jointfit.design.form import Form
from jointfit.design.quadrature import Rule
from jointfit.errors import InputError, require_choice
from jointfit.posterior.tables import interval
from jointfit.spec.keywords import is_number

Scenarios: TypeAlias = Mapping[str, Mapping[str, Any]]
_LOG2_PEOPLE = 12
_BLOCK = 512
_TOLERANCE = 2e-4
_MOST_PANELS = 32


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


def _with_values(study: Study, settings: Mapping[str, Any]) -> Study:
    scopes = [study.covariates, *(marker.covariates for marker in study.markers.values())]
    for name, value in settings.items():
        require_choice(
            "covariate",
            name,
            dict.fromkeys(n for scope in scopes for n in (*scope.fixed, *scope.paths)),
        )
        if not isinstance(value, str | bool) and not is_number(value):
            raise InputError(f"'{name}' must be set to one number or level.")

    def changed(scope: Covariates) -> Covariates:
        own = {
            name: np.full(len(study), value, object if isinstance(value, str) else float)
            for name, value in settings.items()
            if name in scope.fixed or name in scope.paths
        }
        return Covariates(
            scope.fixed | own, {name: path for name, path in scope.paths.items() if name not in own}
        )

    markers = {
        name: Measurements(m.visits.where(np.arange(0)), changed(m.covariates))
        for name, m in study.markers.items()
    }
    return replace(study, markers=markers, covariates=changed(study.covariates), outcomes={})


def _by_scenario(
    design: Design,
    study: Study,
    scenarios: Scenarios,
    compute: Callable[[Design, Study], np.ndarray],
    labels: dict[str, np.ndarray],
    level: float,
) -> pd.DataFrame:
    """Each scenario, and then each one's difference from the first, draw by draw."""
    draws = {}
    for name, settings in scenarios.items():
        people = _with_values(study, settings)
        found = compute(design_for(design, people), people)
        draws[name] = found.reshape(len(found), -1)
    first, *rest = draws
    draws |= {f"{name} - {first}": draws[name] - draws[first] for name in rest}
    tables = [
        pd.DataFrame({"scenario": name, **labels, "estimate": d.mean(0), **interval(d, level)})
        for name, d in draws.items()
    ]
    return pd.concat(tables, ignore_index=True)


@compiled
def _summed_incidences(
    form: Form,
    values: Array,
    roots: Array,
    normals: Array,
    weights: Array,
    features: SubjectFeatures,
    future: Future,
) -> Array:
    def under(draw: tuple[Array, Array]) -> Array:
        subjects = subjects_given(form, draw[0], draw[1] @ normals, features)
        return incidences(form, subjects, future, with_time_alive=True) @ weights

    return jax.lax.map(under, (values, roots))


def _mean_incidences(
    design: Design, study: Study, times: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """[draw, cause and then time alive, time]. Sobol points choose both a subject and their
    random effects, and are the same in every scenario."""
    form, roots = design.form, population(design.form, values).root
    points = stats.qmc.Sobol(1 + form.effects, seed=0).random_base2(
        max(_LOG2_PEOPLE, (len(study) - 1).bit_length())
    )
    # Every subject gets a run of points, and the same total weight.
    normals = special.ndtri(points[points[:, 0].argsort(), 1:]).T
    subject = np.arange(len(points)) * len(study) // len(points)
    weights = 1 / np.bincount(subject)[subject] / len(study)
    start, horizons = np.full(_BLOCK, design.origin), np.repeat(times[:, None], _BLOCK, 1)

    def block_share(block: np.ndarray, rule: Rule, draws: slice) -> np.ndarray:
        layout = Layout(design, study.of(subject[block]), _BLOCK, dense=True)
        arrays = jax.tree.map(
            lambda x: x[0], (layout.subjects(), future_of(layout, start, horizons, rule))
        )
        with float64():
            return np.asarray(
                _summed_incidences(
                    form, values[draws], roots[draws], normals[:, block], weights[block], *arrays
                )
            )

    count, few = len(points) // _BLOCK, slice(2)
    blocks, rule = (
        np.arange(len(points)).reshape(-1, count).T,
        initial_rule(design, design.origin == 0),
    )
    units = np.array([1.0] * len(real_events(design)) + [design.end - design.origin])[:, None]
    while (
        rule.panels < _MOST_PANELS
        and (
            np.abs(block_share(blocks[0], rule.finer(), few) - block_share(blocks[0], rule, few))
            / units
        ).max()
        > _TOLERANCE / count
    ):
        rule = rule.finer()
    means = np.sum([block_share(block, rule, slice(None)) for block in blocks], axis=0)
    if not np.isfinite(means).all():
        raise InputError("The hazard is undefined for some trajectories of this population.")
    return np.asarray(means)


def survival_table(
    design: Design,
    study: Study,
    scenarios: Scenarios,
    times: np.ndarray,
    values: np.ndarray,
    level: float,
) -> pd.DataFrame:
    if times.min() < design.origin:
        raise InputError(f"Survival starts at the origin, {design.origin:g}.")

    def compute(design: Design, people: Study) -> np.ndarray:
        found = _mean_incidences(design, people, times, values)
        return np.concatenate([1 - found[:, :-1].sum(1, keepdims=True), found], 1)

    events = real_events(design)
    labels = {
        "quantity": np.repeat(
            ["survival", *["incidence"] * len(events), "restricted mean"], len(times)
        ),
        "event": np.repeat(["any", *events, "any"], len(times)),
        "time": np.tile(times, len(events) + 2),
    }
    return _by_scenario(design, study, scenarios, compute, labels, level)


def trajectory_table(
    design: Design,
    study: Study,
    scenarios: Scenarios,
    times: np.ndarray,
    values: np.ndarray,
    level: float,
) -> pd.DataFrame:
    def compute(design: Design, people: Study) -> np.ndarray:
        return np.stack(
            [
                _mean_trajectory(design, k, people, times, values)
                for k in range(len(design.markers))
            ],
            1,
        )

    labels = {
        "marker": np.repeat(list(design.spec.markers), len(times)),
        "time": np.tile(times, len(design.markers)),
    }
    return _by_scenario(design, study, scenarios, compute, labels, level)


def _mean_trajectory(
    design: Design, k: int, study: Study, times: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """[draw, time], on the response scale. Given the covariates, m(t) is one normal variable."""
    family, form = design.markers[k].family, design.form.markers[k]
    spread = covariance(design.form, values)[:, form.effects][:, :, form.effects]
    # An even grid, since a steep mean function defeats Gauss-Hermite.
    nodes = np.zeros(1) if family.spread is None else np.linspace(-9, 9, 73)
    weights = special.softmax(-(nodes**2) / 2)
    means = np.zeros((len(values), len(times)))
    for j, t in enumerate(times):
        x, z = trajectory_matrices(design, k, study, np.arange(len(study)), np.array([[t]]))
        kinds, counts = np.unique(np.vstack([x[:, 0], z[:, 0]]), axis=1, return_counts=True)
        for part in np.array_split(np.arange(len(counts)), -(-len(counts) // 200)):
            fixed, random = kinds[: len(x), part], kinds[len(x) :, part]
            sd = np.sqrt(np.einsum("jn,sjk,kn->sn", random, spread, random))
            m = values[:, form.fixed] @ fixed + sd * nodes[:, None, None]
            means[:, j] += (
                np.tensordot(weights, family.mean(m, list(values[:, form.extras].T[..., None])), 1)
                @ counts[part]
            )
    return means / len(study)
