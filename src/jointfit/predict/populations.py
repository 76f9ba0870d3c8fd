"""Averages over a population with set covariates, and their contrasts.

The random effects are integrated over N(0, D), and any covariate that is not set is averaged over
a table of subjects. Sobol points choose both, and are the same in every scenario.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jointfit.arrays.compiling import compiled
from jointfit.arrays.devices import in_threads
from jointfit.arrays.features import SubjectFeatures
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array, float64, mapped
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.latent.draws import Draws
from jointfit.latent.every_draw import at_every_draw
from jointfit.latent.posterior import first_block
from jointfit.likelihood.population import Population
from jointfit.posterior.intervals import tabulated
from jointfit.predict.setup import frozen_for, time_rules
from jointfit.quadrature.effects import sobol
from jointfit.quadrature.refine import refine
from jointfit.quadrature.time import Rule
from jointfit.structure.form import Form

_PEOPLE = 256  # in a block
_DRAWS_AT_ONCE = 128
_MOST_PEOPLE = 2**16
_TOLERANCE = 3e-4


class Average(NamedTuple):
    """`function(form, population, b, features, arrays)` is [quantity, person]."""

    function: Callable[..., Array]
    arrays: Callable[[Layout, Rule], Any]
    units: np.ndarray  # [quantity]: what its tolerance is a share of
    in_time: float = _TOLERANCE
    is_costly: bool = False


@compiled
def _sums(
    static: tuple[Form, Any],
    given: Population,
    count: Array,
    normals: Array,
    weights: Array,
    *arrays: Any,
) -> Array:
    def at(own: Population) -> Array:
        return static[1](static[0], own, own.cholesky @ normals, *arrays) @ weights

    together = _PEOPLE // len(weights)  # draws, when the people are few
    groups = jax.tree.map(lambda x: x.reshape(len(x) // together, together, *x.shape[1:]), given)

    def of_group(k: Array) -> Array:
        return mapped(jnp, at, Population(*(part[k] for part in groups)))

    empty = jnp.zeros((len(groups.values), *jax.eval_shape(of_group, 0).shape))
    found = jax.lax.fori_loop(
        0, -(-count // together), lambda k, sums: sums.at[k].set(of_group(k)), empty
    )
    return found.reshape(len(given.values), -1)


def people(order: np.ndarray, effects: int, count: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Blocks of subjects, normal points and weights. With enough, each subject weighs the same."""
    rank = (2 * np.arange(count) + 1) * len(order) // (2 * count)
    weights = 1 / np.bincount(rank)[rank]
    normals = sobol(effects, count).points if effects else np.zeros((count, 0))
    for own in np.arange(count).reshape(-1, min(count, _PEOPLE)):
        yield order[rank[own]], normals[own].T, weights[own] / weights.sum()


def averages(draws: Draws, studies: Sequence[Study], average: Average) -> np.ndarray:
    """[draw, study, quantity]. The studies hold the same subjects, under different scenarios."""
    parts = [draws.by_centre(study) for study in studies]
    if all(len(own) == 1 and own[0][0] is parts[0][0][0] for own in parts):
        return _averages(parts[0][0][0], studies, average)
    found = [
        sum(_averages(kind, [study.of(members)], average) * len(members) for kind, members in own)
        for study, own in zip(studies, parts, strict=True)
    ]
    return np.asarray(np.concatenate(found, 1) / len(studies[0]))


def _averages(draws: Draws, studies: Sequence[Study], average: Average) -> np.ndarray:
    models, q = [frozen_for(draws.frozen, study) for study in studies], draws.frozen.form.effects
    order = np.argsort(studies[0].patterns(), kind="stable")

    def arrays(k: int, subjects: np.ndarray, rule: Rule) -> tuple[SubjectFeatures, Any]:
        layout = Layout.of(models[k], studies[k].of(subjects), len(subjects), dense=True)
        return first_block((layout.subjects, average.arrays(layout, rule)))

    def under(rule: Rule, _: np.ndarray) -> np.ndarray:
        (subjects, normals, weights), given = next(people(order, q, _PEOPLE)), draws.given(-1)
        with np.errstate(all="ignore"), float64():
            found = [
                average.function(
                    model.form, given, given.cholesky @ normals, *arrays(k, subjects, rule)
                )
                for k, model in enumerate(models)
            ]
            return np.asarray((np.array(found) @ weights / average.units)[..., None])

    rules = time_rules(draws.frozen, 5 if len(average.units) > 12 else 8)
    rule = rules[refine(under, rules, lambda a, b: abs(a - b).max(), average.in_time).position[0]]

    def evaluate(level: tuple[int, Rule], positions: np.ndarray, _: np.ndarray) -> np.ndarray:
        chunks = np.split(positions, range(_DRAWS_AT_ONCE, len(positions), _DRAWS_AT_ONCE))

        def work(job: tuple[int, tuple[np.ndarray, ...]]) -> np.ndarray:
            k, (subjects, *points) = job
            static, own = (
                (models[k].form, average.function),
                (*points, *arrays(k, subjects, level[1])),
            )

            def at(chunk: np.ndarray) -> Array:
                return _sums(
                    static, draws.given(np.resize(chunk, _DRAWS_AT_ONCE)), len(chunk), *own
                )

            parts = map(at, chunks) if len(jobs) > 1 else in_threads(at, chunks)
            return np.concatenate(list(parts))[: len(positions)]

        jobs = [(k, block) for block in people(order, q, level[0]) for k in range(len(studies))]
        sums = np.reshape(
            list(in_threads(work, jobs)), (-1, len(studies), len(positions), len(average.units))
        )
        found = sums.sum(0).swapaxes(0, 1) / average.units
        found[:, 1:] -= found[:, :1]  # a difference needs its own accuracy
        return np.asarray(found.reshape(len(positions), -1, 1))

    top = min(max(8192, 1 << (len(order) - 1).bit_length()), _MOST_PEOPLE)
    finest = [(n, rule) for n in (top // 2, top, 2 * top, 4 * top) if n <= _MOST_PEOPLE]
    levels = [(_PEOPLE * 4**k, rule) for k in range(4)]
    if average.is_costly:  # the first rule's error changes slowly with the parameters too
        levels = [(n, rules[0]) for n in (16, 64, 256, 1024, 4096) if n > 2 * q]
    found = at_every_draw(
        draws, evaluate, levels, 1, _TOLERANCE, finest=finest, is_costly=average.is_costly
    )
    means = found.draws.reshape(len(draws), len(studies), -1) * average.units
    if not np.isfinite(means).all():
        raise InputError("The model is undefined for some trajectories of this population.")
    means[:, 1:] += means[:, :1]
    return np.asarray(means)


def with_differences(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each scenario, and then each one's difference from the first, draw by draw."""
    first, *rest = draws
    return draws | {f"{name} - {first}": draws[name] - draws[first] for name in rest}


def by_scenario(
    names: Sequence[str], found: np.ndarray, labels: dict[str, np.ndarray], level: float | None
) -> pd.DataFrame:
    draws = with_differences(dict(zip(names, found.swapaxes(0, 1), strict=True)))
    tables = [tabulated({"scenario": name, **labels}, own, level) for name, own in draws.items()]
    return pd.concat(tables, ignore_index=True)
