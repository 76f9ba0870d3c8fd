"""The hazard ratio against a marker's value, through all the terms that read it."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from jointfit.arrays.compiling import compiled
from jointfit.arrays.features import Features, SubjectFeatures, TimeFeatures
from jointfit.catalog.associations import PARAMETER
from jointfit.catalog.backend import Array
from jointfit.data.episodes import observed_episodes
from jointfit.errors import InputError, listing, require_choice, unknown
from jointfit.likelihood.batch import Batch
from jointfit.likelihood.hazard import log_hazards
from jointfit.likelihood.trajectory import subjects_given
from jointfit.posterior.curve import Curve
from jointfit.posterior.intervals import interval, ratio_table, ratios, require_room
from jointfit.posterior.posterior import Posterior
from jointfit.predict.scenarios import with_values
from jointfit.spec.expression import (
    Association,
    associations_in,
    columns_in,
)
from jointfit.spec.keywords import is_number
from jointfit.spec.submodel import same_term
from jointfit.spec.syntax import Node
from jointfit.structure.form import Form
from jointfit.structure.model import FrozenModel

SUPPORT = (0.025, 0.975)
_TURN_COLUMNS = ["kind", "value", "lower", "upper", "probability_of_kind", "probability_in_range"]
_RESULT_COLUMNS = {*_TURN_COLUMNS, "hazard_ratio", "supported", "mcse", "draw"}


def readings_of(posterior: Posterior, k: int) -> list[Node]:
    return list(_readings(posterior.frozen, posterior.frozen.hazards[k].spec.factors).values())


def _readings(frozen: FrozenModel, factors: Sequence[Node]) -> dict[Association, Node]:
    """Without the hazards' own unknowns, which differ from draw to draw but not by subject."""
    found = {Association.of(node): node for f in factors for node in associations_in(f)}
    return {
        a: n for a, n in found.items() if a.kind != PARAMETER or a.marker in frozen.spec.markers
    }


def readings_over_follow_up(
    posterior: Posterior, k: int
) -> dict[Node, tuple[np.ndarray, np.ndarray]]:
    """Posterior means of each reading: at the hazard's events, and over the time at risk."""
    spec, nodes = posterior.frozen.spec, tuple(readings_of(posterior, k))
    if not nodes:
        return {}
    (subject, entry, upper), has_event = observed_episodes(
        spec, posterior.study, list(spec.events)[k]
    )
    followed, (values, b) = upper > entry, posterior.paired(50 if len(entry) < 5000 else 10)
    batch = Batch(posterior.frozen, posterior.study.of(subject), values, b[..., subject])
    shares = np.array([1 / 6, 1 / 2, 5 / 6, 1])[:, None]
    times = np.where(followed, entry + shares * (upper - entry), posterior.frozen.end)
    means = batch.read([Association.of(node) for node in nodes], times).mean(0).swapaxes(0, 1)
    return {
        node: (means[-1, j, has_event], means[:-1, j, followed].ravel())
        for j, node in enumerate(nodes)
    }


def choose_event(posterior: Posterior, event: str | None) -> int:
    posterior.frozen.spec.require("events", "This")
    names = list(posterior.frozen.spec.events)
    if event is None:
        real = [k for k, hazard in enumerate(posterior.frozen.form.hazards) if not hazard.censoring]
        if len(real) > 1:
            raise InputError(f"Say which event: {listing(names)}.")
        return real[0]
    require_choice("event", event, names)
    return names.index(event)


