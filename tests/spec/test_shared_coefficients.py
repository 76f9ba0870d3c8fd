"""One coefficient in several hazards, against the likelihood and its maximum in closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from support import Likelihood, at_parameters

import jointfit as jf

UNKNOWN = {"parameters": {"c": "~ 1"}, "priors": {"c[Intercept]": "normal(0, 1)"}}


def model_of(second_term="I(c * age)", **second):
    death = "Surv(end, died) ~"
    events = {
        "onset": jf.Event("Surv(onset, ill) ~ 1", "exponential", transition=["well", "ill"]),
        "early": jf.Event(
            f"{death} I(c * age)", "exponential", transition=["well", "dead"], **UNKNOWN
        ),
        "late": jf.Event(
            f"{death} {second_term}", "exponential", transition=["ill", "dead"], **second
        ),
    }
    return jf.JointModel(events=events)


def subjects(n):
    rng = np.random.default_rng(1)
    age = rng.normal(60, 10, n)
    onset, early, late = rng.standard_exponential((3, n)) / np.exp(
        [np.full(n, -1), -5 + 0.05 * age, -4 + 0.05 * age]
    )
    ill = onset < np.minimum(early, 3)
    death = np.where(ill, onset + late, early)
    end = np.minimum(death, 3)
    columns = {"onset": np.where(ill, onset, end), "ill": ill * 1, "end": end, "died": death < 3}
    return pd.DataFrame({"id": np.arange(n), "age": age} | columns)


def log_likelihood(table, early, late, c):
    """Of the two hazards of death, by subject."""
    levels = np.where(table["ill"], late, early) + c * table["age"]
    exposure = np.exp(early) * table["onset"] + np.exp(late) * (table["end"] - table["onset"])
    return table["died"] * levels - exposure * np.exp(c * table["age"])


@pytest.mark.parametrize(
    "second",
    [{}, UNKNOWN, {"second_term": "I(age * parameter(early, 'c'))"}],
    ids=["bare", "listed twice", "in full"],
)
def test_two_transitions_share_one_coefficient(second):
    model, table = model_of(**second), subjects(60)
    likelihood = Likelihood(jf.JointModel.from_dict(model.to_dict()), table)
    given = {"early:Intercept": -5, "early:c[Intercept]": 0.04, "late:Intercept": -4}
    assert set(likelihood.names) == {"onset:Intercept", *given}
    expected = log_likelihood(table, -5, -4, 0.04) - table["onset"]
    found = likelihood.records(likelihood.values(given), np.zeros((0, 60)))
    assert found == pytest.approx(expected.to_numpy())


def test_a_term_with_a_prior_of_its_own_keeps_its_coefficient():
    priors = UNKNOWN["priors"] | {"I(c * age)": "normal(1, 0.001)"}
    model = model_of("1").update(events={"early": {"priors": priors}})
    assert "early:I(c * age)" in Likelihood(model, subjects(60)).names


def test_a_shared_coefficient_has_one_prior():
    with pytest.raises(jf.InputError, match="share the coefficient 'c'"):
        model_of(parameters={"c": "~ 1"}, priors={"c[Intercept]": "normal(0, 2)"})


@pytest.mark.slow
def test_a_shared_coefficient_is_fitted_simulated_and_predicted():
    model, table = model_of(), subjects(1000)
    fit = model.fit(table, seed=1, progress=False)
    best = optimize.minimize(
        lambda x: -log_likelihood(table, *x).sum(), [-5, -4, 0.05], method="Nelder-Mead"
    )
    row = fit.summary().set_index("term").loc["c[Intercept]"]
    assert row["mean"] == pytest.approx(best.x[2], abs=0.2 * row["sd"])
    assert fit.hazard_ratios()["hazard_ratio"].item() == pytest.approx(np.exp(best.x[2]), abs=0.002)
    truth = {
        "onset": {"Intercept": -1},
        "early": {"Intercept": -5, "c[Intercept]": 0.05},
        "late": {"Intercept": -4},
    }
    study = model.simulate(table[["id", "age"]], truth, follow_up=3, seed=1).subjects
    assert study["died"].mean() == pytest.approx(table["died"].mean(), abs=3.5 * 0.022)
    patient = pd.DataFrame({"id": [1], "age": 70, "onset": 0.5, "ill": 1, "end": 1, "died": 0})
    risks = at_parameters(model, [study, None], truth).predict(None, patient, landmark=1, horizon=2)
    assert risks["risk"].iloc[-1] == pytest.approx(1 - np.exp(-np.exp(-0.5)), abs=1e-3)
