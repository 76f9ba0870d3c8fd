"""Predictions from real posteriors, against brute force over all of their draws.

At each draw, the random effects are integrated on a dense grid, in NumPy code that shares nothing
with jointfit. Every hazard is constant given the effects, or log-linear in time, so the integrals
over time have closed forms. An estimate must be within 0.05 posterior SDs of the brute-force one,
or within 0.001 if it is a probability. An interval's end may be twice as far.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import exprel, softmax

import jointfit as jf
from studies.common import each, fit, people, show

SEEDS, SUBJECTS, DRAWS = 10, 150, 250  # the draws of each of four chains
SDS, PROBABILITY = 0.05, 0.001
LANDMARK, HORIZONS = 2.0, np.array([3.0, 5.0])
PLAN = {"visits": [0, 0.5, 1, 2, 3, 4], "follow_up": "closes"}


class Case(NamedTuple):
    """`given(theta, z, patient)` is the log-likelihood of a patient's history at the standard
    normal points z [effect, point], and some answers [horizon, point] by the name of their call."""

    model: jf.JointModel
    truth: dict
    patients: list[dict]
    effects: int
    given: Callable


def normal(y, mean, sd):
    return -0.5 * ((y - mean) / sd) ** 2


def ahead(total):
    """The log chance of being alive at the landmark, and the risks from then on."""
    return -total(LANDMARK), -np.expm1(total(LANDMARK) - total(HORIZONS[:, None]))


def with_marker(formula, hazard, **options):
    event = jf.Event(f"Surv(end, died) ~ {hazard}", "exponential")
    return jf.JointModel({"m": jf.Marker(formula, **options)}, {"death": event}, "t")


def student(theta, z, patient):
    level, alpha = (
        theta["m: Intercept"] + theta["m: sd(Intercept)"] * z[0],
        theta["death: value(m)"],
    )
    rate, nu = np.exp(theta["death: Intercept"] + alpha * level), theta["m: nu"]
    alive, risks = ahead(lambda t: rate * t * exprel(alpha * theta["m: t"] * t))
    for t, y in patient["visits"]:
        residual = (y - level - theta["m: t"] * t) / theta["m: sigma"]
        alive = alive - (nu + 1) / 2 * np.log1p(residual**2 / nu)
    return alive, {"predict": risks}


def nonlinear(theta, z, patient):
    size = theta["m: b[Intercept]"] + theta["m: sd(b[Intercept])"] * z[0]
    growth = theta["m: g[Intercept]"] + theta["m: sd(g[Intercept])"] * z[1]
    rate = np.exp(theta["death: Intercept"] + theta["death: parameter(m, 'g')"] * growth)
    alive, risks = ahead(lambda t: rate * t)
    for t, y in patient["visits"]:
        mean = size + np.logaddexp(np.exp(growth) * t, -2 * t)
        alive = alive + normal(y, mean, theta["m: sigma"])
    return alive, {"predict": risks}


def two_signs(theta, z, patient):
    level = theta["m: Intercept"] + theta["m: sd(Intercept)"] * z[0]
    rate = np.exp(theta["death: Intercept"] + theta["death: value(m)"] * level)
    alive, risks = ahead(lambda t: rate * t)
    measured = sum(normal(y, level, theta["m: sigma"]) for _, y in patient["visits"])
    return alive + measured, {"predict": risks}


def recurrent(theta, z, patient):
    frailty = theta["flare: sd(Intercept)"] * z[0]
    flares = np.exp(theta["flare: Intercept"] + frailty)
    death = np.exp(theta["death: Intercept"] + theta["death: random(flare, 'Intercept')"] * frailty)
    past = len(patient["flares"]) * np.log(flares) - (flares + death) * LANDMARK
    wait = HORIZONS[:, None] - LANDMARK
    dead = -np.expm1(-death * wait)
    first = flares * wait * exprel(-(flares + death) * wait)
    counts = flares * wait * exprel(-death * wait)
    return past, {"predict": np.vstack([first, dead]), "expected_events": np.vstack([counts, dead])}


def centres(theta, z, patient):
    """A new centre's effect is one more unknown of the patient's."""
    own = theta["death: sd(Intercept | centre)"] * z[1]
    own = theta.get(f"death: Intercept | centre[{patient['centre']}]", own)
    level = theta["m: Intercept"] + theta["m: sd(Intercept)"] * z[0]
    rate = np.exp(theta["death: Intercept"] + theta["death: value(m)"] * level + own)
    alive, risks = ahead(lambda t: rate * t)
    measured = sum(normal(y, level, theta["m: sigma"]) for _, y in patient["visits"])
    return alive + measured, {"predict": risks}


LEVEL = {"Intercept": 0, "sigma": 0.5, "sd(Intercept)": 1}
CASES = {
    "Student-t": Case(
        with_marker("y ~ t + (1 | id)", "value(m)", family="student_t"),
        {
            "m": LEVEL | {"t": 0.2, "sigma": 0.2, "nu": 3},
            "death": {"Intercept": -2.5, "value(m)": 1},
        },
        # The second's two visits disagree, so their posterior has two modes.
        [{"visits": [(0, 0.3), (1, 0.6), (2, 0.6)]}, {"visits": [(0, -1), (1, 1.6)]}],
        1,
        student,
    ),
    "nonlinear": Case(
        with_marker(
            "y ~ b + log(exp(exp(g) * t) + exp(-2 * t))",
            "parameter(m, 'g')",
            parameters={"b": "~ (1 | id)", "g": "~ (1 | id)"},
            correlated=False,
            priors={"b[Intercept]": "normal(3, 1)", "g[Intercept]": "normal(-1, 1)"},
        ),
        {
            "m": {"b[Intercept]": 3, "g[Intercept]": -1.5, "sigma": 0.2}
            | {"sd(b[Intercept])": 0.5, "sd(g[Intercept])": 0.9},
            "death": {"Intercept": -1, "parameter(m, 'g')": 0.8},
        },
        # The second does not grow, so only the prior bounds their rate from below.
        [{"visits": [(0, 3.7), (1, 3.6), (2, 4.2)]}, {"visits": [(0, 3.7), (1, 3.1), (2, 2.9)]}],
        2,
        nonlinear,
    ),
    "two signs": Case(
        with_marker(
            "y ~ 1 + (1 | id)",
            "value(m)",
            priors={"sigma": "lognormal(2.5, 0.05)", "sd(Intercept)": "lognormal(0, 0.05)"}
            | {"Intercept": "normal(0, 0.01)"},
        ),
        {"m": LEVEL | {"sigma": 12}, "death": {"Intercept": -1, "value(m)": 1.6}},
        [{"visits": [(0, 20), (1, 12), (2, 25)]}, {"visits": [(0, -1)]}],
        1,
        two_signs,
    ),
    "recurrent": Case(
        jf.JointModel(
            {},
            {
                "flare": jf.Event(
                    "Surv(start, stop, flare) ~ (1 | id)", "exponential", recurrent=True
                ),
                "death": jf.Event(
                    "Surv(start, stop, died) ~ random(flare, 'Intercept')", "exponential"
                ),
            },
            "t",
        ),
        {
            "flare": {"Intercept": -1, "sd(Intercept)": 1},
            "death": {"Intercept": -2.5, "random(flare, 'Intercept')": 0.7},
        },
        [{"flares": []}, {"flares": [0.3, 0.9, 1.6]}],
        1,
        recurrent,
    ),
    "centres": Case(
        with_marker("y ~ 1 + (1 | id)", "value(m) + (1 | centre)"),
        {"m": LEVEL, "death": {"Intercept": -2, "value(m)": 0.8, "sd(Intercept | centre)": 0.6}},
        [{"visits": [(0, 0.8), (1, 1.3)], "centre": name} for name in ("C3", "elsewhere")],
        2,
        centres,
    ),
}


def tables_of(patients):
    if "flares" not in patients[0]:
        visits = [(k, *visit) for k, patient in enumerate(patients) for visit in patient["visits"]]
        subjects = [
            {"id": k, "centre": patient.get("centre")} for k, patient in enumerate(patients)
        ]
        return pd.DataFrame(visits, columns=["id", "t", "y"]), pd.DataFrame(subjects)
    rows = [
        (k, start, stop, int(stop < LANDMARK), 0)
        for k, patient in enumerate(patients)
        for start, stop in zip([0, *patient["flares"]], [*patient["flares"], LANDMARK], strict=True)
    ]
    return None, pd.DataFrame(rows, columns=["id", "start", "stop", "flare", "died"])


def by_brute_force(case, draws):
    """Each call's answers as [draw, row], in the order of its table."""
    axis = np.linspace(-7, 7, 1401 if case.effects == 1 else 141)
    z = np.reshape(np.meshgrid(*[axis] * case.effects), (case.effects, -1))
    log_prior, answers = -0.5 * (z**2).sum(0), {}
    for theta in draws.to_dict("records"):
        rows = {}
        for patient in case.patients:
            log_likelihood, given_effects = case.given(theta, z, patient)
            weights = softmax(log_prior + log_likelihood)
            for call, values in given_effects.items():
                rows.setdefault(call, []).extend(values @ weights)
        for call, row in rows.items():
            answers.setdefault(call, []).append(row)
    return {call: np.array(values) for call, values in answers.items()}


