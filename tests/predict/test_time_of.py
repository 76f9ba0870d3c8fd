"""Hazards that read the time of an earlier event, against SciPy's integrals and thinning."""

import numpy as np
import pandas as pd
import pytest
from histories import CASES, MARKER, model_of, study_of, table_of, truth_of
from scipy import integrate, stats
from starlette.testclient import TestClient
from support import Likelihood, assert_recovers, at_parameters, fitted

import jointfit as jf
from jointfit.serve.app import build

ONSET, EARLY, LATE = 0.4, 0.1, 0.3  # the baselines' rates
# By term: its coefficient, the baseline's clock and shape, and the term at t after an onset at s.
TERMS = {
    "time_of(onset)": (-0.5, "reset", 0.7, lambda t, s: s),
    "I(time - time_of(onset))": (-0.8, "study", 1.3, lambda t, s: t - s),
    "I(time - time_of(onset) < 0.3)": (1.5, "study", 1.0, lambda t, s: t - s < 0.3),
    "I(time_of(onset) < 1.37)": (1.5, "reset", 1.4, lambda t, s: s < 1.37),
    "log(time - time_of(onset))": (-0.4, "study", 1.0, lambda t, s: np.log(t - s)),
    "log(time_of(onset))": (0.5, "study", 1.0, lambda t, s: np.log(s)),
}
QUICK = "I(time_of(onset) < 1.37)"
EACH_TERM = [pytest.param(term, marks=[] if term == QUICK else pytest.mark.slow) for term in TERMS]


def event(to, terms="1", baseline="exponential", **options):
    return jf.Event(f"Surv(start, stop, to == '{to}') ~ {terms}", baseline, **options)


def illness_and_death(term):
    coefficient, clock, shape, _ = TERMS[term]
    events = {
        "onset": event("ill", transition=["well", "ill"]),
        "early": event("dead", transition=["well", "dead"]),
        "late": event("dead", term, "weibull", transition=["ill", "dead"], clock=clock),
    }
    truth = {
        "onset": {"Intercept": np.log(ONSET)},
        "early": {"Intercept": np.log(EARLY)},
        "late": {"Intercept": np.log(LATE), "shape": shape, term: coefficient},
    }
    return jf.JointModel(events=events), truth


def predictor(model, truth, **plan):
    study = model.simulate(150, truth, follow_up=4, seed=1, **plan)
    return at_parameters(model, study[:2], truth)


def late_hazard(term, t, onset):
    coefficient, clock, shape, value = TERMS[term]
    baseline = LATE * shape * (t - onset * (clock == "reset")) ** (shape - 1)
    return baseline * np.exp(coefficient * value(t, onset))


def stays_ill(term, onset, start, end):
    jump = [onset + 0.3] if start < onset + 0.3 < end else None
    total = integrate.quad(lambda t: late_hazard(term, t, onset), start, end, points=jump)[0]
    return np.exp(-total)


def states_from_well(term, start, end):
    """The chances of being well, ill and dead."""

    def well(t):
        return np.exp(-(ONSET + EARLY) * (t - start))

    def falls_ill_and_lives(onset):
        return well(onset) * ONSET * stays_ill(term, onset, onset, end)

    jumps = [t for t in (1.37, end - 0.3) if start < t < end]
    ill = integrate.quad(falls_ill_and_lives, start, end, points=jumps, epsabs=1e-6)[0]
    return [well(end), ill, 1 - well(end) - ill]


@pytest.mark.parametrize("term", EACH_TERM)
def test_patients_follow_the_time_of_illness_and_not_their_future(term):
    histories = [
        [(0, 1, "no")],
        [(0, 1.2, "ill"), (1.2, 4, "no")],
        [(0, 3.5, "ill"), (3.5, 4, "dead")],
        [(0, 0.9, "ill"), (0.9, 1, "no")],
    ]
    rows = pd.concat([table_of(history, k) for k, history in enumerate(histories)])
    table = predictor(*illness_and_death(term)).state_probabilities(
        subjects=rows, landmark=1, horizon=3
    )
    lives = stays_ill(term, 0.9, 1, 3)
    expected = [*states_from_well(term, 1, 3) * 3, 0, lives, 1 - lives]
    assert table["estimate"].tolist() == pytest.approx(expected, abs=0.001)


@pytest.mark.slow
@pytest.mark.parametrize("term", TERMS)
def test_a_population_follows_the_time_of_illness(term):
    table = predictor(*illness_and_death(term)).population_states([0.5, 3.3])
    for time, rows in table[table["quantity"] == "probability"].groupby("time"):
        expected = states_from_well(term, 0, time)
        assert rows["estimate"].tolist() == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("term", ["time_of(onset)", "I(time - time_of(onset) < 0.3)"])
def test_simulated_deaths_follow_the_time_of_illness(term):
    model, truth = illness_and_death(term)
    rows, n = model.simulate(4000, truth, follow_up=3, seed=1).subjects, 4000
    dead = states_from_well(term, 0, 3)[2]
    error = np.sqrt(dead * (1 - dead) / n)
    assert (rows["to"] == "dead").sum() / n == pytest.approx(dead, abs=3.5 * error)


