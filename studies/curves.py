"""Each named curve recovers its truth under default priors, whatever the units."""

import math

import numpy as np
import pandas as pd

import jointfit as jf
from benchmarks.workloads import WORKLOADS
from studies.common import each, fit, show, with_truth

SUBJECTS = 300
VISITS = np.array([0, 0.12, 0.25, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 1.75, 2, 2.5])
UNITS = {"years, mm": (1.0, 1.0), "days, cm": (365.25, 0.1)}
# For each: the marker's formula and family, the association, and each parameter's mean, SD and
# unit. A unit is the powers of time and of size, and whether the parameter is its logarithm.
SIZE, RATE, LEVEL, SLOPE = (0, 1, True), (-1, 0, True), (0, 1, False), (-1, 1, False)
CURVES = {
    "stein_fojo": (
        "gaussian_proportional",
        ("parameter(m, 'g')", 0.7, (0, 0)),
        {"b": (4.0, 0.5, SIZE), "s": (0.3, 0.6, RATE), "g": (-0.9, 0.6, RATE)},
    ),
    "claret": (
        "gaussian_proportional",
        ("log(value(m))", 0.6, (0, 0)),
        {"b": (4, 0.5, SIZE), "g": (-0.7, 0.4, RATE), "k": (0.8, 0.4, RATE), "r": (0.7, 0, RATE)},
    ),
    "logistic": (
        "gaussian",
        ("value(m)", 0.03, (0, -1)),
        {
            "a": (20, 4, LEVEL),
            "z": (60, 10, LEVEL),
            "c": (1, 0.25, (1, 0, False)),
            "r": (1.5, 0, RATE),
        },
    ),
    "asymptotic": (
        "gaussian",
        ("area(m)", 0.01, (-1, -1)),
        {"a": (60, 10, LEVEL), "z": (30, 10, LEVEL), "r": (0.7, 0.4, RATE)},
    ),
    "change_point": (
        "gaussian",
        ("slope(m)", 0.02, (1, -1)),
        {
            "a": (60, 10, LEVEL),
            "u": (-20, 0, SLOPE),
            "v": (20, 8, SLOPE),
            "c": (1, 0.25, (1, 0, False)),
            "w": (-2.3, 0, (1, 0, True)),
        },
    ),
}


def model_of(name):
    family, (term, *_), parameters = CURVES[name]
    formulas = {key: "~ (1 | id)" if sd else "~ 1" for key, (_, sd, _) in parameters.items()}
    formula = f"y ~ {name}(t, {', '.join(parameters)})"
    marker = jf.Marker(formula, family, parameters=formulas, correlated=False)
    return jf.JointModel(
        {"m": marker}, {"death": jf.Event(f"Surv(end, died) ~ {term}", "weibull")}, "t"
    )


def truth_of(name, time=1.0, size=1.0):
    """Without the hazard's intercept, in any but the first units."""
    family, (term, alpha, powers), parameters = CURVES[name]
    marker = {"sigma": 3 * size if family == "gaussian" else 0.1}
    for key, (mean, sd, (of_time, of_size, is_log)) in parameters.items():
        unit = time**of_time * size**of_size
        marker[f"{key}[Intercept]"] = mean + math.log(unit) if is_log else mean * unit
        marker |= {f"sd({key}[Intercept])": sd * (1 if is_log else unit)} if sd else {}
    level = {"stein_fojo": -0.7, "claret": -3.5, "logistic": -2.7}.get(name, -1.6)
    hazard = {term: alpha * time ** powers[0] * size ** powers[1], "shape": 1.2}
    return {"m": marker, "death": hazard | ({"Intercept": level} if time == size == 1 else {})}


def one(job):
    name, units, seed = job
    model, (time, size) = model_of(name), UNITS[units]
    study = model.simulate(SUBJECTS, truth_of(name), visits=VISITS, follow_up=2.6, seed=seed)
    terms = truth_of(name, time, size)
    study = study._replace(
        visits=study.visits.assign(t=study.visits["t"] * time, y=study.visits["y"] * size),
        subjects=study.subjects.assign(end=study.subjects["end"] * time),
        parameters=pd.DataFrame(
            [(part, *item) for part, own in terms.items() for item in own.items()],
            columns=["submodel", "term", "value"],
        ),
    )
    table = with_truth(fit(model, study, seed)[1], study)
    return table.assign(curve=name, units=units, z=(table["mean"] - table["truth"]) / table["sd"])


def growth_on_oak(seed):
    model = jf.JointModel.from_toml(WORKLOADS["oak_growth"].path)
    found = model.fit(*jf.datasets.oak(), seed=seed, progress=False)
    return found.summary().assign(converged=found.converged, seed=seed)


def main():
    table = each(one, [(name, units, 1) for name in CURVES for units in UNITS])
    by_fit = table.groupby(["curve", "units"], sort=False)
    found = by_fit.agg(converged=("converged", "all"), largest_error=("z", lambda z: abs(z).max()))
    by_units = table.pivot_table("z", ["curve", "term"], "units")
    gaps = by_units.diff(axis=1).iloc[:, 1].abs().groupby("curve").max().rename("gap")
    show("Named curves: errors in posterior SDs, each under 3.5", found)
    show("The largest gap between the two units, in posterior SDs, each under 0.25", gaps)
    seeds = each(growth_on_oak, range(1, 11))
    pooled = seeds.groupby(["submodel", "term"])[["mean", "sd"]].transform("mean")
    seeds["gap"] = abs(seeds["mean"] - pooled["mean"]) / pooled["sd"]
    agreement = seeds.groupby("seed").agg(converged=("converged", "all"), gap=("gap", "max"))
    show("Stein-Fojo on OAK: each seed's largest gap from their mean, under 0.25 SDs", agreement)
    return bool(
        found["converged"].all()
        and found["largest_error"].max() < 3.5
        and agreement["converged"].all()
        and max(gaps.max(), agreement["gap"].max()) < 0.25
    )