def association_curve(
    posterior: Posterior,
    reading: str | None,
    event: str | None,
    reference: float | None,
    values: Array | None,
    at: Mapping[str, Any],
    level: float,
    keep_draws: bool = False,
) -> Curve:
    k = choose_event(posterior, event)
    nodes = readings_of(posterior, k)
    named = [
        n
        for n in nodes
        if reading is None or any(same_term(n.text, r) for r in (reading, f"value({reading})"))
    ]
    if len(named) != 1:
        if reading is not None:
            raise unknown("association", reading, [node.text for node in nodes])
        raise InputError(
            "Say which association to draw. The hazard has: "
            f"{listing(n.text for n in nodes) or 'none'}."
        )
    ranges = readings_over_follow_up(posterior, k)
    at_events, at_risk = ranges[named[0]]
    low, high = np.quantile(at_events, SUPPORT)
    if reference is None:
        reference = float(np.median(at_risk))
    wide = np.quantile(np.append(at_risk, at_events), [0.005, 0.995])
    grid = (
        np.linspace(min(wide[0], low), max(wide[1], high), 101)
        if values is None
        else np.array(values, float, ndmin=1)
    )
    if not is_number(reference) or not np.isfinite(grid).all():
        raise InputError("The reference and the values must be finite numbers.")

    inside = np.linspace(low, high, 401)
    held = {Association.of(node): np.median(own[1]) for node, own in ranges.items()}
    supported = (grid >= low) & (grid <= high)
    tables, turns = [], []
    for setting, head in (settings := _settings(at)):
        logs = _log_hazards(posterior, k, named[0], np.r_[reference, grid, inside], held, setting)
        draws, within = np.split(logs[:, 1:] - logs[:, :1], [len(grid)], 1)
        if keep_draws:
            require_room(draws.size * len(settings))
            tables.append(ratio_table(head | {"value": grid}, draws, None, "hazard_ratio"))
        else:
            columns = ratios(draws, level, "hazard_ratio")
            columns |= {"supported": supported, "mcse": columns.pop("mcse")}
            tables.append(pd.DataFrame(head | {"value": grid} | columns))
        turn = (
            _turning_point(inside, within, level)
            if high > low
            else pd.DataFrame(columns=_TURN_COLUMNS)
        )
        turns.append(turn.assign(**head)[[*head, *_TURN_COLUMNS]])
    return Curve(
        posterior.frozen.hazards[k].name,
        named[0].text,
        reference,
        (float(low), float(high)),
        pd.concat(tables, ignore_index=True),
        pd.concat([turn for turn in turns if len(turn)] or turns[:1], ignore_index=True),
        tuple(head),
    )


