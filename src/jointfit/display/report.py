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

from jointfit.design.design import Design
from jointfit.display.text import cell_text

_LINKS = {
    "bernoulli": "logit",
    "binomial": "logit",
    "beta": "logit",
    "poisson": "log",
    "negative_binomial": "log",
    "gamma": "log",
}
_BASELINES = {
    "pspline": "a penalised spline",
    "weibull": "log(shape) + (shape − 1) log t",
    "piecewise": "a step function of time",
    "exponential": "0",
}


def equations(design: Design) -> Iterator[tuple[str, list[str]]]:
    for marker in design.markers:
        name, response, family = marker.name, marker.marker.response.text, marker.marker.family
        terms = [f"β{k} · {c.name}" if c.pieces else f"β{k}" for k, c in enumerate(marker.fixed)]
        terms += [f"b{k} · {c.name}" if c.pieces else f"b{k}" for k, c in enumerate(marker.random)]
        predictor = " + ".join([f"{name}(t)", *(node.text for node in marker.marker.offsets)])
        if marker.family.ordered:
            measurement = f"logit P({response} ≤ k) = cutpoint k − ({predictor})"
        else:
            mean = f"{_LINKS[family]}(mean)" if family in _LINKS else "mean"
            measurement = f"{response} ~ {family}, with {mean} = {predictor}"
        more = [f"{key}: {node.text}" for key, node in marker.marker.known.items()]
        more += [f"log sigma {marker.marker.sigma}"] * bool(marker.scale)
        yield f"Marker {name}", [f"{name}(t) = {' + '.join(terms)}", measurement, *more]
    yield "Random effects", ["b ~ Normal(0, D), for each subject"]
    for hazard in design.hazards:
        event = hazard.event
        terms = [
            f"γ{k + 1} · {c.name}"
            for k, c in enumerate(hazard.columns[: len(hazard.columns) - len(event.smooths)])
        ]
        strata = "".join(f", for each {node.text}" for node in event.strata)
        lines = [
            "log h(t) = "
            f"{' + '.join(['log h₀(t)', *terms, *(node.text for node in event.smooths)])}",
            f"log h₀(t) = Intercept + {_BASELINES[event.baseline]}{strata}".removesuffix(" + 0"),
            f"Records: {event.formula.partition('~')[0].strip()}",
        ]
        if event.surv.entry is not None and event.role == "event":
            lines.append(
                f"Delayed entry: H runs from {design.origin:.3g}, and each subject's likelihood is "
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
