"""A population's markers over time: the mean, or the median where there is no mean.

The mean is ∫ E[y(t) | b] p(b) db, averaged over the covariates by `populations`. A nonlinear curve
such as exp(exp(g) t) can have an infinite mean, and then the median over people is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jointfit.arrays.features import SubjectFeatures, TimeFeatures
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array, namespace
from jointfit.catalog.families import FAMILIES
from jointfit.data.study import Study, just_after
from jointfit.latent.draws import Draws, evenly
from jointfit.likelihood.batch import Batch
from jointfit.likelihood.population import Population
from jointfit.likelihood.trajectory import family_parameters, linear, subjects_given, trajectory
from jointfit.predict.populations import Average, averages, by_scenario, people
from jointfit.predict.setup import frozen_for
from jointfit.quadrature.integral import integral
from jointfit.quadrature.time import Rule
from jointfit.spec.expression import Association
from jointfit.structure.form import Form

# Standard normal points. The grid is even, since a steep mean function defeats Gauss-Hermite.
_GRID = np.linspace(-9, 9, 73)
_FAR = np.arange(4, 7.1, 0.25)  # SDs of the random effects, at which a mean's tails are looked at
_HEAVY = 0.1  # of the marker's size. A tail that adds this much to a mean is taken to be endless.
# A median is not smooth in θ, so it is taken directly, at these many draws and people.
_DRAWS, _PEOPLE = 500, 2048
_DRAWS_AT_ONCE = 20


def _is_plain(form: Form, marker: str) -> bool:
    """Whether its random effects all act through one linear predictor."""
    return not any(p.key[0] == marker and p.key[1] and p.effects for p in form.predictors)


def without_a_mean(draws: Draws, study: Study, time: float) -> list[str]:
    """The markers whose mean rests on the far tails. That of exp(exp(g) t) is infinite."""
    if not (names := [m for m in study.markers if not _is_plain(draws.frozen.form, m)]):
        return []
    own, members = draws.by_centre(study)[0]
    given, frozen = own.given(-1), frozen_for(own.frozen, study)
    axes = np.hstack([given.cholesky, -given.cholesky])
    b = (axes[..., None] * np.append(0, _FAR)).reshape(len(axes), -1)
    batch = Batch(frozen, study.of(members[:1].repeat(b.shape[1])), given.values[None], b[None])
    found = batch.read([Association("expected", name) for name in names], np.full((1, 1), time))
    found = found.reshape(len(names), -1, len(_FAR) + 1)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(abs(found[..., 1:] - found[..., :1]), posinf=0)
    sizes = np.maximum([frozen.marker(name).response_size for name in names], abs(found[:, 0, 0]))
    heavy = (gaps * np.exp(-(_FAR**2) / 2)).max((1, 2)) > _HEAVY * sizes
    return [name for name, is_heavy in zip(names, heavy, strict=True) if is_heavy]


@dataclass(frozen=True)
class _Means:
    markers: tuple[str, ...]

    def __call__(
        self, form: Form, given: Population, b: Array, features: SubjectFeatures, at: TimeFeatures
    ) -> Array:
        found = [_mean(form, name, given, b, features, at) for name in self.markers]
        return namespace(given.values).concatenate([m + 0 * at.leaves[0] + 0 * b[0] for m in found])


def _mean(
    form: Form, name: str, given: Population, b: Array, features: SubjectFeatures, at: TimeFeatures
) -> Array:
    """Given the covariates, a linear m(t) is one normal variable, and needs no Sobol points."""
    xp, marker, reading = namespace(given.values), form.marker(name), Association("expected", name)
    family, parts = FAMILIES[marker.family], at.readings[reading]
    if not _is_plain(form, name):
        return trajectory(form, subjects_given(form, given.values, b, features), reading, parts)

    def at_effects(effects: Array) -> tuple[Array, Sequence[Array]]:
        subjects = subjects_given(form, given.values, effects, features)
        return family_parameters(form, marker, given.values, linear(subjects, name, parts))

    m, extras = at_effects(0 * b[:, :1])
    if not (family.link.name or family.own_mean):
        return m
    sd = xp.sqrt(sum((at_effects(axis[:, None])[0] - m) ** 2 for axis in given.cholesky.T))
    means = family.mean(m + sd * _GRID[:, None, None], extras)
    return integral(-(_GRID[:, None] ** 2) / 2, means).mean


def _medians(draws: Draws, study: Study, names: list[str], times: np.ndarray) -> np.ndarray:
    """[draw, marker and time]."""
    readings, t = [Association("expected", name) for name in names], just_after(times)[:, None]
    order, kinds = np.argsort(study.patterns(), kind="stable"), []
    for own, members in draws.by_centre(study):
        blocks = zip(*people(order, own.frozen.form.effects, _PEOPLE), strict=True)
        subjects, normals, _ = (np.concatenate(parts, -1) for parts in blocks)
        among = np.isin(subjects, members)
        kinds.append((own, study.of(subjects[among]), normals[:, among]))
    found = []
    for some in np.array_split(
        chosen := evenly(_DRAWS, len(draws)), -(-len(chosen) // _DRAWS_AT_ONCE)
    ):
        values = [
            Batch(
                frozen_for(own.frozen, study),
                who,
                own.given(some).values,
                own.given(some).cholesky @ normals,
                calls=_DRAWS // _DRAWS_AT_ONCE,
            ).read(readings, t)
            for own, who, normals in kinds
            if len(who)
        ]
        found.append(np.median(np.concatenate(values, -1), -1).reshape(len(some), -1))
    return np.concatenate(found)


def trajectory_table(
    draws: Draws, studies: dict[str, Study], times: np.ndarray, level: float | None
) -> pd.DataFrame:
    frozen, tables = draws.frozen, []
    heavy = {m for study in studies.values() for m in without_a_mean(draws, study, times.max())}
    for statistic in ("mean", "median"):
        names = [name for name in frozen.spec.markers if (name in heavy) == (statistic == "median")]
        if not names:
            continue

        def arrays(layout: Layout, rule: Rule, names: list[str] = names) -> TimeFeatures:
            readings = [Association("expected", name) for name in names]
            found = layout.at(just_after(times)[:, None], (), readings)
            return found._replace(leaves=(times[None, :, None],))

        if statistic == "mean":
            sizes = np.repeat([frozen.marker(name).response_size for name in names], len(times))
            found = averages(draws, [*studies.values()], Average(_Means((*names,)), arrays, sizes))
        else:
            found = np.stack([_medians(draws, own, names, times) for own in studies.values()], 1)
        labels = {"marker": np.repeat(names, len(times)), "time": np.tile(times, len(names))}
        table = by_scenario(list(studies), found, labels, level)
        scales = table["marker"].map({m.name: m.spec.response.text for m in frozen.markers})
        tables.append(table.assign(scale=scales, statistic=statistic))
    return pd.concat(tables, ignore_index=True)