def test_the_likelihood_of_short_windows_after_recurrences():
    """The window is far shorter than the grid on which crossings are first sought."""
    term = "I(time - time_of(flare) < 0.01)"
    model = jf.JointModel(events={"flare": event("flare", term, recurrent=True)})
    rows = [(0, 3, "flare"), (3, 3.005, "flare"), (3.005, 3.04, "flare"), (3.04, 9, "no")]
    study = pd.concat([table_of(rows), table_of([(0, 0.005, "flare"), (0.005, 2, "no")], 2)])
    likelihood = Likelihood(model, study)
    values = likelihood.values({"flare:Intercept": -1, f"flare:{term}": 3})
    # Before any flare, time_of() is 0. So each subject starts within a window.
    within, follow_up = np.array([0.01 + 0.005 + 0.01 + 0.01, 0.005 + 0.01]), np.array([9, 2])
    expected = [-3 + 3, -1 + 3] - np.exp(2) * within - np.exp(-1) * (follow_up - within)
    assert likelihood.records(values, np.zeros((0, 2))) == pytest.approx(expected)


def flares_and_death():
    recent = "exp(-2 * (t - time_of(flare)))"
    events = {
        "flare": event("flare", f"I(previous(flare) > 0):{recent} + value(m)", recurrent=True),
        "death": event("death", "I(t - time_of(flare) < 0.5) + time_of(flare):value(m)"),
    }
    truth = {
        "m": MARKER | {"t": 0.0},
        "flare": {"Intercept": -0.8, f"I(previous(flare) > 0):{recent}": 0.9, "value(m)": 0.4},
        "death": {
            "Intercept": -2.3,
            "I(t - time_of(flare) < 0.5)": 0.8,
            "time_of(flare):value(m)": 0.1,
        },
    }
    return jf.JointModel({"m": jf.Marker("y ~ t + (1 | id)")}, events, "t"), truth


def flare_and_death_rates(t, latest, m):
    flare = -0.8 + 0.9 * (latest > 0) * np.exp(-2 * (t - latest)) + 0.4 * m
    return np.exp(flare), np.exp(-2.3 + 0.8 * (t - latest < 0.5) + 0.1 * latest * m)


def thinned(m, latest, start, end, rng):
    """Each path's count of flares, and whether it died. Thinning is exact."""
    bound = np.exp(0.1 + 0.4 * m) + np.exp(-1.5 + 0.1 * end * np.maximum(m, 0))
    t, latest = np.full(len(m), float(start)), np.full(len(m), float(latest))
    flares, died = np.zeros(len(m)), np.zeros(len(m), bool)
    while (going := ~died & ((t := t + rng.exponential(1 / bound)) < end)).any():
        flare, death = flare_and_death_rates(np.minimum(t, end), latest, m)
        level = np.where(going, rng.uniform(0, bound), np.inf)
        flares, latest = flares + (level < flare), np.where(level < flare, t, latest)
        died |= (level >= flare) & (level < flare + death)
    return flares, died


@pytest.mark.slow
def test_recurrences_and_death_that_read_the_latest_recurrence():
    fit, rng = predictor(*flares_and_death(), visits=[0, 1, 2]), np.random.default_rng(1)
    m = np.linspace(-4, 5, 181)
    past = np.log(flare_and_death_rates(0.8, 0, m)[0])
    for low, high, latest in ((0, 0.5, 0), (0.5, 0.8, 0), (0.8, 1, 0.8)):
        past -= integrate.quad_vec(
            lambda t, latest=latest: sum(flare_and_death_rates(t, latest, m)), low, high
        )[0]
    weights = np.exp(past) * stats.norm.pdf(m, 0.5, 0.8) * stats.norm.pdf(1.2, m, 0.5)
    patient = (
        pd.DataFrame({"id": [1], "t": 0, "y": 1.2}),
        table_of([(0, 0.8, "flare"), (0.8, 1, "no")]),
    )
    paths = 600_000
    flares, died = thinned(rng.choice(m, paths, p=weights / weights.sum()), 0.8, 1, 3, rng)
    risks = fit.predict(*patient, landmark=1, horizon=3)["risk"]
    assert risks.tolist() == pytest.approx([np.mean(flares > 0), died.mean()], abs=0.003)
    counts = fit.expected_events(*patient, landmark=1, horizon=3)["estimate"]
    assert counts[0] == pytest.approx(flares.mean(), rel=0.01)
    flares, died = thinned(rng.normal(0.5, 0.8, paths), 0, 0, 3, rng)
    counts = fit.population_events(3)["estimate"]
    assert counts.tolist() == pytest.approx([flares.mean(), died.mean()], rel=0.01)


