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
from jointfit.data.audit import shareable
from jointfit.display import diagnostics, estimates
from jointfit.display.journal import estimates_of
from jointfit.display.labels import Labels
from jointfit.display.report import Picture, equations, picture, render
from jointfit.display.text import decimals
from jointfit.errors import InputError
from jointfit.files import replacing, require_writable
from jointfit.posterior.posterior import Posterior
from jointfit.predict.curve import association_curve, readings_of
from jointfit.simulate.results import stream
from jointfit.spec.expression import columns_in, reads_marker
from jointfit.trial.effect import HAZARD_RATIO, RISK
from jointfit.trial.totals import Total, Totals, moving_columns, total_effects


def _contrast(total: Total, labels: Labels) -> str:
    return f"{labels(total.column)}: {total.compared} against {total.reference}"


def _totals_table(totals: Totals, labels: Labels) -> pd.DataFrame:
    tables = []
    for total in totals.given:
        risks = total.table[total.table["quantity"] == RISK]
        columns = {
            "contrast": _contrast(total, labels),
            "event": risks["event"].map(labels),
            "part": risks["part"],
            "by time": risks["horizon"],
            "risk difference": risks["estimate"],
        }
        tables.append(pd.DataFrame(columns).join(risks[["lower", "upper"]]))
    return pd.concat(tables) if tables else pd.DataFrame()


def _notes_on_totals(totals: Totals, labels: Labels) -> list[str]:
    """Why any is missing, and what those that are given take for granted."""
    notes = [
        f"A total effect of {labels(column)} is not given. {reason}"
        for column, reason in totals.missing.items()
    ]
    assumed = (note for total in totals.given for note in total.table["note"].iloc[:1] if note)
    return notes + [f"In the total effects, {note}." for note in dict.fromkeys(assumed)]


def _curves(fit: Predictor, posterior: Posterior) -> tuple[list[tuple[str, Picture]], list[str]]:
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


def _with_interval(row: pd.Series) -> str:
    places = max(decimals(row["lower"], row["upper"]), 2)
    return "{} ({} to {})".format(
        *(f"{row[k]:z.{places}f}" for k in ("estimate", "lower", "upper"))
    )


def _total_lines(total: Total, labels: Labels, is_in_a_hazard: bool) -> Iterator[str]:
    """An unclear total is worth a line only where a direct effect could be taken for it."""
    for event, rows in total.table[total.table["part"] == "total"].groupby("event", sort=False):
        by_quantity = {row["quantity"]: row for _, row in rows.iterrows()}
        if RISK not in by_quantity:
            continue
        risk = by_quantity[RISK]
        if risk["lower"] > 0 or risk["upper"] < 0:
            finding = f"a {'higher' if risk['lower'] > 0 else 'lower'} risk"
        elif is_in_a_hazard:
            finding = "no clear difference in the risk"
        else:
            continue
        yield (
            f"{_contrast(total, labels)}: in total, {finding} of {labels(event)} by "
            f"{labels.time(risk['horizon'])}, with a difference of {_with_interval(risk)} and a "
            f"marginal hazard ratio of {_with_interval(by_quantity[HAZARD_RATIO])}."
        )


def _direct_terms(posterior: Posterior) -> dict[tuple[str, str], set[str]]:
    """The hazards' terms that read a covariate which also moves a marker, with those covariates."""
    moving, terms = dict(moving_columns(posterior)), {}
    for hazard in posterior.frozen.hazards:
        for term in hazard.columns:
            read = {column for piece in term.pieces for column in columns_in(piece.factor)}
            is_association = any(reads_marker(piece.factor) for piece in term.pieces)
            if read & set(moving) and not is_association:
                terms[hazard.name, "".join(term.name.split())] = read & set(moving)
    return terms


def _in_brief(posterior: Posterior, totals: Totals) -> list[str]:
    """The total effects lead, since a direct effect may even have the other sign."""
    study, labels = posterior.study, Labels(posterior.frozen.spec)
    length = np.median(study.records.upper - study.records.entry)
    counts = [
        f"{labels(name)}: {len(study.events_of(k).time):,}"
        for k, name in enumerate(labels.spec.events)
    ]
    lines = [f"{len(study):,} subjects were followed for a median of {labels.time(length)}."]
    lines[0] += f" Events: {'; '.join(counts)}." * bool(counts)
    direct = _direct_terms(posterior)
    in_hazards = set().union(*direct.values())
    for total in totals.given:
        lines += _total_lines(total, labels, total.column in in_hazards)
    lines += [
        f"A total effect of {labels(column)} is not given: see Total effects, below."
        for column in totals.missing
        if column in in_hazards
    ]
    rows = estimates_of(posterior, "sd", 0.95)
    for row in rows[rows["is_ratio"].astype(bool)].itertuples():
        if row.lower > 1 or row.upper < 1:
            finding = f"a {'higher' if row.lower > 1 else 'lower'} hazard of {row.part}"
            if row.key[:2] in direct:
                finding = f"with the markers held fixed, {finding}"
            lines.append(f"{row.label}: {finding}, with a ratio of {row.text}.")
    return lines


def _survival(fit: Predictor) -> tuple[list[tuple[str, Picture]], list[str]]:
    """The picture, or the reason that there is none."""
    if not fit.model.events or fit.model.has_history:
        return [], []
    caption = "Survival as observed, and under the model with a 95% band."
    try:
        return [(caption, picture(fit.plot.survival()))], []
    except InputError as error:
        return [], [f"The model's survival curve is not drawn. {error}"]


def _trajectories(fit: Predictor) -> tuple[list[tuple[str, Picture]], list[str]]:
    """The pictures of the markers' means, or the reason that there are none."""
    if not fit.model.markers:
        return [], []
    try:
        table = fit.population_trajectory()
    except InputError as error:
        return [], [f"The markers' means are not drawn. {error}"]
    pictures = []
    for marker, rows in table.groupby("marker", sort=False):
        what = f"The {rows['statistic'].iloc[0]} of {Labels(fit.model).submodel(marker)}"
        caption = f"{what}, in measured units, had nobody died or left."
        pictures.append((caption, picture(fit.plot.population(rows))))
    return pictures, []


def _estimate_pictures(fit: Predictor) -> Iterator[tuple[str, Picture]]:
    model = fit.model
    if model.centre:
        yield (
            f"The effects of each {model.centre}, with 95% intervals.",
            picture(fit.plot.centres()),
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
    ratios = rows[rows["is_ratio"].astype(bool)]
    totals = total_effects(posterior, fit.effect)
    survival, survival_notes = _survival(fit)
    trajectories, trajectory_notes = _trajectories(fit)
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
        brief=_in_brief(posterior, totals),
        totals=_totals_table(totals, labels),
        total_notes=_notes_on_totals(totals, labels),
        survival=survival,
        survival_notes=survival_notes,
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
        estimates=[
            (labels.submodel(name), own.drop(columns=["submodel", "mcse"]))
            for name, own in fit.summary().groupby("submodel", sort=False)
        ],
        estimate_pictures=[*trajectories, *_estimate_pictures(fit)],
        estimate_notes=trajectory_notes,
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
