"""Order, ids and units change nothing but the units."""

import numpy as np
import pytest
from support import MARKER_TRUTH, assert_recovers, cohort, model_of

import jointfit as jf

MODEL = jf.JointModel(
    {"bili": jf.Marker("y ~ year + (year | id)")},
    {"death": jf.Event("Surv(years, status == 'dead') ~ treated + age + value(bili)")},
    "year",
)


def pbc():
    visits, subjects = jf.datasets.pbc()
    return visits.assign(y=np.log(visits["bilirubin"])), subjects


def fit(visits, subjects, seed):
    return MODEL.fit(visits, subjects, seed=seed, progress=False)


@pytest.fixture(scope="module")
def plain():
    return fit(*pbc(), seed=1)


def assert_same_posterior(plain, other, factors=None, shifts=None):
    a, b = (f.summary().set_index(["submodel", "term"]) for f in (plain, other))
    for key, factor in (factors or {}).items():
        b.loc[key, ["mean", "sd", "mcse"]] *= factor
    for key, shift in (shifts or {}).items():
        b.loc[key, "mean"] += shift
    assert ((a["mean"] - b["mean"]).abs() < 4 * np.hypot(a["mcse"], b["mcse"])).all()
    # The log of an SD has a standard error of about 1 / sqrt(2 ESS); a skewed one has more.
    error = np.sqrt(1 / (2 * a["ess_tail"]) + 1 / (2 * b["ess_tail"]))
    assert (np.abs(np.log(a["sd"] / b["sd"])) < 4 * error).drop(("death", "sd(baseline)")).all()


def test_shuffled_rows_give_the_very_same_draws(plain):
    visits, subjects = (table.sample(frac=1, random_state=k) for k, table in enumerate(pbc()))
    assert fit(visits, subjects, seed=1).summary().equals(plain.summary())


def test_text_ids(plain):
    visits, subjects = (
        table.assign(id=table["id"].map(lambda k: f"p{k * 37 % 313:04d}")) for table in pbc()
    )
    assert_same_posterior(plain, fit(visits, subjects, seed=2))


def test_days_for_years(plain):
    visits, subjects = pbc()
    days = fit(
        visits.assign(year=visits["year"] * 365.25),
        subjects.assign(years=subjects["years"] * 365.25),
        seed=3,
    )
    factors = {("bili", "year"): 365.25, ("bili", "sd(year)"): 365.25}
    assert_same_posterior(plain, days, factors, {("death", "Intercept"): np.log(365.25)})


def test_a_marker_times_a_thousand(plain):
    visits, subjects = pbc()
    factors = {
        ("bili", term): 1e-3 for term in ("Intercept", "year", "sigma", "sd(Intercept)", "sd(year)")
    }
    scaled = fit(visits.assign(y=1000 * visits["y"]), subjects, seed=4)
    assert_same_posterior(plain, scaled, factors | {("death", "value(bili)"): 1e3})


@pytest.mark.parametrize("baseline", ["weibull", pytest.param("pspline", marks=pytest.mark.slow)])
def test_the_truth_is_recovered_in_days_with_age_not_centred(baseline):
    def log_hazard(t, m, s):
        return (
            np.log(1.4 * t**0.4)
            - 8.5
            - 0.3 * s["treated"].to_numpy()
            + 0.06 * s["age"].to_numpy()
            + 1.3 * m
        )

    visits, subjects = cohort(1000, 1, log_hazard)
    visits["t"] *= 365
    subjects["end"] *= 365
    result = model_of("treated + age + value(m)", baseline=baseline).fit(
        visits, subjects, seed=1, progress=False
    )
    intercept = -8.5 - 1.4 * np.log(365)
    hazard = {"treated": -0.3, "age": 0.06, "value(m)": 1.3}
    if baseline == "weibull":
        hazard |= {"Intercept": intercept, "shape": 1.4}
    marker = MARKER_TRUTH | {term: MARKER_TRUTH[term] / 365 for term in ("t", "sd(t)")}
    assert_recovers(result, {"m": marker, "death": hazard})
    curve = result.baseline_hazard(365 * np.array([0.5, 1, 2, 4, 6, 9]), level=0.999)
    assert (
        (1.4 * curve["time"] ** 0.4 * np.exp(intercept))
        .between(curve["lower"], curve["upper"])
        .all()
    )