@pytest.mark.slow
def test_a_time_is_remembered_through_later_states():
    """Death after recovery reads the time of an illness that is over."""
    events = {
        "onset": event("ill", transition=["well", "ill"]),
        "cure": event("cured", transition=["ill", "cured"]),
        "late": event("dead", "time_of(onset)", transition=["cured", "dead"]),
    }
    truth = {name: {"Intercept": 0.0} for name in events}
    truth["late"]["time_of(onset)"] = -1.0
    onset, ill, cured = np.random.default_rng(1).standard_exponential((3, 600_000))
    dead = np.mean(onset + ill + cured * np.exp(onset) < 3)
    fit = predictor(jf.JointModel(events=events), truth)
    assert fit.population_survival(3)["estimate"][0] == pytest.approx(1 - dead, abs=0.003)

    both = jf.JointModel(events=events).update(events={"late": {"clock": "reset"}})
    with pytest.raises(jf.InputError, match="times of onset, cure would have to be followed"):
        predictor(both, truth).population_survival(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "reader", "earlier"),
    [
        ("reversible", "late", "onset"),
        ("counted", "flare", "flare"),
        ("two clocks", "flare", "flare"),
    ],
)
def test_a_time_with_no_effect_changes_no_prediction(case, reader, earlier):
    """Reset clocks are then followed by slot, and not by age, through loops and counts."""
    hazards, term = CASES[case], f"time_of({earlier})"
    plain, truth, tables = model_of(hazards), truth_of(hazards), study_of(hazards)[:2]
    timed = plain.update(events={reader: f"{plain.events[reader].formula} + {term}"})
    past = table_of([(0, 0.6, "ill" if earlier == "onset" else "flare"), (0.6, 1, "no")])
    counts = [
        at_parameters(model, tables, values).expected_events(None, past, landmark=1, horizon=3)
        for model, values in ((plain, truth), (timed, truth | {reader: truth[reader] | {term: 0}}))
    ]
    assert counts[1]["estimate"].tolist() == pytest.approx(
        counts[0]["estimate"].tolist(), rel=0.003, abs=0.002
    )


@pytest.mark.slow
def test_the_whole_path_with_a_time_of_illness(tmp_path):
    model, truth = illness_and_death("time_of(onset)")
    terms = {"onset": "treated + value(m)", "late": "time_of(onset) + value(m)"}
    model = model.update(
        markers={"m": "y ~ time + treated + (1 | id)"},
        events={k: f"{model.events[k].formula.split('~')[0]}~ {terms[k]}" for k in terms},
    )
    truth["m"] = {
        "Intercept": 0.5,
        "time": 0.2,
        "treated": -0.3,
        "sigma": 0.5,
        "sd(Intercept)": 0.8,
    }
    truth["onset"] |= {"treated": -0.5, "value(m)": 0.5}
    truth["late"] |= {"value(m)": 0.5}
    people = pd.DataFrame({"treated": [0, 1] * 150})
    study = model.simulate(people, truth, visits=[0, 1, 2], follow_up=4, seed=1)
    fit = fitted(model, study)
    assert_recovers(fit, truth)
    assert "fail" not in set(fit.check()["verdict"])
    risks = fit.effect("treated", 2).query("quantity == 'risk' and part == 'total'")
    assert risks.set_index("event").loc["onset", "upper"] < 0
    fit.validate(*study[:2], landmark=1, horizon=3, event="dead")
    fit.export(tmp_path / "model.nc")
    patient = (table[table["id"] == 1] for table in study[:2])
    arguments = dict(zip(("visits", "subjects"), patient, strict=True), landmark=0, horizon=3)
    risks = jf.load(tmp_path / "model.nc").predict(**arguments)["risk"]
    assert risks.tolist() == pytest.approx(fit.predict(**arguments)["risk"].tolist(), abs=0.005)


@pytest.mark.slow
def test_the_calculator_follows_the_time_of_illness(tmp_path):
    predictor(*illness_and_death(QUICK)).export(tmp_path / "model.nc")
    client = TestClient(build(tmp_path / "model.nc"), "http://127.0.0.1:8000")
    patients = [{"landmark": 1, "events": e} for e in ([], [{"event": "onset", "time": 0.9}])]
    question = {"patients": patients, "horizon": [3], "parts": ["states"]}
    answer = client.post("/predict", json=question).json()
    lives = stays_ill(QUICK, 0.9, 1, 3)
    expected = [*states_from_well(QUICK, 1, 3), 0, lives, 1 - lives]
    assert [row["estimate"] for row in answer["states"]] == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(
    ("name", "term", "message"),
    [
        ("late", "time_of(ill)", r"'ill' is a state.*time_of\(onset\)"),
        ("early", "time_of(onset)", "Nobody is at risk of 'early' after 'onset'"),
        ("late", "strata(time_of(onset) > 1)", "only among the terms of a hazard"),
    ],
)
def test_a_time_that_has_no_meaning_is_refused(name, term, message):
    with pytest.raises(jf.InputError, match=message):
        illness_and_death(QUICK)[0].update(events={name: event("dead", term).formula})
