"""The hazard ratio against a marker's value, through all the terms that read it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jointfit.analysis.batch import Batch
from jointfit.catalog.associations import ASSOCIATIONS
from jointfit.catalog.backend import Array, float64
from jointfit.catalog.splines import truncated_cubics
from jointfit.errors import InputError, listing, require_choice, unknown
from jointfit.posterior.posterior import Posterior
from jointfit.posterior.tables import interval
from jointfit.spec.expression import (
    Association,
    associations_in,
    columns_in,
    evaluate,
    on_columns,
    reads_marker,
)
from jointfit.spec.keywords import is_number
from jointfit.spec.submodel import same_term
from jointfit.spec.syntax import Node

SUPPORT = (0.025, 0.975)
_MOST_DRAWS = 4000


@dataclass(frozen=True, repr=False)
class Curve:
    event: str
    reading: str
    reference: float
    supported: tuple[float, float]
    table: pd.DataFrame
    turning_point: pd.DataFrame


def readings_of(posterior: Posterior, k: int) -> list[Node]:
    factors = posterior.design.hazards[k].event.factors
    return list(
        {Association.of(node): node for f in factors for node in associations_in(f)}.values()
    )


def readings_over_follow_up(
    posterior: Posterior, k: int
) -> dict[Node, tuple[np.ndarray, np.ndarray]]:
    """Posterior means of each reading: at the hazard's events, and over the time at risk."""
    entry, _, upper, cause = posterior.study.records
    nodes, followed = tuple(readings_of(posterior, k)), upper > entry
    if not nodes:
        return {}
    batch = Batch(posterior.design, posterior.study, *posterior.paired(50))
    times = (
        np.where(followed, entry + share * (upper - entry), posterior.design.end)
        for share in (1 / 6, 1 / 2, 5 / 6, 1)
    )
    means = np.array([batch.read(nodes, t).mean(0) for t in times])
    return {
        node: (means[-1, j, cause == k], means[:-1, j, followed].ravel())
        for j, node in enumerate(nodes)
    }


def choose_event(posterior: Posterior, event: str | None) -> int:
    names = list(posterior.design.spec.events)
    if event is None:
        real = [k for k, hazard in enumerate(posterior.design.form.hazards) if not hazard.censoring]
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
    at_events, at_risk = readings_over_follow_up(posterior, k)[named[0]]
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

    def log_ratio(x: np.ndarray) -> np.ndarray:
        both = _log_hazard_part(posterior, k, named[0], np.append(x, reference), at)
        return np.asarray(both[:, :-1] - both[:, -1:])

    draws = log_ratio(grid)
    with np.errstate(over="ignore"):
        ratios = {
            name: np.exp(v)
            for name, v in ({"hazard_ratio": np.median(draws, 0)} | interval(draws, level)).items()
        }
    table = pd.DataFrame({"value": grid, **ratios, "supported": (grid >= low) & (grid <= high)})
    inside = np.linspace(low, high, 401)
    turn = (
        _turning_point(inside, log_ratio(inside), level)
        if high > low
        else pd.DataFrame(columns=_TURN_COLUMNS)
    )
    return Curve(
        posterior.design.hazards[k].name,
        named[0].text,
        reference,
        (float(low), float(high)),
        table,
        turn,
    )


def _log_hazard_part(
    posterior: Posterior, k: int, moving: Node, x: np.ndarray, at: Mapping[str, Any]
) -> np.ndarray:
    """The terms that involve one reading, as [draw, value]."""
    hazard, form, functions = (
        posterior.design.hazards[k],
        posterior.design.form.hazards[k],
        posterior.design.spec.functions,
    )
    draws, own, used = (
        posterior.pooled[:: -(-len(posterior.pooled) // _MOST_DRAWS)],
        Association.of(moving),
        set(),
    )

    def held(name: str) -> np.ndarray:
        key = next((key for key in at if same_term(key, name)), None)
        if key is None:
            raise InputError(
                f"The effect of {moving.text} depends on '{name}'. Give its value, as in "
                f"at={{'{name}': ...}}."
            )
        used.add(key)
        return np.array([at[key]], object if isinstance(at[key], str) else float)

    def known(node: Node) -> Array:
        if node.calls(*ASSOCIATIONS):
            return x if Association.of(node) == own else held(node.text)
        return (
            on_columns(node, held, functions)
            if columns_in(node) and not reads_marker(node)
            else None
        )

    def value(factor: Node, position: int = 0) -> np.ndarray:
        if not reads_marker(factor):
            return np.asarray(hazard.coding.code(factor, held)[position])
        with float64(), np.errstate(all="ignore"):
            return np.asarray(evaluate(factor, known, functions), float)

    def involves(factor: Node) -> bool:
        return own in map(Association.of, associations_in(factor))

    total = np.zeros((len(draws), len(x)))
    for position, column in zip(form.coefficients, hazard.columns, strict=True):
        if any(involves(piece.factor) for piece in column.pieces):
            total += draws[:, position, None] * math.prod(value(*piece) for piece in column.pieces)
    for (argument, wiggles), smooth in zip(
        form.smooths, hazard.constants["smooths"].values(), strict=True
    ):
        if involves(argument):
            total += truncated_cubics(
                value(argument),
                smooth["knots"],
                (draws[:, wiggles] @ smooth["mixing"]).T[..., None],
            )
    if unused := set(at) - used:
        raise InputError(
            f"The effect of {moving.text} does not depend on {listing(sorted(unused))}. Remove it "
            "from 'at'."
        )
    return total


_TURN_COLUMNS = ["kind", "value", "lower", "upper", "probability_of_kind", "probability_in_range"]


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
