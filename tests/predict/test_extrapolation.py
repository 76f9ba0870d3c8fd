"""Past the data, a hazard may not sink unnoticed, and results show where the data end."""

import numpy as np
import pandas as pd
import pytest
from known_fits import fit_at
from support import model_of, pbc_model, pbc_parameters

import jointfit as jf

SINKS = "hazard of 'death' sinks"
FAR = {"extrapolate": True}


def known(marker, death, formula="y ~ t + treated + (t | id)", baseline="exponential"):
    model = model_of("value(m)", formula, baseline)
    truth = {"m": marker, "death": death}
    people = pd.DataFrame({"treated": [0, 1] * 60})
    study = model.simulate(people, truth, visits=[0, 0.3, 0.6, 1, 1.5], follow_up=2, seed=1)
    return fit_at(model, study[:2], truth, draws=64)


@pytest.fixture(scope="module")
def tumours():
    """One tumour in six shrinks for ever, and takes the hazard with it."""
    marker = {"Intercept": 0, "t": 0.5, "treated": -0.2, "sigma": 0.1}
    marker |= {"sd(Intercept)": 0.5, "sd(t)": 0.5, "cor(Intercept, t)": 0}
    return known(marker, {"Intercept": -0.8, "value(m)": 1})


def patient(slope):
    t = np.array([0, 0.3, 0.6, 1])
    return pd.DataFrame({"id": 7, "t": t, "y": slope * t, "treated": 0})


CALLS = {
    "survival": lambda fit: fit.population_survival(40, **FAR),
    "states": lambda fit: fit.population_states(40, **FAR),
    "effect": lambda fit: fit.effect("treated", 40, **FAR),
    "predict": lambda fit: fit.predict(patient(-0.6), landmark=1, horizon=40, **FAR),
    "time": lambda fit: fit.time_to_risk(patient(-0.6), landmark=1, risk=0.9, horizon=40, **FAR),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_hazard_that_sinks_is_doubted(call, tumours):
    with pytest.raises(jf.InputError, match=rf"(?s){SINKS}.*sinking_hazard: death"):
        CALLS[call](tumours)


def test_it_can_be_confirmed_and_the_end_of_the_data_shows(tumours):
    table = tumours.population_survival([1, 2, 40], confirmed=["sinking_hazard"], **FAR)
    assert (table["note"] == "extrapolated: the data end at 2").eq(table["time"] > 2).all()
    for axes in tumours.plot.population(table).axes:
        assert [patch.get_x() for patch in axes.patches] == [2]
    assert not tumours.plot.population(table.query("time <= 2")).axes[0].patches


def test_a_short_step_and_a_rising_hazard_pass(tumours):
    tumours.population_survival(3, **FAR)
    table = tumours.predict(patient(0.8), landmark=1, horizon=[2, 40], **FAR)
    assert table["note"].tolist() == ["", "extrapolated: the data end at 2"]


def test_selection_and_a_falling_weibull_hazard_pass():
    marker = {"Intercept": 0, "treated": 0, "sigma": 0.3, "sd(Intercept)": 2}
    death = {"Intercept": -1, "shape": 0.6, "value(m)": 1}
    known(marker, death, "y ~ treated + (1 | id)", "weibull").population_survival(40, **FAR)


@pytest.mark.slow
def test_an_ordinary_study_may_be_taken_to_twice_its_length():
    tables, term = jf.datasets.pbc(), "value(bili)"
    fit = fit_at(pbc_model(term), tables, pbc_parameters(term, 1.36, 1.1), draws=64)
    fit.population_survival(28, **FAR)
    fit.predict(*tables, landmark=2, horizon=20, **FAR)
