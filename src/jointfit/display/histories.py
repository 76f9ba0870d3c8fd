"""Pictures of states, counts and centres."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jointfit.display.figures import DATA, MODEL, MUTED, SERIES, band, name, panels, plain, smooth
from jointfit.errors import InputError
from jointfit.spec.model import ModelSpec
from jointfit.spec.states import ANY, STAYS

_MOST_PANELS = 24
_MOST_NAMED = 40  # centres
_MARGIN = np.array([0.45, 0.3])


def _by_whom(table: pd.DataFrame) -> tuple[str, list[tuple[object, pd.DataFrame]]]:
    """The column of times, and the rows of each subject or scenario."""
    who, when = ("id", "horizon") if "id" in table else ("scenario", "time")
    groups = [
        (key, rows.sort_values(when, kind="stable")) for key, rows in table.groupby(who, sort=False)
    ]
    if len(groups) > _MOST_PANELS or table[when].nunique() < 2:
        raise InputError(
            f"Give a table of up to {_MOST_PANELS} subjects or scenarios, at several times."
        )
    return when, list(groups)


def stacked_states(table: pd.DataFrame, clock: str) -> Figure:
    if "quantity" in table:  # a difference is no stack
        table = table[table["quantity"] == "probability"]
        table = table[table.groupby("scenario")["estimate"].transform("sum") > 0.5]
    when, groups = _by_whom(table)
    figure, grid = panels(len(groups))
    states = list(table["state"].unique())
    for axes, (who, rows) in zip(grid, groups, strict=True):
        shares = rows.pivot_table("estimate", when, "state")[states]
        colours = [SERIES[k % len(SERIES)] for k in range(len(states))]
        areas = axes.stackplot(shares.index, shares.to_numpy().T, colors=colours, edgecolor="white")
        axes.set(xlim=(shares.index[0], shares.index[-1]), ylim=(0, 1))
        name(axes, who, clock, "probability")
    figure.legend(areas, map(plain, states), loc="outside lower center", ncols=4, frameon=False)
    return figure


def counts(table: pd.DataFrame, clock: str) -> Figure:
    when, _ = _by_whom(table)
    events = list(table.groupby("event", sort=False))
    figure, grid = panels(len(events))
    for axes, (event, rows) in zip(grid, events, strict=True):
        for k, (who, own) in enumerate(_by_whom(rows)[1]):
            band(
                axes,
                smooth(own, when, "estimate"),
                when,
                "estimate",
                SERIES[k % len(SERIES)],
                label=plain(who),
            )
        name(axes, event, clock, "expected number")
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def centres(table: pd.DataFrame, column: str) -> Figure:
    """One panel for each effect, with the centres in order of its size."""
    effects = list(table.groupby(["submodel", "term"], sort=False))
    figure, grid = panels(len(effects))
    for axes, (key, rows) in zip(grid, effects, strict=True):
        rows, y, named = rows.sort_values("mean"), np.arange(len(rows)), len(rows) <= _MOST_NAMED
        axes.hlines(
            y, rows["lower"], rows["upper"], color=MODEL, alpha=0.5, linewidth=1.5 if named else 0.4
        )
        axes.plot(rows["mean"], y, "o", color=MODEL, markersize=4 if named else 1)
        axes.axvline(0, color=MUTED, linewidth=0.8)
        if named:
            axes.set_yticks(y, map(plain, rows["centre"]), fontsize="small")
            figure.set_figheight(
                max(figure.get_figheight(), (1 + 0.17 * len(y)) * -(-len(grid) // 2))
            )
        name(
            axes,
            ": ".join(key),
            "difference from the average",
            "" if named else f"{column}, by rank",
        )
    return figure


def state_diagram(spec: ModelSpec, events: Mapping[str, int]) -> Figure:
    """States on an ellipse, and an arrow for each hazard with its number of events."""
    states, (figure, (axes,)) = spec.states, panels(1)
    angles = np.pi - 2 * np.pi * np.arange(len(states.names)) / len(states.names)
    places = np.stack([np.cos(angles), np.sin(angles)], 1)
    texts: dict[tuple[int, int], list[str]] = {}
    for event, source, target in zip(spec.events, states.sources, states.targets, strict=True):
        for own in states.transient if source == ANY else [source]:
            texts.setdefault((own, own if target == STAYS else target), []).append(
                f"{event} ({events[event]:,})"
            )
    boxes = [
        axes.text(
            place[0],
            place[1],
            plain("\n".join([state, *(f"↻ {text}" for text in texts.pop((k, k), []))])),
            ha="center",
            va="center",
            bbox={
                "boxstyle": "round,pad=0.6",
                "ec": DATA,
                "fc": "#e3eef8" if k in states.transient else "#eeeeee",
            },
        ).get_bbox_patch()
        for k, (state, place) in enumerate(zip(states.names, places, strict=True))
    ]
    for (source, target), lines in texts.items():
        start, end = places[source], places[target]
        bend = 0.25 * ((target, source) in texts)
        style = {"arrowstyle": "-|>", "color": DATA, "connectionstyle": f"arc3,rad={bend}"}
        ends = {"patchA": boxes[source], "patchB": boxes[target], "shrinkA": 4, "shrinkB": 4}
        axes.annotate("", end, start, arrowprops=style | ends, zorder=4)
        middle = 0.55 * start + 0.45 * end + bend / 2 * (end - start)[::-1] * [1, -1]
        backing = {"fc": "white", "ec": "none", "pad": 1}
        axes.text(
            middle[0],
            middle[1],
            plain("\n".join(lines)),
            ha="center",
            va="center",
            fontsize="small",
            bbox=backing,
            zorder=5,
        )
    low, high = places.min(0) - _MARGIN, places.max(0) + _MARGIN
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.set_axis_off()
    figure.set_figheight(1.7 * (high[1] - low[1]) + 0.5)
    return figure
