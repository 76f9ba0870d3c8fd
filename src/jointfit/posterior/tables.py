"""The posterior as tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jointfit.catalog.priors import HORSESHOE
from jointfit.design.design import Design
from jointfit.design.form import cut
from jointfit.errors import InputError
from jointfit.posterior.estimates import Estimates
from jointfit.posterior.posterior import Posterior
from jointfit.spec.model import SHARED


def interval(draws: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """The equal-tailed interval over the first axis."""
    if not 0 < level < 1:
        raise InputError(f"An interval's level lies between 0 and 1, as in 0.95; got {level}.")
    lower, upper = (np.nanquantile if np.isnan(draws).any() else np.quantile)(
        draws, [(1 - level) / 2, (1 + level) / 2], axis=0
    )
    return {"lower": lower, "upper": upper}


def in_reading_order(design: Design) -> list[int]:
    submodels = [*design.spec.markers, SHARED, *design.spec.events]
    return sorted(
        range(design.form.size), key=lambda k: submodels.index(design.parameters[k].submodel)
    )


def labels(design: Design, positions: Sequence[int]) -> dict[str, list[str]]:
    chosen = [design.parameters[k] for k in positions]
    return {"submodel": [p.submodel for p in chosen], "term": [p.term for p in chosen]}


def summary(posterior: Estimates, level: float, everything: bool) -> pd.DataFrame:
    design = posterior.design
    rows = [k for k in in_reading_order(design) if everything or design.parameters[k].shown]
    draws = posterior.pooled[:, rows]
    diagnostics = {name: values[rows] for name, values in posterior.diagnostics._asdict().items()}
    moments = {"mean": draws.mean(0), "sd": draws.std(0, ddof=1)}
    return pd.DataFrame(labels(design, rows) | moments | interval(draws, level) | diagnostics)


def hazard_ratios(posterior: Estimates, level: float) -> pd.DataFrame:
    design = posterior.design
    rows = [
        k
        for hazard in design.form.hazards
        for k in hazard.coefficients[: len(hazard.coefficients) - len(hazard.smooths)]
    ]
    draws = posterior.pooled[:, rows]
    columns = {"hazard_ratio": np.median(draws, 0)} | interval(draws, level)
    with np.errstate(over="ignore"):
        ratios = {name: np.exp(logs) for name, logs in columns.items()}
    # A covariate may act through the markers too, which its own coefficient leaves out.
    joint = {p.submodel for p in design.parameters if p.kind == "association"}
    chosen = [design.parameters[k] for k in rows]
    effects = [
        "association" if p.kind == "association" else "direct" if p.submodel in joint else "total"
        for p in chosen
    ]
    return pd.DataFrame(labels(design, rows) | ratios | {"effect": effects})


def baseline_hazard(
    posterior: Estimates, times: Sequence[float] | None, level: float, centred: bool
) -> pd.DataFrame:
    design = posterior.design
    t = (
        np.linspace(design.origin, design.end, 101)[1:]
        if times is None
        else np.array(times, float, ndmin=1)
    )
    if not ((t > design.origin) & (t <= design.end)).all():
        raise InputError(
            f"The baseline hazard is estimated after {design.origin:g} and up to {design.end:g}."
        )
    tables = []
    for hazard, form in zip(design.hazards, design.form.hazards, strict=True):
        basis = hazard.baseline.basis(hazard.constants["baseline"], t[:, None])
        centres = design.parameters[form.levels.start].centres if centred else {}
        shift = sum(centres.get(k, 0) * posterior.pooled[:, k] for k in form.coefficients)
        by_stratum = np.split(cut(posterior.pooled.T, form.levels), form.strata)
        for stratum, levels in zip(hazard.constants["strata"] or [""], by_stratum, strict=True):
            curves = np.exp(levels[0] + shift + hazard.baseline.curve(levels[1:], basis)).T
            head = {
                "event": hazard.name,
                "stratum": stratum,
                "time": t,
                "hazard": np.median(curves, 0),
            }
            tables.append(pd.DataFrame(head | interval(curves, level)))
    table = pd.concat(tables, ignore_index=True)
    return table if (table["stratum"] != "").any() else table.drop(columns="stratum")


def random_effects(posterior: Posterior) -> pd.DataFrame:
    ids, (markers, terms) = posterior.study.ids, zip(*posterior.design.effects, strict=True)
    return pd.DataFrame(
        {
            "id": np.repeat(ids, len(terms)),
            "submodel": np.tile(markers, len(ids)),
            "term": np.tile(terms, len(ids)),
            "mean": posterior.effects.mean.T.ravel(),
            "sd": posterior.effects.sd.T.ravel(),
        }
    )


def priors(design: Design) -> pd.DataFrame:
    rows = [k for k in in_reading_order(design) if design.parameters[k].prior]
    notes = []
    for p in (design.parameters[k] for k in rows):
        offsets = [
            f"{centre:+.4g} * {design.parameters[k].term}"
            for k, centre in p.centres.items()
            if centre and design.parameters[k].kind != "wiggle"
        ]
        if p.prior and p.prior.name == HORSESHOE:
            notes.append(f"{p.term} / {p.scale:.4g}")
        elif p.kind == "cor":
            notes.append("the correlation matrix")
        else:
            notes.append(" ".join([p.term, *offsets]) if p.prior_is_default else p.term)
    return pd.DataFrame(
        labels(design, rows)
        | {"prior": [str(design.parameters[k].prior) for k in rows], "applies_to": notes}
    )
