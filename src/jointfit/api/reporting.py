"""Gathers a fit's tables and pictures into its report."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from jointfit.api.predictor import Predictor
from jointfit.api.results import AssociationCurve
from jointfit.assess.checks.run import check_fit
from jointfit.assess.predictive import predictive_table
from jointfit.catalog.splines import rounded
from jointfit.data.audit import shareable
from jointfit.data.wanted import factor_columns
from jointfit.display import diagnostics, estimates
from jointfit.display.report import equations, picture, render
from jointfit.errors import InputError
from jointfit.files import replacing, require_writable
from jointfit.likelihood.forward import RISKS, TIME_IN_STATES, Forward
from jointfit.posterior.posterior import Posterior
from jointfit.predict.curve import association_curve, readings_of
from jointfit.simulate.results import stream
from jointfit.spec.expression import columns_in, compared_texts, is_text, label

_MOST_TOTALS = 6


def _contrasts(posterior: Posterior) -> Iterator[tuple[str, list[object]]]:
    """The covariates that move a marker, each with values to compare."""
    spec, categories = posterior.frozen.spec, factor_columns(posterior.frozen.spec.expressions)
    named = {c for root in spec.expressions for _, c, _ in compared_texts(root)}
    for name, (_, covariates) in posterior.study.markers.items():
        for column in (c for factor in spec.trajectory_factors(name) for c in columns_in(factor)):
            if (values := covariates.fixed.get(column)) is None:
                continue
            levels = sorted(set(values))
            if not (is_text(values) or column in categories or len(levels) == 2):
                levels = sorted(
                    set(rounded(np.quantile(values, [0.25, 0.75]), 10 * np.ptp(values)))
                )
            if 2 <= len(levels) <= (2 if column in named else 4):
                yield column, levels


def _total_effects(fit: Predictor, posterior: Posterior) -> pd.DataFrame:
    frozen, tables = posterior.frozen, []
    horizon = rounded(np.median(posterior.study.records.upper), 10 * (frozen.end - frozen.origin))
    named = {t for root in frozen.spec.expressions for _, _, t in compared_texts(root)}
    compared = {c for root in frozen.spec.expressions for _, c, _ in compared_texts(root)}
    for column, levels in list(dict(_contrasts(posterior)).items())[
        : _MOST_TOTALS * bool(frozen.events)
    ]:
        names = [label(v) if column not in compared or v in named else "other" for v in levels]
        scenarios = {name: {column: value} for name, value in zip(names, levels, strict=True)}
        table = fit.population_survival(min(horizon, frozen.end), scenarios)
        own = table[(table["quantity"] == "incidence") & ~table["scenario"].isin(names)]
        own = own.rename(
            columns={"scenario": "contrast", "time": "by time", "estimate": "risk difference"}
        )
        tables.append(
            own.assign(contrast=f"{column}: " + own["contrast"].str.replace(" - ", " against "))
        )
    return pd.concat(tables).drop(columns="quantity") if tables else pd.DataFrame()


def _can_predict(posterior: Posterior) -> bool:
    try:
        Forward.of(posterior.frozen, RISKS, TIME_IN_STATES)
    except InputError:
        return False
    return True


def _curves(fit: Predictor, posterior: Posterior) -> tuple[list[tuple[str, str]], list[str]]:
    pictures, notes = [], []
    for k, event in enumerate(fit.model.events):
        for node in readings_of(posterior, k):
            try:
                found = association_curve(posterior, node.text, event, None, None, {}, 0.95)
            except InputError:
                notes.append(
                    f"The effect of {node.text} on {event} depends on other terms, so it has no "
                    "single curve."
                )
            else:
                curve = AssociationCurve(**vars(found), converged=fit.converged)
                pictures.append((repr(curve).partition("\n")[0], picture(curve.plot())))
    return pictures, notes


def _estimate_pictures(fit: Predictor) -> Iterator[tuple[str, str]]:
    model = fit.model
    if model.centre:
        yield (
            f"The effects of each {model.centre}, with 95% intervals.",
            picture(fit.plot.centres()),
        )
    for marker, rows in (
        fit.population_trajectory().groupby("marker", sort=False) if model.markers else ()
    ):
        figure = estimates.population(rows, ["marker"], model.time)
        yield (
            f"The {rows['statistic'].iloc[0]} of {marker}, had nobody died or left.",
            picture(figure),
        )
    for event, rows in (
        fit.baseline_hazard(centred=True).groupby("event", sort=False) if model.events else ()
    ):
        figure = estimates.baseline(rows, model.time)
        yield f"The hazard of {event} when every term is at its mean.", picture(figure)


def write_report(
    fit: Predictor,
    posterior: Posterior,
    path: str | PathLike[str],
    title: str | None,
    groups: dict[str, np.ndarray],
    patients: bool,
) -> bool:
    """Returns whether the fit converged and passed its numerical checks."""
    require_writable(path)
    if Path(path).suffix.lower() in (".pdf", ".docx"):
        raise InputError("A report is a web page: end its name in .html. A browser can print it.")
    model, record, ratios = fit.model, posterior.record, fit.hazard_ratios()
    predictive, checks = (
        predictive_table(posterior, groups, None, 0.95, stream(0)),
        check_fit(posterior),
    )
    forest = (
        [("Hazard ratios, with 95% intervals.", picture(estimates.forest(ratios)))]
        if len(ratios)
        else []
    )
    curves, notes = _curves(fit, posterior)
    over_time = predictive.dropna(subset="time").groupby(["submodel", "statistic"], sort=False)
    parts = " and ".join(", ".join(names) for names in (model.markers, model.events) if names)
    page = render(
        title=title or f"{'Joint model' if model.markers and model.events else 'Model'} of {parts}",
        trusted=fit.converged,
        verdict=fit.verdict,
        raised=list(checks[checks["verdict"].isin(["fail", "warning"])].itertuples()),
        ratios=ratios,
        totals=_total_effects(fit, posterior) if _can_predict(posterior) else pd.DataFrame(),
        diagram=[("The states, and the number of each event.", picture(fit.plot.diagram()))]
        if model.has_history
        else [],
        ratio_pictures=forest + curves,
        curve_notes=notes,
        audit=shareable(model, posterior.study, posterior.audit).sections,
        equations=list(
            equations(
                posterior.frozen,
                bool((posterior.study.records.entry > posterior.frozen.origin).any()),
            )
        ),
        has_events=bool(model.events),
        summary=fit.summary(),
        estimate_pictures=list(_estimate_pictures(fit)),
        priors=fit.priors(),
        checks=checks.drop(columns=["detail", "remedy"]),
        predictive=predictive[predictive["time"].isna()].drop(columns="time"),
        predictive_pictures=[
            (": ".join(key), picture(diagnostics.predictive(rows, model.time)))
            for key, rows in over_time
        ],
        patients=picture(fit.plot.trajectories()) if patients and model.markers else None,
        provenance={
            **record["versions"],
            **{key: record["settings"][key] for key in ("seed", "sampler", "chains")},
            "draws of each chain": posterior.values.shape[1],
            "quadrature": posterior.rule,
        },
    )
    with replacing(path, private=patients) as partial:
        partial.write_text(page, encoding="utf-8")
    return fit.converged and not (checks["verdict"] == "fail").any()
