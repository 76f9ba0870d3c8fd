"""What a picture takes for granted. It travels without its table's notes, so it shows them."""

from textwrap import fill

import pandas as pd
from matplotlib.figure import Figure

from jointfit.display.figures import MUTED, plain
from jointfit.predict.notes import EXTRAPOLATED

_LETTERS_AN_INCH = 15


def with_end_shaded(figure: Figure, end: float) -> Figure:
    """Shade the time after the study's last follow-up, in every panel."""
    for axes in figure.axes:
        limits = axes.get_xlim()
        axes.axvspan(end, max(limits[1], end), color=MUTED, alpha=0.15, linewidth=0)
        axes.annotate(
            " no data →",
            (max(end, limits[0]), 0.99),
            xycoords=axes.get_xaxis_transform(),
            va="top",
            fontsize="small",
            color=MUTED,
        )
        axes.set_xlim(limits)
    return figure


def with_notes_shown(figure: Figure, table: pd.DataFrame) -> Figure:
    """Print a population table's notes above its picture, where no legend lies."""
    notes = (part for note in table.get("note", pd.Series()).dropna() for part in note.split("; "))
    shown = dict.fromkeys(note for note in notes if note and not note.startswith(EXTRAPOLATED))
    if shown:
        text = fill("; ".join(shown) + ".", int(_LETTERS_AN_INCH * figure.get_figwidth()))
        figure.suptitle(plain(text), fontsize="small", color=MUTED)
    return figure
