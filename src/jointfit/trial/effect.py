"""A covariate's total effect, and its natural direct and indirect parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jointfit.data.profile import spellings
from jointfit.data.study import Study
from jointfit.errors import InputError, listing, unknown
from jointfit.latent.draws import Draws
from jointfit.posterior.intervals import each_draw, interval, mcse
from jointfit.predict.scenarios import scenario_studies
from jointfit.predict.survival import survival_draws
from jointfit.spec.expression import columns_in, compared_texts, is_text, label, reads_marker
from jointfit.structure.model import FrozenModel

RISK, RESTRICTED_MEAN, HAZARD_RATIO = "risk", "restricted mean", "hazard ratio"
MEDIATED = "proportion mediated"


def reference_first(frozen: FrozenModel, column: str, values: np.ndarray) -> list[Any]:
    """A column's values in order, but first the one that the model's formulas compare others to."""
    found = pd.unique(values[~pd.isna(values)]).tolist()
    found.sort(key=str.casefold if is_text(values) else None)
    for part in frozen.submodels:
        for factor in (f for own in part.predictors.values() for f in own.spec.factors):
            if columns_in(factor) != [column] or reads_marker(factor):
                continue
            if levels := part.coding.states.get(factor.key, {}).get("levels"):
                if levels[0] in map(label, found):
                    return sorted(found, key=lambda value: label(value) != levels[0])
            elif is_text(values) and any(compared_texts(factor)):  # as in I(arm == 'drug')
                marked = part.coding.evaluate(factor, lambda _: np.array(found, object))
                return [found[k] for k in np.argsort(marked != 0, kind="stable")]
    return found


class Contrast(NamedTuple):
    column: str
    reference: Any
    compared: Any

    @classmethod
    def of(
        cls, frozen: FrozenModel, study: Study, name: str, values: Sequence[Any] | None
    ) -> "Contrast":
        """By default, of a column's two values, with the model's own reference first."""
        columns = {column: own for scope in study.scopes for column, own in scope.fixed.items()}
        for scope in study.scopes:
            columns |= {column: path.columns[column] for column, path in scope.paths.items()}
        if not (same := spellings(name, columns, frozen.constants.profile["distinct"])):
            raise unknown("covariate", name, columns)
        if values is None:
            own = columns[same[0]]
            values = reference_first(frozen, same[0], own)
            if len(values) != 2:
                raise InputError(
                    f"'{name}' has the value(s) {listing(map(label, values))}. Say which two to "
                    "compare, the reference first, as 'values'."
                )
        if isinstance(values, str) or len(values) != 2 or values[0] == values[1]:
            raise InputError("'values' holds two different values: the reference, and the other.")
        return cls(same[0], *values)

    def studies(
        self,
        frozen: FrozenModel,
        study: Study,
        scenario: Mapping[str, Any],
        confirmed: Sequence[str],
    ) -> list[Study]:
        """The two arms, with the `scenario`'s covariates set in both."""
        if spellings(self.column, scenario):
            raise InputError(f"'{self.column}' is the treatment: give it 'values', not a scenario.")
        scenarios = {str(k): {**scenario, self.column: value} for k, value in enumerate(self[1:])}
        return list(scenario_studies(frozen, study, scenarios, confirmed).values())

    def moved_markers(self, frozen: FrozenModel) -> list[str]:
        return [
            name
            for name in frozen.spec.markers
            if spellings(
                self.column,
                (c for f in frozen.spec.trajectory_factors(name) for c in columns_in(f)),
            )
        ]

    def __str__(self) -> str:
        return f"{self.column}: {label(self.compared)} against {label(self.reference)}"


def _parts(
    draws: Draws, contrast: Contrast, arms: list[Study], times: np.ndarray
) -> tuple[np.ndarray, dict[str, tuple[int, int]]]:
    """Worlds in which the hazards have been switched, and then one marker after another. Each
    part is a step from one to another."""
    (old, new), moved = arms, contrast.moved_markers(draws.frozen)
    worlds = [old] + [
        replace(new, markers=new.markers | {name: old.markers[name] for name in moved[k:]})
        for k in range(len(moved) + 1)
    ]
    steps = {"total": (0, -1), "direct": (0, 1), "indirect": (1, -1)}
    steps |= {f"through {m}": (k, k + 1) for k, m in enumerate(moved, 1) if len(moved) > 1}
    return survival_draws(draws, {str(k): own for k, own in enumerate(worlds)}, times), steps


def _mediated(indirect: np.ndarray, total: np.ndarray, level: float) -> tuple[np.ndarray, str]:
    def sign(draws: np.ndarray) -> int:
        lower, upper = interval(draws, level).values()
        return int(lower > 0) - int(upper < 0)

    if not sign(total):
        return np.nan * total, "It means nothing, since the total's interval includes 0."
    if sign(indirect) * sign(total - indirect) < 0:
        return np.nan * total, "It means nothing, since the two parts have opposite signs."
    return indirect / total, ""


def effect_table(
    draws: Draws,
    contrast: Contrast,
    arms: list[Study],
    times: np.ndarray,
    level: float,
    keep_draws: bool = False,
) -> pd.DataFrame:
    if times.min() <= draws.frozen.origin:
        raise InputError(f"A horizon is after the origin, {draws.frozen.origin:g}.")
    (found, steps), rows = _parts(draws, contrast, arms, times), []
    logs = np.log(-np.log1p(-np.clip(found[:, :, :-1], 1e-12, 1 - 1e-12)))
    quantities = [(RISK, event, found[:, :, k]) for k, event in enumerate(draws.frozen.events)]
    if draws.frozen.spec.states.ended(np.arange(len(draws.frozen.hazards))).any():
        quantities.append((RESTRICTED_MEAN, "any", found[:, :, -1]))
    quantities += [
        (HAZARD_RATIO, name, logs[:, :, k]) for k, name in enumerate(draws.frozen.events)
    ]
    for quantity, event, own in quantities:
        for k, time in enumerate(times):
            parts = {part: own[:, b, k] - own[:, a, k] for part, (a, b) in steps.items()}
            rows += [(quantity, part, time, event, change, "") for part, change in parts.items()]
            if quantity == RISK:
                share = _mediated(parts["indirect"], parts["total"], level)
                rows.append((MEDIATED, "indirect", time, event, *share))
    rows.sort(key=lambda row: row[0] == MEDIATED)
    table = pd.DataFrame(rows, columns=["quantity", "part", "horizon", "event", "draws", "note"])
    changes, is_ratio = (
        np.array(list(table.pop("draws"))).T,
        (table["quantity"] == HAZARD_RATIO).to_numpy(),
    )
    shown = np.where(is_ratio, np.exp(np.where(is_ratio, changes, 0)), changes)
    if keep_draws:
        return each_draw(dict(table.drop(columns="note").items()), shown)
    known, by_median = np.nan_to_num(shown), is_ratio | (table["quantity"] == MEDIATED)
    numbers = {
        "estimate": np.where(by_median, np.median(known, 0), known.mean(0)),
        **interval(known, level),
        "p_positive": np.mean(changes > 0, 0),
        "mcse": mcse(np.clip(known, *np.quantile(known, [0.001, 0.999], 0))),
    }
    body = pd.DataFrame({name: own + 0 * shown[0] for name, own in numbers.items()})
    return pd.concat([table.iloc[:, :3], body, table.iloc[:, 3:]], axis=1).assign(
        contrast=str(contrast)
    )
