"""The simulator against closed forms, and its tables against what `fit` accepts."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import (
    LINE,
    MARKER_TRUTH,
    assert_recovers,
    fitted,
    model_of,
    people,
    simulated,
    small_study,
)

import jointfit as jf
from jointfit.cli.main import run
from jointfit.data.assemble import assemble
from jointfit.learning.learn import learn
from jointfit.simulate.parameter_values import from_prior

LEVEL = 1e-3  # for tests of distributions
N = 4000


@pytest.mark.parametrize("shape", [0.4, 2.5])
def test_weibull_times(shape):
    study = simulated(
        model_of("1"), {"death": {"Intercept": 0.3, "shape": shape}}, N, follow_up=1e4
    )
    assert study.subjects["died"].all()
    assert stats.kstest(np.exp(0.3) * study.subjects["end"] ** shape, "expon").pvalue > LEVEL


def test_times_driven_by_the_trajectory_and_the_measurements_around_it():
    truth = {"death": {"Intercept": -3, "treated": 0.5, "value(m)": 1.2}}
    study = simulated(model_of("treated + value(m)", baseline="exponential"), truth, N, dropout=0.1)
    subjects, (start, slope) = (
        study.subjects,
        (study.random_effects + np.array([0.5, 0.18])).to_numpy().T,
    )
    total = (
        np.exp(-3 + 0.5 * subjects["treated"] + 1.2 * start)
        * np.expm1(1.2 * slope * subjects["end"])
        / (1.2 * slope)
    )
    # Without memory, a censored H plus a new exponential is a whole exponential.
    completed = total + (1 - subjects["died"]) * np.random.default_rng(0).exponential(size=N)
    assert stats.kstest(completed, "expon").pvalue > LEVEL
    lost = ((subjects["died"] == 0) & (subjects["end"] < subjects["closes"])).sum()
    assert abs(lost - 0.1 * subjects["end"].sum()) < 3.5 * np.sqrt(lost)
    who, t, y = (study.visits[name].to_numpy() for name in ("id", "t", "y"))
    assert (t <= subjects["end"].to_numpy()[who]).all()
    assert stats.kstest((y - start[who] - slope[who] * t) / 0.35, "norm").pvalue > LEVEL
    assert np.cov(start, slope) == pytest.approx(np.array([[1, 0.07], [0.07, 0.033]]), rel=0.15)


def competing(role="event"):
    events = {
        "death": jf.Event("Surv(days / 365, status == 'dead') ~ value(m)", "exponential"),
        "loss": jf.Event(
            "Surv(days / 365, status %in% c('lost', 'moved')) ~ value(m)", "exponential", role=role
        ),
    }
    return jf.JointModel({"m": jf.Marker("log(y + 1) ~ t + (t | id)")}, events, "t")


def test_competing_causes_and_expressions_are_written_back_as_columns():
    truth = {"death": {"Intercept": -1, "value(m)": 0}, "loss": {"Intercept": -2, "value(m)": 0}}
    study = simulated(competing(), truth, N, follow_up=100)
    assert set(study.subjects["status"]) == {"dead", "lost", "moved"}
    audit = competing().audit(*study[:2])
    assert stats.binomtest(audit["death"]["events"], N, 1 / (1 + np.exp(-1))).pvalue > LEVEL
    assert (
        stats.kstest(study.subjects["days"] / 365 * (np.exp(-1) + np.exp(-2)), "expon").pvalue
        > LEVEL
    )


def test_a_status_cannot_match_two_events():
    events = {
        name: jf.Event(f"Surv(end, {status}) ~ 1")
        for name, status in (("a", "died"), ("b", "x > 0"))
    }
    with pytest.raises(jf.InputError, match="matches both 'a' and 'b'"):
        jf.JointModel({"m": jf.Marker(LINE)}, events, "t").audit(*small_study())


@pytest.mark.slow
def test_a_censoring_hazard_corrects_the_slope_that_dropout_biases():
    truth = {
        "m": MARKER_TRUTH | {"sigma": 0.7, "sd(t)": 0.3},
        "death": {"Intercept": -4, "value(m)": 1},
        "loss": {"Intercept": -2.5, "value(m)": 1.5},
    }
    model = competing("censoring")
    study = simulated(model, truth, 1000)
    assert_recovers(fitted(model, study), truth)
    ignoring = jf.JointModel(model.markers, {"death": model.events["death"]}, "t")
    slope = fitted(ignoring, study).summary().set_index("term").loc["t"]
    assert slope["mean"] + 3.5 * slope["sd"] < truth["m"]["t"]


def test_draws_from_the_prior():
    marker = jf.Marker(
        "y ~ t + (t + I(t^2) | id)", priors={"cor": "lkj(3)", "sigma": "normal(1, 2)"}
    )
    model = model_of("x", marker, event={"priors": {"x": "normal(1, 2)"}})
    frozen = learn(model, assemble(model, *small_study())[0])[0]
    draws = pd.DataFrame(
        from_prior(frozen, np.random.default_rng(0), N), columns=[p.term for p in frozen.parameters]
    )
    expected = {"x": stats.norm(1, 2), "sigma": stats.truncnorm(-0.5, np.inf, 1, 2)}
    expected |= {term: stats.beta(3.5, 3.5, -1, 2) for term in draws if term.startswith("cor")}
    for term, distribution in expected.items():
        assert stats.kstest(draws[term], distribution.cdf).pvalue > LEVEL / len(expected)


@pytest.mark.parametrize(
    ("model", "parameters", "message"),
    [
        (model_of("1"), "prior", "take their scale from data"),
        (model_of("1"), {"m": MARKER_TRUTH}, "need a value: death: Intercept, death: shape"),
        (model_of("1"), {"m": {"sigma": -1}}, "positive"),
        (model_of("1"), {"m": {"slope": 1}}, "Unknown parameter of 'm'"),
        (model_of("1", baseline="pspline"), {}, "placed by data"),
        (
            model_of("1", "abs(y) ~ t + (t | id)"),
            {"m": MARKER_TRUTH, "death": {"Intercept": 0, "shape": 1}},
            "not supported",
        ),
    ],
)
def test_refusals(model, parameters, message):
    with pytest.raises(jf.InputError, match=message):
        model.simulate(people(8), parameters, visits=[0, 1], follow_up=2)


def test_the_command_simulates_from_parameters_and_from_a_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.toml").write_text(
        f'time = "t"\n[markers.m]\nformula = "{LINE}"\n[events.death]\nformula = "Surv(end, '
        'died) ~ value(m)"\nbaseline = "exponential"'
    )
    lines = [
        "[m]",
        *(f'"{term}" = {value}' for term, value in MARKER_TRUTH.items()),
        "[death]",
        "Intercept = -3",
        '"value(m)" = 1',
    ]
    (tmp_path / "p.toml").write_text("\n".join(lines))
    plan = (
        "--subjects 200 --times 0 1 2 3 --follow-up 6 --seed 1 --out-visits v.csv --out-subjects "
        "s.csv"
    )
    for command in (
        f"simulate m.toml --parameters p.toml {plan}",
        "check m.toml --visits v.csv --subjects s.csv",
        "fit m.toml --visits v.csv --subjects s.csv --out fit.nc --seed 1",
        f"simulate fit.nc {plan}",
    ):
        assert run(command.split()) == 0, capsys.readouterr().err
    assert_recovers(
        jf.load("fit.nc"), {"m": MARKER_TRUTH, "death": {"Intercept": -3, "value(m)": 1}}
    )
    assert jf.load("fit.nc").model.audit("v.csv", "s.csv")["(subjects)"]["used"] == 200


def test_an_event_is_never_labelled_censored():
    model = model_of("1", surv="end, status != 'alive'")
    study = simulated(model, {"death": {"Intercept": -2, "shape": 1}}, 50)
    assert set(study.subjects["status"]) == {"alive", "other"}


def test_covariates_drawn_from_the_same_seed_are_not_the_random_effects():
    subjects = pd.DataFrame({"x": np.random.default_rng(1).normal(size=400)})
    truth = {"m": MARKER_TRUTH, "death": {"Intercept": -2, "shape": 1, "x": 0}}
    effects = (
        model_of("x").simulate(subjects, truth, visits=[0], follow_up=1, seed=1).random_effects
    )
    assert abs(np.corrcoef(subjects["x"], effects["m:Intercept"])[0, 1]) < 3.5 / 400**0.5
