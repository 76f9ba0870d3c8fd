"""A trial's questions, against counterfactual truths and closed forms that are computed here."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from statsmodels.duration.survfunc import survdiff
from support import at_parameters, fitted, model_of, people

import jointfit as jf
from jointfit.arrays import compiling
from jointfit.assess.validation.scores import classified
from jointfit.assess.validation.stacking import on_the_simplex
from jointfit.cli.main import run
from jointfit.data.nonparametric import log_rank

MODEL = model_of("treated + value(m)", "y ~ treated + (1 | id)", "exponential")
Z, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
ARMS = {"a": {"treated": 0}, "b": {"treated": 1}}


def truth(direct=-0.3, through=-0.3):
    marker = {"Intercept": 0, "treated": through, "sigma": 0.5, "sd(Intercept)": 0.8}
    return {"m": marker, "death": {"Intercept": -2, "treated": direct, "value(m)": 1}}


def trial(n=200, seed=1, **effects):
    plan = {"visits": [0, 1, 2], "follow_up": "closes", "seed": seed}
    return MODEL.simulate(people(n), truth(**effects), **plan)


def counterfactual(direct, through, t=4.0):
    """The risk, restricted mean and log cumulative hazard at each of the three worlds."""
    rates = np.exp(-2 + np.array([0, direct, direct + through])[:, None] + 0.8 * Z)
    risk = -np.expm1(-rates * t) @ WEIGHTS
    time = -np.expm1(-rates * t) / rates @ WEIGHTS
    return {"risk": risk, "restricted mean": time, "hazard ratio": np.log(-np.log1p(-risk))}


def parts_of(direct, through):
    for quantity, (none, half, both) in counterfactual(direct, through).items():
        for part, change in {
            "total": both - none,
            "direct": half - none,
            "indirect": both - half,
        }.items():
            yield quantity, part, np.exp(change) if quantity == "hazard ratio" else change


@pytest.fixture(scope="module")
def study():
    return trial()


@pytest.fixture(scope="module")
def fit(study):
    return fitted(MODEL, study)


@pytest.fixture(scope="module")
def exact(study):
    return at_parameters(MODEL, study[:2], truth())


SHARES = [(0, -0.6), (-0.3, -0.3), (-0.6, 0)]


@pytest.mark.parametrize(("direct", "through"), SHARES)
def test_the_parts_of_an_effect(direct, through, study):
    known = at_parameters(MODEL, study[:2], truth(direct, through))
    table = known.effect("treated", 4, over=study.subjects).set_index(["quantity", "part"])
    for quantity, part, expected in parts_of(direct, through):
        assert table.loc[(quantity, part), "estimate"] == pytest.approx(expected, abs=0.002)
    none, half, both = counterfactual(direct, through)["risk"]
    share = table.loc[("proportion mediated", "indirect"), "estimate"]
    assert share == pytest.approx((both - half) / (both - none), abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("direct", "through"), SHARES)
def test_a_fitted_trial_finds_its_counterfactual_truth(direct, through):
    draws = fitted(MODEL, trial(2000, direct=direct, through=through)).effect(
        "treated", 4, keep_draws=True
    )
    for quantity, part, expected in parts_of(direct, through):
        own = draws.query("quantity == @quantity and part == @part")["estimate"]
        assert abs(own.mean() - expected) < 3.5 * own.std(), (quantity, part)


def test_a_proportion_of_opposite_parts_or_of_nothing_is_not_given(study):
    for effects, words in (((0.3, -0.9), "opposite signs"), ((0, 0), "includes 0")):
        table = at_parameters(MODEL, study[:2], truth(*effects)).effect(
            "treated", 4, over=study.subjects
        )
        (row,) = table.query("quantity == 'proportion mediated'").itertuples()
        assert np.isnan(row.estimate)
        assert words in row.note


def test_each_markers_part_adds_up():
    markers = {name: jf.Marker(f"{name} ~ treated + (1 | id)") for name in "mw"}
    death = jf.Event("Surv(end, died) ~ value(m) + value(w)", "exponential")
    model = jf.JointModel(markers, {"death": death}, "t", correlated=False)
    given = {"m": truth()["m"], "w": truth(through=0.5)["m"]}
    given["death"] = {"Intercept": -2, "value(m)": 1, "value(w)": 0}
    tables = model.simulate(people(60), given, visits=[0, 1], follow_up=5, seed=1)[:2]
    table = at_parameters(model, tables, given).effect("treated", 4, over=tables[1])
    risk = table.query("quantity == 'risk'").set_index("part")["estimate"]
    none, _, both = counterfactual(0, -0.3)["risk"]
    assert risk[["through m", "through w", "direct"]].tolist() == pytest.approx(
        [both - none, 0, 0], abs=0.001
    )


def posterior_of(y, landmark, treated):
    m = -0.3 * treated + 0.8 * Z
    weights = (
        WEIGHTS * stats.norm.pdf(y, m, 0.5) * np.exp(-landmark * np.exp(-2 - 0.3 * treated + m))
    )
    return weights / weights.sum()


def test_a_patients_what_if_keeps_their_own_random_effect(exact):
    visit = pd.DataFrame({"id": [1], "t": 0, "y": 1.0, "treated": 0})
    table = exact.predict(visit, landmark=1, horizon=4, scenarios=ARMS).set_index("scenario")
    a, b = (-np.expm1(-3 * np.exp(-2 + s + 0.8 * Z)) @ posterior_of(1, 1, 0) for s in (0, -0.6))
    assert table["risk"].to_dict() == pytest.approx({"a": a, "b": b, "b - a": b - a}, abs=0.001)


def test_a_landmark_for_each_subject(exact):
    visits = pd.DataFrame({"id": [1, 2], "t": 0, "y": 1.0})
    subjects = pd.DataFrame({"id": [1, 2], "treated": 0, "Seen": [0.5, 3]})
    table = exact.predict(visits, subjects, landmark="seen", horizon=4)
    expected = [-np.expm1((s - 4) * np.exp(-2 + 0.8 * Z)) @ posterior_of(1, s, 0) for s in (0.5, 3)]
    assert table["risk"].tolist() == pytest.approx(expected, abs=0.001)
    with pytest.raises(jf.InputError, match="'Seen' is missing for subjects 2"):
        exact.predict(visits, subjects.assign(Seen=[1, None]), landmark="Seen", horizon=4)
    with pytest.raises(jf.InputError, match="Did you mean 'last'"):
        exact.predict(visits, subjects, landmark="lasts", horizon=4)


def test_the_time_to_a_risk(exact):
    visit = pd.DataFrame({"id": [1], "t": 0, "y": 1.0, "treated": 0})
    table = exact.time_to_risk(visit, landmark=1, risk=[0.01, 0.05, 0.5, 0.999])
    risks = -np.expm1(-np.outer(table["ahead"][:3], np.exp(-2 + 0.8 * Z))) @ posterior_of(1, 1, 0)
    assert risks == pytest.approx([0.01, 0.05, 0.5], rel=0.005)
    assert table["time"].iloc[-1] == np.inf
    assert table["note"].iloc[-1].startswith("not reached by")


def test_the_time_to_a_risk_just_after_a_step_in_the_baseline(study):
    event = jf.Event("Surv(end, died) ~ 1", "piecewise", knots=[1])
    given = {"death": {"Intercept": np.log(0.01), "baseline[2]": np.log(10)}}
    model = at_parameters(jf.JointModel(events={"death": event}), (None, study.subjects), given)
    found = model.time_to_risk(pd.DataFrame({"id": [1]}), landmark=0, risk=0.02)["time"].item()
    assert found == pytest.approx(1 + (-np.log(0.98) - 0.01) / 0.1, rel=0.002)


def test_kept_draws_give_each_summary_back(fit, study):
    one = [
        table[table["id"] == study.subjects.query("end > 2")["id"].iloc[0]] for table in study[:2]
    ]
    calls = {
        "risk": lambda **more: fit.predict(*one, landmark=1, horizon=3, **more),
        "mean": lambda **more: fit.forecast(*one, landmark=1, times=3, **more),
        "estimate": lambda **more: fit.population_trajectory(3, **more),
    }
    for name, call in calls.items():
        draws = call(keep_draws=True)
        assert len(draws) == len(fit.draws())
        assert draws[name].mean() == pytest.approx(call()[name].item())
    for name, call in {
        "hazard_ratio": lambda **more: fit.hazard_ratios(**more).query("term == 'treated'"),
        "hazard": lambda **more: fit.baseline_hazard([1], **more),
        "time": lambda **more: fit.time_to_risk(*one, landmark=1, risk=0.05, **more),
        "estimate": lambda **more: fit.estimate("`death: treated`", **more),
    }.items():
        lower = call(keep_draws=True)[name].quantile(0.025)
        assert lower == pytest.approx(call()["lower"].item(), rel=0.002)


def test_a_forecast_of_events_is_the_sum_of_the_risks(fit, study):
    table = fit.forecast_events(horizon=7.5, by="treated", entered="0", lost="0").set_index("group")
    risks = fit.predict(*study[:2], landmark="end", ahead=0.0)["landmark"]
    going = study.subjects[(study.subjects["died"] == 0) & (study.subjects["end"] < 7.5)]
    own = study.visits[study.visits["id"].isin(going["id"])]
    expected = fit.predict(own, going, landmark="end", horizon=7.5)["risk"].sum()
    observed = study.subjects.query("died == 1 and end <= 7.5")
    assert sorted(risks) == pytest.approx(sorted(study.subjects["end"]))
    assert table.loc["all", "observed"] == len(observed)
    # Its futures share 400 draws or fewer, whose own error is about that of the simulation.
    assert table.loc["all", "estimate"] - len(observed) == pytest.approx(
        expected, abs=6 * table.loc["all", "mcse"]
    )
    assert table["estimate"].iloc[1:].sum() == pytest.approx(table.loc["all", "estimate"])


def test_a_forecast_asks_about_those_who_were_censored_long_ago(fit, study):
    subjects = study.subjects.assign(start=np.arange(200) / 70)
    options = {"entered": "start", "subjects": subjects}
    with pytest.raises(jf.InputError, match="mark them with 'lost'"):
        fit.forecast_events(9, **options)
    days = np.sort((subjects["start"] + subjects["end"])[subjects["died"] == 1])
    table = fit.forecast_events(np.nextafter(days, 0), lost="1", **options)
    assert table["estimate"].tolist() == list(range(1, len(days) + 1))


@pytest.mark.slow
def test_dates_dropout_and_accrual_against_a_closed_form():
    """With one constant hazard, the expected count is an integral."""
    rng, start = np.random.default_rng(0), pd.Timestamp("2020-01-01")
    entered, life = rng.integers(0, 300, 2000), np.ceil(rng.exponential(600, 2000))
    end = np.minimum(entered + life, 300)
    days = {"randomised": entered, "seen": end}
    subjects = pd.DataFrame({name: start + pd.to_timedelta(own, "D") for name, own in days.items()})
    subjects = subjects.assign(id=range(2000), died=(entered + life <= 300) * 1)
    events = {"death": jf.Event("Surv(seen, died) ~ 1", "exponential")}
    model = jf.JointModel(events=events, dates={"origin": "randomised", "unit": "days"})
    fit = model.fit(subjects, seed=1, progress=False)
    options = {"subjects": subjects, "dropout": 0.002, "accrue": 600, "rate": 2.0}
    (row,) = fit.forecast_events("2021-05-15", **options).itertuples()
    rate, alive = subjects["died"].sum() / (end - entered).sum(), (1 - subjects["died"]).sum()

    def risk(t):
        return rate / (rate + 0.002) * -np.expm1(-(rate + 0.002) * t)

    expected = subjects["died"].sum() + alive * risk(200) + 2 * integrate.quad(risk, 0, 200)[0]
    assert row.horizon == 500
    assert row.estimate == pytest.approx(expected, abs=4 * row.mcse)
    (row,) = fit.forecast_events(target=round(expected), **options).itertuples()
    assert (
        abs(pd.Timestamp(row.date) - pd.Timestamp("2021-05-15")).days < (row.upper - row.lower) / 6
    )
    assert np.isinf(fit.forecast_events(target=2601, **options)["estimate"].item())


def test_dropout_moves_an_arm_by_its_share_who_left(fit, study):
    found = fit.dropout("treated", 3, [-4, 0, 4])
    left = (study.subjects.query("treated == 1")["end"] < 3).mean()
    difference = fit.summary().query("submodel == 'm' and term == 'treated'")["mean"].item()
    # The share is drawn 2,000 times or more, with an SD of 0.045.
    assert found.table["estimate"].tolist() == pytest.approx(
        difference + left * np.array([-4, 0, 4]), abs=0.016
    )
    assert found.tipping_point()["interval_after"].iloc[-1] == "above 0"


@pytest.mark.slow
@pytest.mark.parametrize("has_deaths", [True, False])
def test_the_arms_leavers_count_from_the_missed_visit(has_deaths):
    """Visits are a little early or late, and survival is followed after a withdrawal."""
    rng, k = np.random.default_rng(0), np.arange(200)
    subjects = pd.DataFrame({"id": k, "arm": np.where(k % 2, "drug", "placebo"), "end": 30.0})
    subjects = subjects.assign(withdrew=(k < np.where(k % 2, 80, 20)) * 1, died=(k > 180) * 1)
    visits = subjects.merge(pd.DataFrame({"t": [0, 2, 4, 12, 24]}), how="cross")
    visits = visits.query("t < 24 or withdrew == 0")
    y = rng.normal(size=200)[visits["id"]] + rng.normal(size=len(visits)) - 2 * (visits["id"] % 2)
    visits = visits[["id"]].assign(t=abs(visits["t"] + rng.uniform(-0.5, 0.5, len(y))), y=y)
    model = jf.JointModel(
        markers={"m": jf.Marker("y ~ I(arm == 'drug') + (1 | id)")},
        events={"death": jf.Event("Surv(end, died) ~ 1", "exponential")} if has_deaths else {},
        time="t",
    )
    fit = fitted(model, (visits, subjects))
    options = {"left": "withdrew == 1", "subjects": subjects} if has_deaths else {}
    for time, shares in ((24, [0.1, 0.4]), (12, [0, 0])):
        (row,) = fit.dropout("arm", time, 0, **options).table.itertuples()
        assert [row.left_reference, row.left_compared] == pytest.approx(shares, abs=0.005)
    assert row.contrast == "arm: drug against placebo"
    assert row.upper < 0


@pytest.mark.slow
def test_the_log_rank_test_is_of_its_two_arms_alone():
    model = jf.JointModel(events={"death": jf.Event("Surv(end, died) ~ arm", "exponential")})
    trials = model.power(
        900,
        {"death": {"Intercept": -1, "arm[b]": 0, "arm[c]": -2}},
        of="arm",
        values=["a", "b"],
        subjects=pd.DataFrame({"arm": list("abc")}),
        follow_up=3,
        replicates=2,
        keep_draws=True,
        progress=False,
    ).query("test == 'log-rank'")
    assert (abs(trials["lower"] + trials["upper"]) / 2 < 4).all()  # it is 9 with c in the reference


def test_dropout_refuses_a_marker_that_ignores_the_arm():
    fit = jf.load(Path(__file__).parents[1] / "posterior/stored/format_4/fit.nc")
    with (
        pytest.warns(jf.ConvergenceWarning),
        pytest.raises(jf.InputError, match="holds the arms equal"),
    ):
        fit.dropout("sex", 1)


def test_visit_wise_means():
    model = model_of(
        marker="y ~ per_visit(t) * treated + (1 | id)", hazard="value(m)", baseline="exponential"
    )
    means = {"Intercept": 1, "per_visit(t)[1]": 2, "per_visit(t)[3]": -1, "treated": 0}
    means |= {
        "per_visit(t)[1]:treated": 0,
        "per_visit(t)[3]:treated": 0.5,
        "sigma": 1,
        "sd(Intercept)": 1,
    }
    given = {"m": means, "death": {"Intercept": -3, "value(m)": 0.1}}
    tables = model.simulate(people(60), given, visits=[0, 1, 3], follow_up=5, seed=1)[:2]
    found = at_parameters(model, tables, given).population_trajectory(
        [0, 1, 2, 3], {"b": {"treated": 1}}
    )
    assert found["estimate"].tolist() == pytest.approx([1, 3, 1.75, 0.5])


def test_the_log_rank_test_against_statsmodels():
    rng = np.random.default_rng(0)
    time, event, group = rng.integers(1, 30, 80) * 1.0, rng.random(80) < 0.7, rng.random(80) < 0.5
    assert log_rank(0 * time, time, event, group) ** 2 == pytest.approx(
        survdiff(time, event, group)[0]
    )


def test_sensitivity_specificity_and_net_benefit():
    risk, case = np.array([0.1, 0.2, 0.3, 0.6]), np.array([False, True, False, True])
    found = classified(risk, case, np.array([0.2, 0.5]))(np.array([1, 2, 3, 4.0]))
    assert found["sensitivity"] == pytest.approx([1, 4 / 6])
    assert found["specificity"] == pytest.approx([1 / 4, 1])
    assert found["net benefit"] == pytest.approx([(6 - 3 / 4) / 10, 0.4])


def test_stacking_weights_are_the_least_squares_ones():
    errors = np.random.default_rng(0).normal(size=(2, 50)) * [[1], [2]]
    best = np.linalg.solve(errors @ errors.T, np.ones(2))
    worse = np.vstack([errors, 3 * errors[0]])
    assert on_the_simplex(worse) == pytest.approx([*best / best.sum(), 0])


@pytest.mark.slow
def test_a_stack_prefers_the_model_with_the_marker(fit, study):
    blind = fitted(MODEL.update(events={"death": "Surv(end, died) ~ treated"}), study)
    found = jf.stack(joint=fit, blind=blind, folds=2, progress=False)
    assert found.weights["joint"] > 0.5
    options = {"landmark": 1, "horizon": 3}
    risks = [own.predict(*study[:2], **options)["risk"] for own in (fit, blind)]
    expected = np.dot(found.weights, risks)
    assert found.predict(*study[:2], **options)["risk"].tolist() == pytest.approx(
        expected, nan_ok=True
    )


def test_power_stops_at_its_events_and_compiles_once(monkeypatch, fit):
    plan = {"of": "treated", "visits": [0, 1, 2], "follow_up": 6, "accrual": 6, "progress": False}
    built, keep = [], compiling.kept
    monkeypatch.setattr(compiling, "kept", lambda *given: built.append(given[0]) or keep(*given))
    trials = MODEL.power(150, truth(-1.5, -1), events=25, replicates=6, keep_draws=True, **plan)
    assert sum("hmc._advance" in text for text in built) == 1
    assert (trials["events"] == 25).all()
    assert trials["duration"].nunique() == 6
    assert set(trials["test"]) == {
        "m: treated",
        "death: treated",
        "death: value(m)",
        "total effect",
        "log-rank",
    }
    assert (trials.query("test == 'log-rank'")["upper"] < 0).all()
    assert "assurance" in MODEL.power(150, fit, replicates=2, **plan)


def test_the_commands(fit, study, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit.save("fit.nc")
    study.visits.query("id < 3").to_csv("visits.csv", index=False)
    study.subjects.query("id < 3").to_csv("subjects.csv", index=False)
    tables = "--visits visits.csv --subjects subjects.csv --landmark 0.1"
    for line, expected in {
        "effect fit.nc --of treated --horizon 4": fit.effect("treated", 4),
        "forecast-events fit.nc --horizon 7 --entered 0 --lost 0": fit.forecast_events(
            7, entered="0", lost="0"
        ),
        "dropout fit.nc --of treated --time 3 --plot d.png": fit.dropout("treated", 3).table,
    }.items():
        assert run([*line.split(), "--format", "csv"]) == 0
        (tmp_path / "out.csv").write_text(capsys.readouterr().out)
        assert pd.read_csv("out.csv")["lower"].tolist() == pytest.approx(
            expected["lower"].tolist(), nan_ok=True
        )
    for line, word in {
        f"predict fit.nc {tables} --table time --risk 0.1 0.999 --format json": '"time": null',
        f"predict fit.nc {tables} --horizon 3 --what-if treated=1": "what if - as is",
        "table mine=fit.nc --per value(m)=sd --p-positive": "per SD",
    }.items():
        assert run(line.split()) == 0
        assert word in capsys.readouterr().out


@pytest.mark.slow
def test_power_has_a_row_for_a_shared_coefficient():
    unknown = {"parameters": {"c": "~ 1"}, "priors": {"c[Intercept]": "normal(0, 2)"}}
    events = {
        "a": jf.Event("Surv(end, cause == 1) ~ I(c * treated)", "exponential", **unknown),
        "b": jf.Event("Surv(end, cause == 2) ~ I(c * treated)", "exponential"),
    }
    trials = jf.JointModel(events=events).power(
        400,
        {"a": {"Intercept": -1, "c[Intercept]": -1}, "b": {"Intercept": -1}},
        of="treated",
        event="a",
        follow_up=3,
        replicates=2,
        keep_draws=True,
        progress=False,
    )
    shared = trials.query("test == 'a: c[Intercept]'")
    assert shared["truth"].tolist() == [-1, -1]
    assert shared["estimate"].tolist() == pytest.approx([-1, -1], abs=0.5)  # 4 SEs
