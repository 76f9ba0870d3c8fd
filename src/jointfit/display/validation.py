"""Pictures of a validation: calibration, ROC and decision curves."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jointfit.display.figures import MODEL, MUTED, SERIES, legend, name, panels
from jointfit.errors import InputError

_WINDOW = ["event", "landmark", "horizon"]


def _windows(table: pd.DataFrame, title: str) -> tuple[Figure, Iterator[tuple[Axes, pd.DataFrame]]]:
    windows = list(table.groupby(_WINDOW, sort=False))
    figure, grid = panels(len(windows))
    for axes, ((event, landmark, horizon), _) in zip(grid, windows, strict=True):
        name(axes, f"{event}, from {landmark:g} to {horizon:g}", *title.split(" / "))
    return figure, zip(grid, (rows for _, rows in windows), strict=True)


def calibration(table: pd.DataFrame) -> Figure:
    figure, windows = _windows(table, "predicted risk / observed risk")
    for axes, rows in windows:
        predicted, observed = (
            rows[rows["metric"].str.startswith(f"{kind}, group")]
            for kind in ("predicted", "observed")
        )
        top = min(1.0, 1.1 * max(predicted["estimate"].max(), observed["upper"].max()))
        axes.plot([0, top], [0, top], color=MUTED, linewidth=0.8)
        axes.vlines(predicted["estimate"], observed["lower"], observed["upper"], color=MODEL)
        axes.plot(predicted["estimate"], observed["estimate"], "o", color=MODEL)
    return figure


def curves_of(table: pd.DataFrame) -> pd.DataFrame:
    if "curves" not in table.attrs:
        raise InputError("Give the table that validate() returned, which holds the curves.")
    return pd.DataFrame(table.attrs["curves"]).merge(table[_WINDOW].drop_duplicates())


def roc(curves: pd.DataFrame) -> Figure:
    figure, windows = _windows(curves, "1 − specificity / sensitivity")
    for axes, rows in windows:
        axes.plot([0, 1], [0, 1], color=MUTED, linewidth=0.8)
        for colour, (model, own) in zip(
            SERIES[:2], rows.groupby("model", sort=False), strict=False
        ):
            axes.plot(
                [*(1 - own["specificity"]), 0], [*own["sensitivity"], 0], color=colour, label=model
            )
        legend(axes)
    return figure


def decision(curves: pd.DataFrame) -> Figure:
    figure, windows = _windows(curves, "risk at which to treat / net benefit")
    for axes, rows in windows:
        for colour, (model, own) in zip(SERIES, rows.groupby("model", sort=False), strict=False):
            axes.plot(own["threshold"], own["net benefit"], color=colour, label=model)
        axes.axhline(0, color=MUTED, linewidth=0.8, label="treat none")
        top, last = rows["net benefit"].max(), rows.loc[rows["net benefit"] > 0, "threshold"].max()
        axes.set(xlim=(0, min(1.1 * last, 0.95)), ylim=(-0.2 * top, 1.1 * top))
        legend(axes, 2)
    return figure
