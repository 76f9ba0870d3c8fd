"""Gathers a fit's tables and pictures into its report."""

import warnings
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from jointfit.analysis.curve import readings_of
from jointfit.data.audit import shareable
from jointfit.data.table import TableLike
from jointfit.display import diagnostics, estimates
from jointfit.display.report import equations, picture, render
from jointfit.errors import ConvergenceWarning, InputError
from jointfit.files import replacing, require_writable
from jointfit.posterior.posterior import Posterior

if TYPE_CHECKING:
    from jointfit.fit import Fit


def write_report(
    fit: "Fit",
    posterior: Posterior,
    path: str | PathLike[str],
    title: str | None,
    by: str | None,
    subjects: TableLike | None,
    patients: bool,
) -> bool:
    """Returns whether the fit converged and passed its numerical checks."""
    require_writable(path)
    if Path(path).suffix.lower() in (".pdf", ".docx"):
        raise InputError("A report is a web page: end its name in .html. A browser can print it.")
    model, record = fit.model, posterior.record
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the page opens with the verdict
        predictive, checks, ratios = (
            fit.predictive_check(by, subjects=subjects).table,
            fit.check(),
            fit.hazard_ratios(),
        )
        ratio_pictures = (
            [("Hazard ratios, with 95% intervals.", picture(estimates.forest(ratios)))]
            if len(ratios)
            else []
        )
        notes = []
        for k, event in enumerate(model.events):
            for node in readings_of(posterior, k):
                try:
                    curve = fit.association_curve(node.text, event)
                except InputError:
                    notes.append(
                        f"The effect of {node.text} on {event} depends on other terms, so it has "
                        "no single curve."
                    )
                else:
                    ratio_pictures.append((repr(curve).partition("\n")[0], picture(curve.plot())))
        means, baselines = fit.population_trajectory(), fit.baseline_hazard(centred=True)
        over_time = predictive.dropna(subset="time").groupby(["submodel", "statistic"], sort=False)
        trusted = fit.converged and not (checks["verdict"] == "fail").any()
        page = render(
            title=title
            or f"Joint model of {', '.join(model.markers)} and {', '.join(model.events)}",
            trusted=fit.converged,
            verdict=fit.verdict,
            raised=list(checks[checks["verdict"].isin(["fail", "warning"])].itertuples()),
            ratios=ratios,
            ratio_pictures=ratio_pictures,
            curve_notes=notes,
            audit=shareable(model, posterior.study, fit.audit).sections,
            equations=list(equations(posterior.design)),
            summary=fit.summary(),
            estimate_pictures=[
                *(
                    (
                        f"The mean of {marker}, had nobody died or left.",
                        picture(estimates.population(rows, ["marker"], model.time)),
                    )
                    for marker, rows in means.groupby("marker", sort=False)
                ),
                *(
                    (
                        f"The hazard of {event} when every term is at its mean.",
                        picture(estimates.baseline(rows, model.time)),
                    )
                    for event, rows in baselines.groupby("event", sort=False)
                ),
            ],
            priors=fit.priors(),
            checks=checks.drop(columns=["detail", "remedy"]),
            predictive=predictive[predictive["time"].isna()].drop(columns="time"),
            predictive_pictures=[
                (": ".join(key), picture(diagnostics.predictive(rows, model.time)))
                for key, rows in over_time
            ],
            patients=picture(fit.plot.trajectories()) if patients else None,
            provenance={
                **record["versions"],
                **{key: record["settings"][key] for key in ("seed", "sampler", "chains")},
                "draws of each chain": posterior.values.shape[1],
                "quadrature": posterior.rule,
            },
        )
    with replacing(path, private=patients) as partial:
        partial.write_text(page, encoding="utf-8")
    return trusted
