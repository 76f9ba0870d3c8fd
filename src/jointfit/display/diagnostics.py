"""Pictures of checks, association curves and sensitivity analyses."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from jointfit.data.nonparametric import kaplan_meier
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
from jointfit.posterior.curve import Curve


def predictive(table: pd.DataFrame, clock: str) -> Figure:
    """One panel for each statistic: the data in black, against the replicates' interval."""
    statistics = list(table.groupby(["submodel", "statistic"], sort=False))
    figure, grid = panels(len(statistics))
    for axes, ((submodel, statistic), rows) in zip(grid, statistics, strict=True):
        groups = list(rows.groupby("group", sort=False))
        if rows["time"].isna().all():
            y = np.arange(len(rows))
            axes.hlines(
                y,
                rows["lower"],
                rows["upper"],
                color=MODEL,
                alpha=0.35,
                linewidth=8,
                label="replicates",
            )
            axes.plot(rows["observed"], y, "o", color=DATA, label="data")
            axes.set_yticks(y, [plain(group) for group in rows["group"]])
            axes.set_ylim(len(rows) - 0.4, -0.6)
            name(axes, f"{submodel}: {statistic}")
            continue
        for k, (group, own) in enumerate(groups[len(groups) > 1 :]):
            colour = SERIES[k % len(SERIES)]
            band(axes, own, "time", "replicated", colour, label=plain(group))
            axes.plot(
                own["time"],
                own["observed"],
                "o",
                color=colour if len(groups) > 1 else DATA,
                markersize=3,
            )
        if len(groups) > 1:
            axes.legend(frameon=False, fontsize="small")
        name(axes, f"{submodel}: {statistic}", clock)
    if len(grid) > 1:
        figure.suptitle(
            "Points: the data. Bands and bars: its replicates.", fontsize="medium", color=MUTED
        )
    return figure


def residuals(
    events: pd.DataFrame, periods: pd.DataFrame, markers: pd.DataFrame, clock: str
) -> Figure:
    figure, grid = panels(
        2 * events["event"].nunique() + 2 * markers["marker"].nunique(), columns=2
    )
    axes = iter(grid)
    for event, rows in events.groupby("event", sort=False):
        total = rows["cox_snell"].to_numpy()
        at = np.linspace(0, np.quantile(total, 0.98), 100)
        survival = kaplan_meier(
            np.full(len(total), -1.0), total, rows["status"].to_numpy() == 1, at
        )[0]
        left, right = next(axes), next(axes)
        left.plot(at, np.exp(-at), color=MODEL, label="unit exponential")
        left.step(at, survival, color=DATA, where="post", label="Kaplan-Meier")
        left.legend(frameon=False, fontsize="small")
        name(left, f"{event}: Cox-Snell residuals", "residual", "survival")
        own = periods[periods["event"] == event]
        gap = (own["observed"] - own["expected"]) / np.sqrt(own["expected"])
        right.axhspan(-2, 2, color=MODEL, alpha=0.12, linewidth=0)
        right.axhline(0, color=MODEL)
        right.plot((own["start"] + own["stop"]) / 2, gap, "o", color=DATA)
        name(
            right, f"{event}: martingale residuals, by period", clock, "(observed − expected) / SD"
        )
    for marker, rows in markers.groupby("marker", sort=False):
        for x, label in (("time", clock), ("fitted", "fitted value")):
            panel = next(axes)
            panel.plot(
                rows[x],
                rows["quantile_residual"],
                ".",
                color=DATA,
                alpha=0.2,
                markersize=3,
                rasterized=True,
            )
            panel.axhline(0, color=MODEL)
            name(panel, f"{marker}: quantile residuals", label)
    return figure


def association(curve: Curve) -> Figure:
    figure, (axes,) = panels(1)
    table, (low, high) = curve.table.sort_values("value"), curve.supported
    band(axes, table, "value", "hazard_ratio")
    axes.axhline(1, color=MUTED, linewidth=0.8)
    axes.plot(curve.reference, 1, "o", color=DATA, markersize=4, label="reference")
    left, right = table["value"].min(), table["value"].max()
    outside = [(a, b) for a, b in ((left, low), (high, right)) if a < b]
    for k, span in enumerate(outside):
        axes.axvspan(*span, color=MUTED, alpha=0.15, linewidth=0, label=None if k else "few events")
    for turn in curve.turning_point.itertuples():
        if left < turn.value < right:
            axes.axvline(
                turn.value,
                color=SERIES[1],
                linestyle="--",
                label=f"{turn.kind} ({turn.lower:.3g} to {turn.upper:.3g})",
            )
    ratio_axis(axes)
    axes.legend(frameon=False, fontsize="small")
    name(axes, curve.event, curve.reading, "hazard ratio")
    return figure


def sensitivity(
    rows: pd.DataFrame, null: float, tipping: pd.DataFrame, survival: pd.DataFrame, clock: str
) -> Figure:
    groups = list(survival.groupby("group", sort=False))
    groups = groups[len(groups) > 1 :]
    figure, (axes, *rest) = panels(1 + len(groups))
    band(axes, rows, "delta", "mean", marker="o")
    axes.axhline(null, color=MUTED, linewidth=0.8)
    for delta in tipping["delta"]:
        axes.axvline(delta, color=SERIES[1], linestyle="--", label=f"tipping point {delta:.2g}")
        axes.legend(frameon=False, fontsize="small")
    name(axes, f"{rows['submodel'].iloc[0]}: {rows['term'].iloc[0]}", "δ", "coefficient")
    for own, (group, curves) in zip(rest, groups, strict=True):
        colours = colormaps["viridis"](np.linspace(0, 0.85, len(rows)))
        for colour, (delta, curve) in zip(colours, curves.groupby("delta"), strict=True):
            own.plot(curve["time"], curve["survival"], color=colour, label=f"δ = {delta:g}")
        own.set_ylim(0, 1)
        own.legend(frameon=False, fontsize="small")
        name(own, group, clock, "survival")
    return figure
