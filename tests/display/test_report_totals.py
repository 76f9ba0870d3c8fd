"""The report gives each total effect or the reason that it cannot, and leads with them."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from support import fitted, model_of

pytestmark = pytest.mark.slow
SPREAD = {"Intercept": 0, "sigma": 0.3, "sd(Intercept)": 0.8}


def page_of(fit, folder):
    fit.report(folder / "r.html")
    return html.unescape((folder / "r.html").read_text("utf-8"))


def test_three_arms_by_comparison_and_five_levels(tmp_path):
    """The high dose raises the hazard directly, and lowers it by more through the marker."""
    arms = "I(arm == 'low') + I(arm == 'high')"
    model = model_of(f"{arms} + value(m)", f"y ~ {arms} + region + (1 | id)", "exponential")
    marker = {"I(arm == 'low')": -0.5, "I(arm == 'high')": -2}
    marker |= {f"region[{name}]": 0 for name in "bcde"}
    death = {"Intercept": -1.5, "I(arm == 'low')": 0, "I(arm == 'high')": 1, "value(m)": 1}
    people = pd.DataFrame({"arm": ["high", "low", "placebo"] * 150, "region": list("abcde") * 90})
    truth = {"m": SPREAD | marker, "death": death}
    study = model.simulate(people, truth, visits=[0, 1, 2], follow_up=5, seed=1)
    page = page_of(fitted(model, study), tmp_path)
    for contrast in ("arm: low against placebo", "region: e against a"):
        assert f"<td>{contrast}</td>" in page
    lines = [line for line in re.findall("<li>(.*?)</li>", page) if "high" in line.split(": a")[0]]
    assert lines[0].startswith("arm: high against placebo: in total, a lower risk")
    assert "with the markers held fixed" in lines[1]
    time, difference, lower, upper = map(float, re.findall(r"-?\d[\d.]*", lines[0])[:4])
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    risks = -np.expm1(-time * np.exp(np.array([[-1.5], [-2.5]]) + 0.8 * z)) @ weights / sum(weights)
    assert difference == pytest.approx(risks[1] - risks[0], abs=upper - lower)


def test_the_reason_is_given_for_what_a_changing_column_rules_out(tmp_path):
    model = model_of("treated + value(m)", "y ~ dose + treated + (1 | id)", "exponential")
    people = pd.DataFrame({"id": range(120), "treated": [0, 1] * 60})
    visits = people[["id"]].merge(pd.DataFrame({"t": [0, 0.2, 0.5, 1]}), how="cross")
    visits["dose"] = np.random.default_rng(0).integers(0, 3, len(visits))
    truth = {
        "m": SPREAD | {"dose": 0.3, "treated": -1},
        "death": {"Intercept": -2, "treated": 0, "value(m)": 1},
    }
    study = model.simulate(people, truth, visits=visits, follow_up=5, seed=1)
    page = page_of(fitted(model, study), tmp_path)
    for part in (
        "A total effect of treated is not given",
        "The model's survival curve is not drawn",
    ):
        assert f"{part}. 'dose' changes during follow-up" in page
