"""One offline HTML page about a fit."""

import base64
import io
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from jointfit.display.text import cell_text
from jointfit.structure.model import FrozenModel
from jointfit.terms.coding import product_text


def equations(frozen: FrozenModel) -> Iterator[tuple[str, list[str]]]:
    for marker in frozen.markers:
        name, lines = marker.name, []
        for key, predictor in marker.predictors.items():
            terms = [
                f"{symbol}{k} · {product_text(c.pieces) if key else c.name}"
                if c.pieces
                else f"{symbol}{k}"
                for symbol, columns in (("β", predictor.fixed), ("b", predictor.random))
                for k, c in enumerate(columns)
            ]
            lines.append(f"{key or name + '(t)'} = {' + '.join(terms)}")
        eta = " + ".join([f"{name}(t)", *(node.text for node in marker.spec.offsets)])
        lines.append(marker.family.equation(marker.spec.family, marker.spec.response.text, eta))
        yield (
            f"Marker {name}",
            lines + [f"{key}: {node.text}" for key, node in marker.spec.known.items()],
        )
    if frozen.effects:
        yield "Random effects", ["b ~ Normal(0, D), for each subject"]
    for hazard in frozen.hazards:
        event = hazard.spec
        terms = [
            f"γ{k + 1} · {c.name}"
            for k, c in enumerate(hazard.columns[: len(hazard.columns) - len(event.smooths)])
        ]
        strata = "".join(f", for each {node.text}" for node in event.strata)
        lines = [
            "log h(t) = "
            f"{' + '.join(['log h₀(t)', *terms, *(node.text for node in event.smooths)])}",
            f"log h₀(t) = {hazard.baseline.equation}{strata}",
            f"Records: {event.formula.partition('~')[0].strip()}",
        ]
        if event.surv.entry is not None and event.role == "event" and frozen.effects:
            lines.append(
                f"Delayed entry: H runs from {frozen.origin:.3g}, and each subject's likelihood is "
                "divided by their chance of surviving to entry."
            )
        yield (
            f"{'Censoring hazard' if event.role == 'censoring' else 'Hazard of'} {hazard.name}",
            lines,
        )


def picture(figure: Figure) -> str:
    """A data URL. A bitmap cannot carry script, whatever its labels say."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    plt.close(figure)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _cells(table: pd.DataFrame) -> dict[str, Any]:
    numeric = [values.dtype.kind in "iuf" for _, values in table.items()]
    rows = [
        list(zip(map(cell_text, table.columns, row), numeric, strict=True))
        for row in table.itertuples(index=False)
    ]
    return {"header": list(zip(table.columns, numeric, strict=True)), "rows": rows}


def render(**content: Any) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["cells"] = _cells
    return environment.from_string(
        (files("jointfit.display") / "report.html").read_text("utf-8")
    ).render(content)
