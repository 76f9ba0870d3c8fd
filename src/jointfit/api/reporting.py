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
from jointfit.display.journal import estimates_of
from jointfit.display.labels import Labels
from jointfit.display.report import equations, picture, render
from jointfit.errors import InputError
from jointfit.files import replacing, require_writable
from jointfit.posterior.posterior import Posterior
from jointfit.predict.curve import association_curve, readings_of
from jointfit.simulate.results import stream
from jointfit.spec.expression import columns_in, compared_texts, is_text, label
from jointfit.trial.effect import RISK, reference_first

_MOST_TOTALS = 6


def _contrasts(posterior: Posterior) -> Iterator[tuple[str, list[object]]]:
    """The covariates that move a marker, each with values to compare."""
    spec, categories = posterior.frozen.spec, factor_columns(posterior.frozen.spec.expressions)
    named = {c for root in spec.expressions for _, c, _ in compared_texts(root)}
    for name, (_, covariates) in posterior.study.markers.items():
        for column in (c for factor in spec.trajectory_factors(name) for c in columns_in(factor)):
            if (values := covariates.fixed.get(column)) is None:
                continue
            levels = reference_first(posterior.frozen, column, values)
            if not (is_text(values) or column in categories or len(levels) == 2):
                levels = sorted(
                    set(rounded(np.quantile(values, [0.25, 0.75]), 10 * np.ptp(values)))
                )
            if 2 <= len(levels) <= (2 if column in named else 4):
                yield column, levels


def _total_effects(fit: Predictor, posterior: Posterior) -> tuple[pd.DataFrame, str]:
    """With the reason, if there can be none."""
    frozen, tables, labels = posterior.frozen, [], Labels(posterior.frozen.spec)
    horizon = rounded(np.median(posterior.study.records.upper), 10 * (frozen.end - frozen.origin))
    named = {t for root in frozen.spec.expressions for _, _, t in compared_texts(root)}
    compared = {c for root in frozen.spec.expressions for _, c, _ in compared_texts(root)}
    for column, levels in list(dict(_contrasts(posterior)).items())[
        : _MOST_TOTALS * bool(frozen.events)
    ]:
        names = [label(v) if column not in compared or v in named else "other" for v in levels]
        for name, value in list(zip(names, levels, strict=True))[1:]:
            try:
                found = fit.effect(column, min(horizon, frozen.end), values=(levels[0], value))
            except InputError as error:
                return pd.DataFrame(), f"No total effect can be given. {error}"
            own = found[found["quantity"] == RISK]
            head = {
                "contrast": f"{labels(column)}: {name} against {names[0]}",
                "event": own["event"].map(labels),
            }
            head |= {
                "part": own["part"],
                "by time": own["horizon"],
                "risk difference": own["estimate"],
            }
            tables.append(pd.DataFrame(head).join(own[["lower", "upper"]]))
    return pd.concat(tables) if tables else pd.DataFrame(), ""


def _curves(fit: Predictor, posterior: Posterior) -> tuple[list[tuple[str, str]], list[str]]:
    pictures, notes, labels = [], [], Labels(fit.model)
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
                curve = AssociationCurve(**vars(found), converged=fit.converged, _labels=labels)
                caption = (
                    f"Hazard ratio of {labels(event)} against {labels.term(node.text)}. The dot is "
                    "a typical subject, and few events occurred in the grey stretches."
                )
                pictures.append((caption, picture(curve.plot())))
    return pictures, notes


def _in_brief(posterior: Posterior) -> list[str]:
    study, labels = posterior.study, Labels(posterior.frozen.spec)
    length = np.median(study.records.upper - study.records.entry)
    counts = [
        f"{labels(name)}: {len(study.events_of(k).time):,}"
        for k, name in enumerate(labels.spec.events)
    ]
    lines = [f"{len(study):,} subjects were followed for a median of {labels.time(length)}."]
    lines[0] += f" Events: {'; '.join(counts)}." * bool(counts)
    for row in (rows := estimates_of(posterior, "sd", 0.95))[
        rows["is_ratio"].astype(bool)
    ].itertuples():
        if row.lower > 1 or row.upper < 1:
            direction = "higher" if row.lower > 1 else "lower"
            lines.append(
                f"{row.label}: a {direction} hazard of {row.part}, with a ratio of {row.text}."
            )
    return lines


def _survival(fit: Predictor) -> list[tuple[str, str]]:
    caption = "Survival by Kaplan-Meier (steps), and under the model with a 95% band."
    if not fit.model.events or fit.model.has_history:
        return []
    return [(caption, picture(fit.plot.survival()))]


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
        what = f"The {rows['statistic'].iloc[0]} of {Labels(model).submodel(marker)}"
        yield (
            f"{what}, in measured units, had nobody died or left.",
            picture(fit.plot.population(rows)),
        )
    if model.events:
        yield "The hazard when every term is at its mean.", picture(fit.plot.baseline())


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
    model, record, labels = fit.model, posterior.record, Labels(fit.model)
    rows = estimates_of(posterior, "sd", 0.95)
    ratios, (totals, no_totals) = (
        rows[rows["is_ratio"].astype(bool)],
        _total_effects(fit, posterior),
    )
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
    over_time = (
        labels.table(predictive)
        .dropna(subset="time")
        .groupby(["submodel", "statistic"], sort=False)
    )
    parts = " and ".join(
        ", ".join(map(labels.marker, names)) for names in (model.markers, model.events) if names
    )
    page = render(
        title=title or f"{'Joint model' if model.markers and model.events else 'Model'} of {parts}",
        trusted=fit.converged,
        verdict=fit.verdict,
        raised=list(checks[checks["verdict"].isin(["fail", "warning"])].itertuples()),
        ratios=[
            (part, pd.DataFrame({"term": own["label"], "HR (95% CrI)": own["text"]}))
            for part, own in (ratios.groupby("part", sort=False) if len(ratios) else ())
        ],
        brief=_in_brief(posterior),
        totals=totals,
        survival=_survival(fit),
        diagram=[("The states, and the number of each event.", picture(fit.plot.diagram()))]
        if model.has_history
        else [],
        ratio_pictures=forest + curves,
        curve_notes=notes + [no_totals] * bool(no_totals),
        audit=shareable(model, posterior.study, posterior.audit).sections,
        equations=list(
            equations(
                posterior.frozen,
                bool((posterior.study.records.entry > posterior.frozen.origin).any()),
            )
        ),
        has_events=bool(model.events),
        estimates=[
            (labels.submodel(name), own.drop(columns=["submodel", "mcse"]))
            for name, own in fit.summary().groupby("submodel", sort=False)
        ],
        estimate_pictures=list(_estimate_pictures(fit)),
        priors=fit.priors(),
        checks=checks.drop(columns=["detail", "remedy"]),
        predictive=predictive[predictive["time"].isna()].drop(columns="time"),
        predictive_pictures=[
            (": ".join(key), picture(diagnostics.predictive(own, labels.clock)))
            for key, own in over_time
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