def fitted(name, seed):
    case = CASES[name]
    roster = people(SUBJECTS, seed).assign(centre=[f"C{k % 8}" for k in range(SUBJECTS)])
    plan = PLAN if case.model.markers else {"follow_up": "closes"}
    study = case.model.simulate(roster, case.truth, seed=seed, **plan)
    return fit(case.model.update(confirmed=["outlier"]), study, seed, draws=DRAWS)[0]


def errors_of(case, posterior, exact_answers):
    """The largest errors, as shares of what is allowed."""
    rows = []
    for call, exact in exact_answers.items():
        table = getattr(posterior, call)(
            *tables_of(case.patients),
            landmark=LANDMARK,
            horizon=HORIZONS,
            confirmed=["unlike_study"],
        )
        allowed = np.maximum(SDS * exact.std(0), PROBABILITY * (call == "predict"))
        estimate = abs(table["risk" if call == "predict" else "estimate"] - exact.mean(0))
        ends = abs(table[["lower", "upper"]].to_numpy().T - np.quantile(exact, [0.025, 0.975], 0))
        rows.append((call, (estimate / allowed).max(), (ends / (2 * allowed)).max()))
    return pd.DataFrame(rows, columns=["call", "estimate", "ends"])


def one(job):
    name, seed = job
    case, posterior = CASES[name], fitted(name, seed)
    errors = errors_of(case, posterior, by_brute_force(case, posterior.draws()))
    return errors.assign(case=name, seed=seed)


def main():
    table = each(one, [(name, seed) for name in CASES for seed in range(1, SEEDS + 1)])
    worst = table.groupby(["case", "call"], sort=False)[["estimate", "ends"]].max()
    show(f"The largest errors in {SEEDS} posteriors each, as shares of what is allowed", worst)
    return bool((worst <= 1).all(axis=None))