def _settings(at: Mapping[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each combination of the values in `at`, and the columns that name it in a table."""
    if not isinstance(at, Mapping) or not all(isinstance(key, str) for key in at):
        raise InputError("'at' gives values by name, as in at={'treated': [0, 1]}.")
    choices, columns = {}, {}
    for key, given in at.items():
        if is_list_like(given):
            columns[key] = f"at {key}" if key in _RESULT_COLUMNS else key
        values = list(given) if is_list_like(given) else [given]
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        is_sound = all(isinstance(value, str | bool) or is_number(value) for value in values)
        if not values or not is_sound or isinstance(given, Mapping):
            raise InputError(f"In 'at', give '{key}' a number or a level, or a list of them.")
        choices[key] = list(dict.fromkeys(values))
    settings = (dict(zip(at, chosen, strict=True)) for chosen in product(*choices.values()))
    return [
        (setting, {column: setting[key] for key, column in columns.items()}) for setting in settings
    ]


@compiled
def _at_readings(
    form: Form, values: Array, features: SubjectFeatures, at: TimeFeatures, readings: Any
) -> Array:
    def one(own: Array) -> Array:
        subjects = subjects_given(form, own, jnp.zeros((form.effects, 1)), features)
        (log_hazard,) = log_hazards(form, subjects, at, forced=readings).values()
        return log_hazard[:, 0]

    return jax.vmap(one)(values)


def _log_hazards(
    posterior: Posterior,
    k: int,
    moving: Node,
    x: np.ndarray,
    held: dict[Association, float],
    at: Mapping[str, Any],
) -> np.ndarray:
    """[draw, value], for any one subject: whatever does not interact with the reading cancels."""
    frozen, hazard, own = posterior.frozen, posterior.frozen.hazards[k], Association.of(moving)
    terms = [[piece.factor for piece in column.pieces] for column in hazard.columns]
    terms += [[term] for term in hazard.spec.shared_terms]
    factors = [
        f
        for term in terms
        if any(own in map(Association.of, associations_in(f)) for f in term)
        for f in term
    ]
    readings = _readings(frozen, factors)
    others = {node.text: reading for reading, node in readings.items() if reading != own}
    every = (Association.of(node) for f in factors for node in associations_in(f))
    for unknown_one in [reading for reading in every if reading not in readings]:
        factors += frozen.spec.events[unknown_one.marker].predictors[unknown_one.effect].factors
    given: dict[str, Any] = {}
    names = [*others, *(name for factor in factors for name in columns_in(factor))]
    for key, value in at.items():
        if not (same := [name for name in names if same_term(name.casefold(), key.casefold())]):
            raise InputError(
                f"The effect of {moving.text} does not depend on {key}. Remove it from 'at'."
                + f" It depends on {listing(dict.fromkeys(names))}." * bool(names)
            )
        given |= dict.fromkeys(same, value)
    if missing := [name for name in names if name not in given]:
        raise InputError(
            f"The effect of {moving.text} depends on '{missing[0]}'. Give its value, as in "
            f"at={{'{missing[0]}': ...}}."
        )
    for name in (*others, frozen.spec.time):
        if name in given and not is_number(given[name]):
            raise InputError(f"In 'at', '{name}' takes numbers; got {given[name]!r}.")
    held = held | {reading: given.pop(text) for text, reading in others.items()}
    t, subject = np.full((1, 1), float(given.pop(frozen.spec.time, frozen.end))), np.arange(1)
    features = Features(frozen, with_values(frozen, posterior.study.of(subject), given))
    forced = {reading: value + 0 * x[:, None] for reading, value in held.items()} | {
        own: x[:, None]
    }
    at_time = features.at(subject, t, [hazard.name])
    return np.asarray(
        _at_readings(frozen.form, posterior.pooled, features.of(subject), at_time, forced)
    )


def _turning_point(x: np.ndarray, curves: np.ndarray, level: float) -> pd.DataFrame:
    """A parabola's vertex, wherever it lies; for other curves, an extreme inside the range."""
    u = np.linspace(-1, 1, len(x))
    if not np.isfinite(curves).all():
        return pd.DataFrame(columns=_TURN_COLUMNS)
    bend, slope, level_at_centre = np.polyfit(u, curves.T, 2)
    size = np.abs(curves).max()
    is_parabola = (
        np.abs(np.outer(bend, u**2) + np.outer(slope, u) + level_at_centre[:, None] - curves).max()
        < 1e-9 * size
    )
    if is_parabola and np.abs(bend).max() > 1e-9 * size:
        points = x.mean() - slope / (2 * bend) * (x[-1] - x[0]) / 2
        kind = "minimum" if np.median(bend) > 0 else "maximum"
        of_kind = (bend > 0) == (kind == "minimum")
        chances = [of_kind.mean(), np.mean((points > x[0]) & (points < x[-1]) & of_kind)]
        if chances[0] < (1 + level) / 2:
            # The curvature's interval holds 0, so the vertex's is unbounded (Fieller 1954).
            return pd.DataFrame([[kind, np.nan, -np.inf, np.inf, *chances]], columns=_TURN_COLUMNS)
    else:
        found = {}
        for name, signed in (("minimum", curves), ("maximum", -curves)):
            interior = signed.min(1) < np.minimum(signed[:, 0], signed[:, -1]) - 1e-9 * size
            found[name] = x[signed.argmin(1)[interior]]
        kind = max(found, key=lambda name: len(found[name]))
        points, chances = found[kind], [len(found[kind]) / len(curves)] * 2
        if chances[0] < 0.05:
            return pd.DataFrame(columns=_TURN_COLUMNS)
    return pd.DataFrame(
        [[kind, np.median(points), *interval(points, level).values(), *chances]],
        columns=_TURN_COLUMNS,
    )
