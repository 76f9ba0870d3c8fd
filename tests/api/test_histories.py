"""Models with recurrences, states and centres, from a simulated study to the report."""

import html
import io

import numpy as np
import pandas as pd
import pytest
from histories import CASES, model_of, study_of, truth_of
from support import MARKER_TRUTH, fitted, people

import jointfit as jf
from jointfit.cli.main import run
from studies.common import with_truth

pytestmark = pytest.mark.slow
LEVEL = {"Intercept": 0.5, "t": 0.2, "sd(Intercept)": 0.8}


def everything():
    """Two markers, a square, a changing covariate, late entry, two first states and centres."""
    markers = {
        "m": jf.Marker("y ~ t + (1 | id) + (1 | site)"),
        "w": jf.Marker("w ~ t + (1 | id)", "bernoulli"),
    }
    record = "Surv(start, stop, {}) ~ "
    events = {
        "onset": jf.Event(
            record.format("ill") + "dose + I(value(m)^2)", "weibull", transition=["well", "ill"]
        ),
        "late": jf.Event(
            record.format("died") + "value(w)",
            "piecewise",
            knots=[1.0],
            transition=["ill", "dead"],
            clock="reset",
        ),
        "flare": jf.Event(
            record.format("flare") + "treated + (1 | site)", "exponential", recurrent=True
        ),
        "loss": jf.Event(record.format("lost") + "1", "exponential", role="censoring"),
    }
    truth = {
        "m": LEVEL | {"sigma": 0.4, "sd(Intercept | site)": 0.4},
        "w": LEVEL,
        "shared": {"cor(m:Intercept, w:Intercept)": 0.4},
        "onset": {"Intercept": -2, "shape": 1.1, "dose": 0.4, "I(value(m)^2)": 0.2},
        "late": {"Intercept": -2, "baseline[2]": -0.5, "value(w)": 0.5},
        "flare": {"Intercept": -1, "treated": -0.5, "sd(Intercept | site)": 0.4},
        "loss": {"Intercept": -3},
    }
    # Those who enter ill are simulated as ill since time 0.
    known = {"origin": 0, "initial_state": "first", "confirmed": ["unknown_onset: late"]}
    model, rng = jf.JointModel(markers, events, "t", **known), np.random.default_rng(0)
    first = people(240).assign(site=np.arange(240) // 20, start=rng.uniform(0, 0.9, 240))
    first["first"] = rng.choice(["well", "ill"], 240, p=[0.8, 0.2])
    rows = pd.concat(
        [own.assign(dose=rng.normal(size=240)) for own in (first, first.assign(start=1.5))]
    )
    return model, model.simulate(rows, truth, visits=[0, 1, 2, 3, 4], follow_up="closes", seed=1)


def slopes_by_centre():
    marker = jf.Marker("y ~ t + (t | id) + (t | site)")
    event = jf.Event("Surv(end, died) ~ treated + value(m) + (treated | site)", "weibull")
    truth = {
        "m": MARKER_TRUTH
        | {"sd(Intercept | site)": 0.5, "sd(t | site)": 0.1, "cor(Intercept, t | site)": 0.2},
        "death": {"Intercept": -3, "shape": 1.1, "treated": -0.3, "value(m)": 0.8}
        | {
            "sd(Intercept | site)": 0.4,
            "sd(treated | site)": 0.4,
            "cor(Intercept, treated | site)": -0.2,
        },
    }
    model, subjects = (
        jf.JointModel({"m": marker}, {"death": event}, "t"),
        people(300).assign(site=np.arange(300) // 20),
    )
    return model, model.simulate(
        subjects, truth, visits=[0, 1, 2, 3, 4], follow_up="closes", seed=1
    )


def a_curve_with_histories():
    """With variability, an unknown, states, recurrences and centres."""
    marker = jf.Marker(
        "y ~ asymptotic(t, a, z, r)",
        parameters={"a": "~ (1 | site)", "z": "~ (1 | id)", "r": "~ 1"},
        sigma="~ (1 | id)",
    )
    record, bent = "Surv(start, stop, {}) ~ ", "expit(2 * (value(m) - k))"
    unknown = {"parameters": {"k": "~ 1"}, "priors": {"k[Intercept]": "normal(1, 0.3)"}}
    events = {
        "onset": jf.Event(
            record.format("ill") + bent, "exponential", transition=["well", "ill"], **unknown
        ),
        "flare": jf.Event(
            record.format("flare") + "parameter(m, 'log_sigma')", "exponential", recurrent=True
        ),
    }
    truth = {
        "m": {"a[Intercept]": 0, "z[Intercept]": 1.5, "r[Intercept]": -0.3}
        | {"log_sigma[Intercept]": -1.2, "sd(log_sigma[Intercept])": 0.4}
        | {"sd(z[Intercept])": 1, "sd(a[Intercept] | site)": 0.4}
        | {"cor(z[Intercept], log_sigma[Intercept])": 0.2},
        "onset": {"Intercept": -3, bent: 2, "k[Intercept]": 1},
        "flare": {"Intercept": 0, "parameter(m, 'log_sigma')": 0.8},
    }
    model, subjects = jf.JointModel({"m": marker}, events, "t"), people(160)
    subjects["site"], visits = np.arange(160) // 16, [0, 0.5, 1, 2, 3, 4]
    return model, model.simulate(subjects, truth, visits=visits, follow_up="closes", seed=1)


@pytest.mark.parametrize(
    "name", [a_curve_with_histories, "reversible", "counted", everything, slopes_by_centre]
)
def test_the_whole_path(name, tmp_path, capsys):
    model, study = name() if callable(name) else (model_of(CASES[name]), study_of(CASES[name], 200))
    fit = fitted(model, study)
    truth = with_truth(fit.summary(), study)
    # Over about 60 parameters, 4 SDs are passed by chance once in 250 runs.
    assert (abs(truth["mean"] - truth["truth"]) < 4 * truth["sd"]).all(), truth
    # A centre's effect is far from normal when its SD may be near 0, so those are judged together.
    truth = with_truth(fit.summary(everything=True), study)
    assert truth["truth"].between(truth["lower"], truth["upper"]).mean() > 0.75
    fit.save(tmp_path / "fit.nc")
    loaded = jf.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.summary(everything=True), fit.summary(everything=True))
    np.testing.assert_equal(vars(loaded._posterior.study), vars(fit._posterior.study))
    assert loaded.model == model

    assert 0 < loaded.loo(draws=200).summary()["p_loo"] < 2 * len(truth)
    table = loaded.predictive_check(replicates=40).table.dropna(subset="observed")
    assert table["observed"].between(table["lower"], table["upper"]).mean() > 0.7
    residuals = loaded.residuals().events.groupby("event")[["status", "martingale"]].sum()
    assert residuals["status"].to_dict() == {
        event: fit.audit[event]["events"] for event in model.events
    }
    assert (residuals["martingale"].abs() < residuals["status"] ** 0.5).all()
    assert loaded.report(tmp_path / "report.html")
    page = html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert ("The states, and the number of each event." in page) == model.has_history

    loaded.export(tmp_path / "model.nc")
    paths = ["--visits", tmp_path / "visits.csv", "--subjects", tmp_path / "subjects.csv"]
    few = [table[table["id"] <= 4] for table in study[:2]]
    for table, path in zip(few, paths[1::2], strict=True):
        table.to_csv(path, index=False)
    options = ["--landmark", 1, "--horizon", 2, 3, "--table", "states", "--format", "csv"]
    capsys.readouterr()
    assert run(list(map(str, ["predict", tmp_path / "model.nc", *paths, *options]))) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    states = fit.state_probabilities(*few, landmark=1, horizon=[2, 3])
    assert printed["estimate"].tolist() == pytest.approx(states["estimate"].tolist(), abs=1e-6)
    assert fit.forecast(*few, landmark=1, times=2)["mean"].notna().any()
    assert len(fit.plot.states(states).axes) == states["id"].nunique()


def test_validation_and_sensitivity_of_an_illness():
    hazards = CASES["reset states"]
    model, truth = model_of(hazards), truth_of(hazards)
    study = model.simulate(300, truth, visits=[0, 1, 2], follow_up=4, dropout=0.2, seed=2)
    fit, new = fitted(model, study), study_of(hazards, 1500, seed=3)
    for event in ("dead", "onset"):
        scores = fit.validate(*new[:2], landmark=1, horizon=3, event=event, progress=False)
        assert set(scores["event"]) == {event}
        by_name = scores.set_index("metric")
        assert by_name.loc["auc", "lower"] > 0.55
    found = fit.sensitivity(
        [0, 3], lost="to != 'dead' & stop < 4", end=4, event="late", imputations=4, progress=False
    )
    alive = found.survival.groupby("delta")["survival"].last()
    assert alive[3] < alive[0] - 0.02


def test_a_missing_frailty_shows_in_the_predictive_check():
    hazards = CASES["recurrent"]
    plain = model_of([h._replace(loading=0) for h in hazards])
    table = fitted(plain, study_of(hazards, 400)).predictive_check(replicates=60).table
    assert table.query("statistic == 'SD of events per subject'")["p"].item() < 0.05


def test_a_wrong_baseline_after_a_reset_shows_in_the_checks():
    hazards = [*CASES["reset states"][:2], CASES["reset states"][2]._replace(shape=0.4)]
    model = model_of(hazards).update(events={"late": {"baseline": "exponential"}})
    checks = fitted(model, study_of(hazards, 400)).check().set_index("check")["verdict"]
    assert checks["Nelson-Aalen against replicates: late"] == "warning"
