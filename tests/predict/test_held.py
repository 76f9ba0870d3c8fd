"""No answer about a population holds a covariate that changes in most subjects."""

import numpy as np
import pandas as pd
import pytest
from known_fits import fit_at
from support import model_of

import jointfit as jf

ARMS = {"a": {"treated": 0}, "b": {"treated": 1}}
MARKER = {"Intercept": 0, "dose": 0.5, "treated": 0, "dose:treated": -2}
TRUTH = {
    "m": MARKER | {"sigma": 0.5, "sd(Intercept)": 0.8},
    "death": {"Intercept": -2, "value(m)": 0.5},
}
MODEL = model_of("value(m)", "y ~ dose * treated + (1 | id)", "exponential")


def tables(share):
    """In this share of the subjects, the dose goes from 0 to 1 at a visit of their own."""
    rng, n = np.random.default_rng(0), 100
    subjects = pd.DataFrame({"id": range(n), "treated": np.arange(n) % 2})
    subjects = subjects.assign(died=1 * (rng.random(n) < 0.4))
    subjects["end"] = np.where(subjects["died"], rng.uniform(4, 6, n), 6)
    visits = subjects[["id"]].merge(pd.DataFrame({"t": range(5)}), how="cross")
    raised = np.where(np.arange(n) < share * n, rng.integers(1, 5, n), 9)[visits["id"]]
    y = rng.normal(size=n)[visits["id"]] + rng.normal(size=len(visits))
    return visits.assign(dose=1 * (visits["t"] >= raised), y=y), subjects


@pytest.fixture(scope="module")
def fit():
    return fit_at(MODEL, tables(0.9), TRUTH)


CALLS = {
    "survival": lambda fit: fit.population_survival(3, ARMS),
    "states": lambda fit: fit.population_states(3),
    "events": lambda fit: fit.population_events(3),
    "trajectory": lambda fit: fit.population_trajectory(3),
    "one scenario": lambda fit: fit.population_trajectory(3, {"a": {"dose": 1}, "b": {}}),
    "effect": lambda fit: fit.effect("treated", 3),
    "dropout": lambda fit: fit.dropout("treated", 3),
    "forecast": lambda fit: fit.forecast_events(8),
    "plot": lambda fit: fit.plot.survival(),
    "power": lambda fit: MODEL.power(
        100,
        fit,
        of="treated",
        subjects=pd.DataFrame({"treated": [0, 0, 1, 1], "dose": [0, 1, 0, 1]}),
        visits=[0, 1, 2],
        follow_up=5,
        replicates=2,
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_answer_refuses(call, fit):
    with pytest.raises(jf.InputError, match="'dose' changes during follow-up in 90%"):
        CALLS[call](fit)


def test_so_does_an_export(fit, tmp_path):
    fit.export(tmp_path / "model.nc")
    with pytest.raises(jf.InputError, match="'dose' changes during follow-up in 90%"):
        jf.load(tmp_path / "model.nc").effect("treated", 3, over=tables(0.9)[1].assign(dose=0))


def test_a_scenario_sets_it(fit):
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    rates = np.exp(-2 + 0.5 * (np.array([[0.5], [-1.5]]) + 0.8 * z))
    risks = -np.expm1(-3 * rates) @ weights / weights.sum()
    total = fit.effect("treated", 3, scenario={"Dose": 1}).iloc[0]
    assert total["estimate"] == pytest.approx(risks[1] - risks[0], abs=0.001)
    assert total["note"] == ""
    difference = fit.dropout("treated", 3, 0, scenario={"dose": 1}).table["estimate"].item()
    assert difference == pytest.approx(-2)
    # This fit's own subjects have random effects of 0.
    subjects = tables(0.9)[1]
    ahead = -np.expm1(-2 * np.exp(-2 + 0.5 * (0.5 - 2 * subjects.query("died == 0")["treated"])))
    (row,) = fit.forecast_events(8, scenario={"dose": 1}).itertuples()
    assert row.estimate == pytest.approx(subjects["died"].sum() + ahead.sum(), abs=4 * row.mcse)
    assert "held at its last" in fit.forecast_events(8, scenario={"dose": "last"})["note"].item()


def test_a_note_says_when_it_changes_in_some():
    fit, note = fit_at(MODEL, tables(0.2), TRUTH), "changes in 20% of subjects"
    table = fit.population_trajectory([0, 1, 3])
    assert all(note in own for own in table.get("note", [""]))
    assert note in " ".join(fit.plot.population(table).get_suptitle().split())


def test_a_column_that_the_answer_does_not_read_is_no_obstacle():
    marker = jf.Marker("y ~ treated + (1 | id)", sigma="~ dose")
    model = jf.JointModel({"m": marker}, time="t")
    given = {"Intercept": 1, "treated": 2, "sd(Intercept)": 1}
    given |= {"log_sigma[Intercept]": 0, "log_sigma[dose]": 1}
    table = fit_at(model, tables(0.9), {"m": given}).population_trajectory(3)
    assert table["estimate"].item() == pytest.approx(2)
