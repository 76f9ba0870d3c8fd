"""Pictures of a fit's estimates and predictions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jointfit.display.figures import (
    DATA,
    MODEL,
    MUTED,
    SERIES,
    band,
    name,
    panels,
    plain,
    ratio_axis,
)


def forest(ratios: pd.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    figure.set_figheight(1.1 + 0.38 * len(ratios))
    y = np.arange(len(ratios))
    axes.axvline(1, color=MUTED, linewidth=0.8)
    axes.hlines(y, ratios["lower"], ratios["upper"], color=MODEL)
    axes.plot(ratios["hazard_ratio"], y, "o", color=MODEL)
    several = ratios["submodel"].nunique() > 1
    terms = [
        f"{f'{r.submodel}: ' * several}{r.term}{' (direct)' * (r.effect == 'direct')}"
        for r in ratios.itertuples()
    ]
    axes.set_yticks(y, [plain(term) for term in terms])
    axes.set_ylim(len(y) - 0.4, -0.6)
    ratio_axis(axes, "x")
    name(axes, x="hazard ratio for one unit of the term")
    return figure


def baseline(table: pd.DataFrame, clock: str) -> Figure:
    events = list(table.groupby("event", sort=False))
    figure, grid = panels(len(events))
    for axes, (event, rows) in zip(grid, events, strict=True):
        for k, (stratum, own) in enumerate(
            rows.groupby("stratum") if "stratum" in rows else [("", rows)]
        ):
            band(axes, own, "time", "hazard", SERIES[k % len(SERIES)], label=plain(stratum))
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize="small")
        ratio_axis(axes)
        resets = "clock" in rows and (rows["clock"] == "reset").all()
        name(axes, event, f"{clock} since the reset" if resets else clock, "baseline hazard")
    return figure


def traces(values: np.ndarray, names: Sequence[str]) -> Figure:
    figure, grid = panels(len(names))
    figure.set_figheight(figure.get_figheight() * 0.6)
    for axes, draws, title in zip(grid, np.moveaxis(values, -1, 0), names, strict=True):
        for k, chain in enumerate(draws):
            axes.plot(
                chain, color=SERIES[k % len(SERIES)], linewidth=0.4, alpha=0.7, rasterized=True
            )
        name(axes, title)
    figure.supxlabel("draw", fontsize="medium")
    return figure


def trajectories(measured: pd.DataFrame, fitted: pd.DataFrame, clock: str) -> Figure:
    """One panel for each subject and marker."""
    groups = list(fitted.groupby(["marker", "id"], sort=False))
    figure, grid = panels(len(groups))
    first: dict[str, Axes] = {}
    for axes, ((marker, subject), rows) in zip(grid, groups, strict=True):
        own = measured[(measured["marker"] == marker) & (measured["id"] == subject)]
        axes.sharex(grid[0])
        axes.sharey(first.setdefault(marker, axes))
        band(axes, rows, "time", "median")
        axes.plot(own["time"], own["observed"], "o", color=DATA, markersize=3.5)
        name(
            axes,
            f"{subject}: {rows['outcome'].iloc[0]}".rstrip(": "),
            clock,
            rows["column"].iloc[0],
        )
    return figure


def population(table: pd.DataFrame, by: Sequence[str], clock: str) -> Figure:
    """One panel for each quantity, with a curve for each scenario."""
    groups = list(table.groupby(list(by), sort=False))
    figure, grid = panels(len(groups))
    for axes, (keys, rows) in zip(grid, groups, strict=True):
        for k, (scenario, own) in enumerate(rows.groupby("scenario", sort=False)):
            band(axes, own, "time", "estimate", SERIES[k % len(SERIES)], label=plain(scenario))
        if rows["scenario"].nunique() > 1:
            axes.legend(frameon=False, fontsize="small")
        name(
            axes,
            ": ".join(key for key in keys if key != "any"),
            clock,
            rows["scale"].iloc[0] if "scale" in rows else "",
        )
    return figure


def calibration(table: pd.DataFrame) -> Figure:
    windows = list(table.groupby(["event", "landmark", "horizon"], sort=False))
    figure, grid = panels(len(windows))
    for axes, ((event, landmark, horizon), rows) in zip(grid, windows, strict=True):
        predicted, observed = (
            rows[rows["metric"].str.startswith(f"{kind}, group")]
            for kind in ("predicted", "observed")
        )
        top = min(1.0, 1.1 * max(predicted["estimate"].max(), observed["upper"].max()))
        axes.plot([0, top], [0, top], color=MUTED, linewidth=0.8)
        axes.vlines(predicted["estimate"], observed["lower"], observed["upper"], color=MODEL)
        axes.plot(predicted["estimate"], observed["estimate"], "o", color=MODEL)
        name(axes, f"{event}, from {landmark:g} to {horizon:g}", "predicted risk", "observed risk")
    return figure


def patient(
    measured: pd.DataFrame, forecasts: pd.DataFrame, risks: pd.DataFrame, clock: str, note: str
) -> Figure:
    """A row for each landmark: each marker's history and forecast, and then the risk."""
    markers = list(forecasts["marker"].unique())
    landmarks = list(dict.fromkeys([*forecasts["landmark"], *risks["landmark"]]))
    columns = len(markers) + bool(len(risks))
    figure, grid = panels(len(landmarks) * columns, columns)
    for row, landmark in enumerate(landmarks):
        own_axes, right = grid[row * columns : (row + 1) * columns], grid[(row + 1) * columns - 1]
        for axes, marker in zip(own_axes, markers, strict=False):
            seen = measured[(measured["marker"] == marker) & (measured["time"] <= landmark)]
            own = forecasts[(forecasts["marker"] == marker) & (forecasts["landmark"] == landmark)]
            band(axes, own, "time", "estimate")
            axes.plot(seen["time"], seen["observed"], "o", color=DATA, markersize=3.5)
            name(axes, f"{marker}, as known at {landmark:.3g}", clock, own["column"].iloc[0])
            if (
                own["lower"].min() > 0
                and own["upper"].max() > 30 * own["lower"].min()
                and own["scale"].iloc[0].startswith("log")
            ):
                ratio_axis(axes)
        for k, (event, rows) in enumerate(
            risks[risks["landmark"] == landmark].groupby("event", sort=False)
        ):
            band(right, rows, "horizon", "risk", SERIES[(k + 1) % len(SERIES)], label=plain(event))
            right.legend(frameon=False, fontsize="small", loc="upper left")
            right.set_ylim(0, 1)
            name(right, f"risk, from {landmark:.3g} on", clock)
        for axes, top in zip(own_axes, grid, strict=False):
            axes.axvline(landmark, color=MUTED, linestyle=":")
            axes.sharex(grid[0])
            axes.sharey(top)
    figure.supxlabel(note, fontsize="small", color=MUTED)
    return figure
