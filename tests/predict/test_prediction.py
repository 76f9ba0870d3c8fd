"""Risks against exact values and independent integrals, and what must not change them."""

import io
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special
from support import (
    LINE,
    MARKER_TRUTH,
    at_parameters,
    cohort,
    fitted,
    model_of,
    pbc_model,
    pbc_parameters,
    small_study,
)

import jointfit as jf
from jointfit.arrays import compiling
from jointfit.cli.main import run
from jointfit.data.assemble import assemble
from jointfit.learning.learn import learn
from jointfit.predict import conditional

# Gauss-Hermite rules in separate NumPy code: P(T <= 5) and P(T <= 8) for ids 2, 4, 5 and 7.
EXACT = [
    (
        "value(bili)",
        1.35,
        1.1,
        [0.08153, 0.23230, 0.22586, 0.57001, 0.11233, 0.32208, 0.06826, 0.18845],
    ),
    (
        "I(value(bili)**2)",
        0.4,
        1.1,
        [0.05177, 0.14736, 0.09126, 0.34994, 0.04569, 0.20116, 0.04766, 0.12118],
    ),
    (
        "value(bili)",
        1.35,
        0.6,
        [0.02486, 0.07121, 0.07316, 0.22449, 0.03471, 0.10722, 0.02063, 0.05347],
    ),
]


@pytest.mark.parametrize(("term", "alpha", "shape", "expected"), EXACT)
def test_exact_risks_on_pbc(term, alpha, shape, expected):
    tables = jf.datasets.pbc()
    model = at_parameters(pbc_model(term), tables, pbc_parameters(term, alpha, shape))
    found = model.predict(
        *(t[t["id"].isin([2, 4, 5, 7])] for t in tables), landmark=2, horizon=[5, 8]
    )
    assert " ".join(found) == "id event landmark horizon risk lower upper mcse note"
    assert found["risk"].tolist() == pytest.approx(expected, abs=0.002)


def on_a_grid(t, y, log_weight, quantity):
    """The posterior mean of a quantity of (intercept, slope), by brute force."""
    a, b = np.meshgrid(np.linspace(-8, 14, 700), np.linspace(-4, 2, 700))
    d = np.stack([a - 0.5, b - 0.18], -1)
    log = -0.5 * np.einsum(
        "...i,ij,...j", d, np.linalg.inv([[1, 0.07], [0.07, 0.033]]), d
    ) + log_weight(a, b)
    log -= sum((yk - a - b * tk) ** 2 for tk, yk in zip(t, y, strict=True)) / (2 * 0.35**2)
    return (special.softmax(log) * quantity(a, b)).sum()


def total(level, alpha, low, high):
    return lambda a, b: (
        np.exp(level + alpha * (a + b * low))
        * (high - low)
        * special.exprel(alpha * b * (high - low))
    )


def patient(t, y, **columns):
    return pd.DataFrame({"id": "new", "t": t, "y": y}), pd.DataFrame({"id": ["new"], **columns})


@pytest.mark.parametrize(
    ("t", "y"), [([0, 1], [0.2, 0.9]), ([], []), ([0.0], [9.0])], ids=["usual", "unmeasured", "far"]
)
def test_a_subject_who_is_usual_unmeasured_or_far_from_the_population(t, y):
    model = at_parameters(
        model_of("value(m)", baseline="exponential"),
        small_study(),
        {"m": MARKER_TRUTH, "death": {"Intercept": -4, "value(m)": 1.3}},
    )

    def survived(a, b):
        return -total(-4, 1.3, 0, 4)(a, b)

    asked = {"landmark": 4, "confirmed": ["unlike_study"]}
    risk = model.predict(*patient(t, y), horizon=5, **asked)["risk"].item()
    assert risk == pytest.approx(
        on_a_grid(t, y, survived, lambda a, b: -np.expm1(-total(-4, 1.3, 4, 5)(a, b))), abs=0.002
    )
    forecast = model.forecast(*patient(t, y), times=5, **asked).iloc[0]
    spread = (forecast["upper"] - forecast["lower"]) / 4
    assert forecast["mean"] == pytest.approx(
        on_a_grid(t, y, survived, lambda a, b: a + 5 * b), abs=4 * spread / 256**0.5
    )
    for bound, share in (("lower", 0.025), ("upper", 0.975)):
        assert on_a_grid(
            t, y, survived, lambda a, b, bound=bound: a + 5 * b < forecast[bound]
        ) == pytest.approx(share, abs=0.02)


@pytest.fixture(scope="module")
def competing():
    events = {
        name: jf.Event(f"Surv(entry, end, arm == '{level}') ~ value(m)", "exponential", role=role)
        for name, level, role in (
            ("first", "a", "event"),
            ("second", "b", "event"),
            ("loss", "c", "censoring"),
        )
    }
    truth = {
        "m": MARKER_TRUTH,
        "first": {"Intercept": -3, "value(m)": 1},
        "second": {"Intercept": -2, "value(m)": -0.5},
        "loss": {"Intercept": -2, "value(m)": 0.8},
    }
    visits, subjects = small_study()
    return at_parameters(
        jf.JointModel({"m": jf.Marker(LINE)}, events, "t"),
        (visits, subjects.assign(entry=subjects["id"] % 2)),
        truth,
    )


def test_competing_risks_after_delayed_entry_with_a_censoring_hazard(competing):
    def stayed(a, b):
        return -total(-3, 1, 0, 3)(a, b) - total(-2, -0.5, 0, 3)(a, b) - total(-2, 0.8, 1, 3)(a, b)

    def alive(a, b, t):
        return np.exp(-total(-3, 1, 3, t)(a, b) - total(-2, -0.5, 3, t)(a, b))

    def first(a, b):
        return integrate.fixed_quad(
            lambda t: (
                np.exp(-3 + a[..., None] + b[..., None] * t) * alive(a[..., None], b[..., None], t)
            ),
            3,
            7,
            n=12,
        )[0]

    found = competing.predict(*patient([1], [1.0], entry=1), landmark=3, horizon=7)
    assert found["event"].tolist() == ["first", "second"]
    assert found["risk"][0] == pytest.approx(on_a_grid([1], [1], stayed, first), abs=0.002)
    assert found["risk"].sum() + on_a_grid(
        [1], [1], stayed, lambda a, b: alive(a, b, 7)
    ) == pytest.approx(1, abs=0.002)


def test_population_survival_incidence_and_restricted_mean(competing):
    table = competing.population_survival([2, 6], over=pd.DataFrame({"id": [1], "entry": 0}))

    def incidence(level, alpha, time):
        def given_effects(a, b):
            def density(t):
                lines = a[..., None], b[..., None]
                cumulative = total(-3, 1, 0, t)(*lines) + total(-2, -0.5, 0, t)(*lines)
                return np.exp(level + alpha * (lines[0] + lines[1] * t) - cumulative)

            return integrate.fixed_quad(density, 0, time, n=12)[0]

        return on_a_grid([], [], lambda a, b: 0, given_effects)

    incidences = table.query("quantity == 'incidence' and time == 6").set_index("event")
    assert incidences["estimate"].to_dict() == pytest.approx(
        {"first": incidence(-3, 1, 6), "second": incidence(-2, -0.5, 6)}, abs=0.001
    )

    def survival(t):
        return on_a_grid(
            [],
            [],
            lambda a, b: 0,
            lambda a, b: np.exp(-total(-3, 1, 0, t)(a, b) - total(-2, -0.5, 0, t)(a, b)),
        )

    found = table.query("time == 6").set_index("quantity")["estimate"]
    assert found["survival"] == pytest.approx(survival(6), abs=0.001)
    assert found["restricted mean"] == pytest.approx(
        integrate.fixed_quad(np.vectorize(survival), 0, 6, n=6)[0], abs=0.006
    )


def test_a_binary_marker_an_area_and_a_covariate_that_changes(monkeypatch):
    visits, subjects = small_study()
    rows = pd.concat(
        [subjects.assign(start=0, end=1, died=0), subjects.assign(start=1, x=-subjects["x"])]
    )
    description = model_of(
        "x + area(m)",
        jf.Marker("y > 1 ~ 1 + (1 | id)", "bernoulli"),
        "exponential",
        "start, end, died",
    )
    truth = {
        "m": {"Intercept": -0.5, "sd(Intercept)": 2},
        "death": {"Intercept": -2.5, "x": 0.6, "area(m)": 0.15},
    }
    model, m = at_parameters(description, (visits, rows), truth), np.linspace(-12, 12, 2001)

    def part(x, low, high):
        return (
            np.exp(-2.5 + 0.6 * x + 0.15 * m * low)
            * (high - low)
            * special.exprel(0.15 * m * (high - low))
        )

    weights = (
        np.exp(-((m + 0.5) ** 2) / 8 - part(0, 0, 1) - part(2, 1, 2))
        * special.expit(m) ** 2
        * special.expit(-m)
    )
    history = (
        patient([0, 1, 2], [2, 0, 2])[0],
        pd.DataFrame({"id": "new", "start": [0, 1, 3], "x": [0, 2, 50]}),
    )
    assert model.predict(*history, landmark=2, horizon=4)["risk"].item() == pytest.approx(
        weights @ -np.expm1(-part(2, 2, 4)) / weights.sum(), abs=0.002
    )
    mean = model.population_trajectory(1, {"set": {"x": 0}})["estimate"].item()
    assert mean == pytest.approx(
        special.softmax(-((m + 0.5) ** 2) / 8) @ special.expit(m), abs=1e-6
    )

    built, kept = [], compiling.kept
    monkeypatch.setattr(compiling, "kept", lambda *args: built.append(1) or kept(*args))
    for count in range(4, 9):
        model.predict(patient(np.linspace(0, 2, count), 2.0)[0], history[1], landmark=2, horizon=4)
    assert len(built) <= 2  # finer rules at most, not one for each count


@pytest.fixture(scope="module")
def study():
    visits, subjects = cohort(250, 19, lambda t, m, s: -3.5 - 0.5 * s["treated"].to_numpy() + m)
    visits["y"] -= 0.1 * visits["t"] * (visits["id"] % 2)
    subjects["arm"] = np.where(subjects["treated"], "new", "old")
    # Values that could only come from one subject: the oldest, the longest followed, a marker.
    subjects.loc[subjects["age"].idxmax(), "age"] = 97.531975
    subjects.loc[subjects["end"].idxmax(), "end"] = 12.345678
    visits.loc[0, "y"] = 4.8648648
    return tuple(
        table.assign(id="PATIENT-" + table["id"].astype(str)) for table in (visits, subjects)
    )


@pytest.fixture(scope="module")
def fit(study):
    return fitted(
        model_of(
            "arm + ns(age, 2) + value(m)", "y ~ ns(t, 2) + t:I(arm == 'new') + (t | id)", "pspline"
        ),
        study,
    )


def some(study, ids):
    return tuple(table[table["id"].isin([f"PATIENT-{k}" for k in ids])] for table in study)


def test_later_data_the_batch_and_the_order_change_nothing(fit, study):
    options = {"landmark": 2, "horizon": [4, 8]}
    batch = fit.predict(
        *(table.sample(frac=1, random_state=1) for table in some(study, range(40))), **options
    )
    for k in (0, 7, 39):
        visits, subjects = some(study, [k])
        alone = fit.predict(visits[visits["t"] <= 2], subjects[["id", "arm", "age"]], **options)
        pd.testing.assert_frame_equal(
            alone, batch[batch["id"] == f"PATIENT-{k}"].reset_index(drop=True), rtol=1e-9
        )


def test_the_last_visit_as_landmark_and_the_two_kinds_of_interval(fit, study):
    visits, subjects = some(study, [3])
    visits = visits[visits["t"] < 4]
    last = fit.predict(visits, subjects, landmark="last", ahead=3)
    pd.testing.assert_frame_equal(
        last,
        fit.predict(visits, subjects, landmark=visits["t"].max(), horizon=visits["t"].max() + 3),
    )
    wide = fit.predict(visits, subjects, landmark="last", ahead=3, with_effects=True)
    assert (
        wide["lower"][0] < last["lower"][0] < last["risk"][0] < last["upper"][0] < wide["upper"][0]
    )
    every = fit.predict(visits, subjects, landmark="last", ahead=3, draws=10_000)
    assert last["risk"][0] == pytest.approx(every["risk"][0], abs=conditional.TOLERANCE * 2)
    assert fit.predict(None, subjects, landmark=0, horizon=0)["risk"].item() == 0


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"arm": "New"}, {}, "New.*a level that the model was not fitted with"),
        ({"age": np.nan}, {}, "'age' is missing"),
        ({}, {"horizon": 20}, "past the study's last follow-up"),
        ({}, {"horizon": 1}, "before the landmark"),
        ({}, {"ahead": 1}, "either"),
    ],
)
def test_refusals(fit, study, change, options, message):
    visits, subjects = some(study, [0])
    with pytest.raises(jf.InputError, match=message):
        fit.predict(visits, subjects.assign(**change), **{"landmark": 2, "horizon": 5} | options)


def test_data_in_another_unit_and_a_horizon_that_is_late_for_some(fit, study):
    visits, subjects = some(study, [0, 1])
    second, options = visits["id"] == "PATIENT-1", {"landmark": 2, "horizon": 5}
    with pytest.raises(jf.InputError, match="subjects PATIENT-1 .* plausible"):
        fit.predict(visits.assign(y=visits["y"] + 100 * second), subjects, **options)
    with pytest.raises(jf.InputError, match="study's unit"):
        fit.predict(visits.assign(t=365 * visits["t"]), subjects, **options)
    with pytest.raises(jf.InputError, match=r"That is so for subjects PATIENT-1\."):
        fit.predict(visits.assign(t=6.0 * second), subjects, landmark="last", ahead=7)


def test_those_dead_by_the_landmark_get_no_risk_and_a_reason(fit, study):
    visits, subjects = some(study, range(30))
    table = fit.predict(visits, subjects, landmark=4, horizon=6)
    dead = subjects.query("end <= 4 and died == 1")["id"]
    assert set(table["id"][table["risk"].isna()]) == set(dead) != set()
    assert table["note"][table["risk"].isna()].str.contains("had the event 'death'").all()


@pytest.mark.slow
def test_intervals_are_those_of_all_the_draws(fit, study):
    """Against the same integrals at every draw, and whatever the order of the draws."""
    posterior, arms = fit._posterior, {"old": {"arm": "old"}, "new": {"arm": "new"}}

    def ends(model, **options):
        risks = model.predict(*some(study, [3, 4]), landmark=1, horizon=6, **options)
        means = model.population_survival(6, arms, over=study[1][:1], **options)
        return pd.concat([risks, means])[["lower", "upper"]].to_numpy()

    exact = ends(fit, draws=len(posterior.pooled))
    allowed = np.maximum(0.1 * np.diff(exact) / 3.92, 0.002)  # as the manual states
    for seed in range(10):
        shuffled = np.random.default_rng(seed).permutation(posterior.values, axis=1)
        assert (abs(ends(jf.Fit(replace(posterior, values=shuffled))) - exact) < allowed).all()


def test_a_forecast_names_its_scale_and_gives_measured_units():
    tables = jf.datasets.pbc()
    model = at_parameters(pbc_model("value(bili)"), tables, pbc_parameters("value(bili)", 1.35, 1))
    one = [table[table["id"] == 4] for table in tables]
    row = model.forecast(*one, landmark=3, times=3).iloc[0]
    assert (row["scale"], row["column"]) == ("log(bilirubin)", "bilirubin")
    assert row["measured_lower"] == pytest.approx(np.exp(row["lower"]))
    assert row["measured"] == pytest.approx(np.exp(row["mean"]), rel=0.02)
    for with_effects, said in ((False, "parameters alone"), (True, "All include")):
        figure = model.plot.patient(*one, landmark=3, horizon=6, with_effects=with_effects)
        assert said in figure.get_supxlabel()
    seen = one[0].query("year <= 3")["bilirubin"]
    assert figure.axes[0].lines[1].get_ydata() == pytest.approx(seen.to_numpy())


def test_a_scenario_sets_a_column_in_every_spelling():
    description = model_of("x + value(m)", "y ~ t + X:t + (t | id)", "exponential")
    truth = {"m": MARKER_TRUTH | {"X:t": -0.2}, "death": {"Intercept": -3, "x": 0, "value(m)": 1}}
    model = at_parameters(description, small_study(), truth)
    table = model.population_trajectory(5, {"old": {"x": 0}, "new": {"x": 1}})
    assert table["estimate"].iloc[-1] == pytest.approx(-1)


def test_extrapolation_on_request(fit, study):
    """The data end just after 12, and the risk goes on rising after that."""
    table = fit.predict(*some(study, [3]), landmark=2, horizon=[12, 13, 20], extrapolate=True)
    assert (np.diff(table["risk"]) > 0).all()


def test_a_contrast_includes_what_treatment_does_through_the_marker():
    description = model_of("x + value(m)", "y ~ t + t:x + (t | id)", "exponential")
    truth = {"m": MARKER_TRUTH | {"t:x": -0.2}, "death": {"Intercept": -3, "x": 0, "value(m)": 1}}
    table = at_parameters(description, small_study(), truth).population_survival(
        6, {"old": {"x": 0}, "new": {"x": 1}}
    )

    def gain(a, b):
        return np.exp(-total(-3, 1, 0, 6)(a, b - 0.2)) - np.exp(-total(-3, 1, 0, 6)(a, b))

    found = table.query("scenario == 'new - old' and quantity == 'survival'")["estimate"].item()
    assert found == pytest.approx(on_a_grid([], [], lambda a, b: 0, gain), abs=0.001)


def test_contrasts_and_expressions_of_a_fit(fit):
    arms = {"old": {"arm": "old"}, "new": {"arm": "new"}}
    survival = (
        fit.population_survival(6, arms).query("quantity == 'survival'").set_index("scenario")
    )
    assert survival.loc["new - old", "estimate"] == pytest.approx(
        survival["estimate"].diff()["new"]
    )
    gap = fit.population_trajectory(6, arms).set_index("scenario").loc["new - old", "estimate"]
    slope = fit.estimate("6 * `t:I(arm == 'new')`").iloc[0]
    assert gap == pytest.approx(slope["mean"], rel=1e-6)
    assert slope["p_positive"] < 0.05
    assert fit.hazard_ratios().set_index("term")["effect"][["arm[old]", "value(m)"]].tolist() == [
        "direct",
        "association",
    ]
    with pytest.raises(jf.InputError, match="`m: Intercept`, `death: Intercept`"):
        fit.estimate("Intercept")


def test_pooling_adds_the_variance_between_imputations(fit, study):
    imputed = (study[0], study[1].assign(age=np.roll(study[1]["age"], 1) * 0.9))
    with pytest.raises(jf.InputError, match="constants=first_fit.constants"):
        jf.pool([fit, replace_constants(fit, imputed)])
    other = fitted(fit.model, imputed, constants=fit.constants)
    pooled, parts = jf.pool([fit, other]).summary(), [fit.summary(), other.summary()]
    means, sds = (np.array([part[column] for part in parts]) for column in ("mean", "sd"))
    # Only thinning to a common length separates the two, so the error is Monte Carlo error.
    assert (np.abs(pooled["mean"] - means.mean(0)) < 3.5 * sds.mean(0) / 400**0.5).all()
    assert pooled["sd"].to_numpy() == pytest.approx(
        np.sqrt((sds**2).mean(0) + means.var(0)), rel=3.5 / 800**0.5
    )


def replace_constants(fit, study):
    estimates = fit._posterior
    return jf.Predictor(
        replace(estimates, frozen=learn(fit.model, assemble(fit.model, *study)[0])[0])
    )


PLANTED = ("PATIENT", "97.5319", "12.3456", "4.86486")


@pytest.mark.slow
def test_an_export_predicts_the_same_in_a_fresh_process_and_holds_no_subject(fit, study, tmp_path):
    fit.save(tmp_path / "fit.nc")
    assert run(["export", str(tmp_path / "fit.nc"), "--out", str(tmp_path / "model.nc")]) == 0
    for name, table in zip("vs", some(study, [0, 1]), strict=True):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    command = (
        "-m jointfit predict model.nc --visits v.csv --subjects s.csv --landmark 2 --horizon 4 8 "
        "--format csv"
    )
    printed = subprocess.run(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    ).stdout
    expected = fit.predict(*some(study, [0, 1]), landmark=2, horizon=[4, 8])
    pd.testing.assert_frame_equal(
        pd.read_csv(io.BytesIO(printed), keep_default_na=False), expected, rtol=1e-9
    )

    def traces(path):
        content = path.read_bytes()
        numbers = [np.float64(x).tobytes() for x in (97.531975, 12.345678, 4.8648648)]
        return [trace for trace in (*map(str.encode, PLANTED), *numbers) if trace in content]

    assert len(traces(tmp_path / "fit.nc")) >= 4
    assert traces(tmp_path / "model.nc") == []
    with h5py.File(tmp_path / "model.nc") as file:
        assert set(file) == {"posterior", "diagnostics"}
    assert run(["check", str(tmp_path / "model.nc")]) == 2
    fit.report(tmp_path / "report.html")
    assert traces(tmp_path / "report.html") == []


def test_every_picture_draws(fit, study):
    figures = [
        fit.plot.forest(),
        fit.plot.baseline(),
        fit.plot.traces(),
        fit.plot.trajectories(["PATIENT-3", "PATIENT-5"]),
        fit.plot.population(fit.population_trajectory()),
        fit.plot.patient(*some(study, [3]), landmark=[1, 2], horizon=8),
    ]
    assert [len(figure.axes) for figure in figures] == [1, 1, len(fit.summary()), 2, 1, 4]
    assert figures[3].axes[0].lines[1].get_ydata().tolist() == some(study, [3])[0]["y"].tolist()
    assert len(fit.plot.trajectories("PATIENT-3").axes) == 1
    assert "<td>value(m)</td>" in fit._repr_html_()


def test_a_column_of_the_visits_is_not_needed_of_a_subject_with_none(tmp_path):
    visits, subjects = cohort(100, 22, lambda t, m, s: -3 + m)
    visits = visits.assign(lab=np.where(visits.index % 2, "here", "there")).query("id > 0")
    fit = fitted(
        model_of("value(m)", jf.Marker(LINE, sigma="~ lab"), "exponential"), (visits, subjects)
    )
    fit.save(tmp_path / "fit.nc")
    loaded = jf.load(tmp_path / "fit.nc")
    np.testing.assert_equal(vars(loaded._posterior.study), vars(fit._posterior.study))
    assert loaded.predictive_check(replicates=20).table["replicated"].notna().all()
    options = {"landmark": 1, "horizon": 3}
    in_batch = fit.predict(visits.query("id < 3"), subjects[:3], **options)["risk"][0]
    assert fit.predict(None, subjects[:1], **options)["risk"].item() == pytest.approx(in_batch)


def test_later_rows_of_one_table_and_a_population_that_counts_every_subject():
    truth = {"m": MARKER_TRUTH, "death": {"Intercept": -2, "x": 1}}
    model = at_parameters(model_of("x", baseline="exponential"), small_study(), truth)
    table = pd.DataFrame({"id": 1, "t": [0, 1, 3], "y": 0.0, "x": [0.5, 0.5, 9]})
    assert model.predict(table, landmark=2, horizon=4)["risk"].item() == pytest.approx(
        -np.expm1(-2 * np.exp(-1.5))
    )
    people = pd.DataFrame({"id": range(5000), "x": np.random.default_rng(0).normal(size=5000)})
    survival = model.population_survival(3, over=people)["estimate"][0]
    assert survival == pytest.approx(np.exp(-3 * np.exp(people["x"] - 2)).mean(), rel=1e-9)


def test_log_time_has_no_value_at_zero():
    visits, subjects = small_study()
    truth = {
        "m": {"Intercept": 0, "log(t)": 1, "sigma": 1, "sd(Intercept)": 1},
        "death": {"Intercept": -2},
    }
    model = at_parameters(
        model_of("1", "y ~ log(t) + (1 | id)", "exponential"),
        (visits.query("t > 0"), subjects),
        truth,
    )
    table = model.population_trajectory()
    assert table["estimate"].to_numpy() == pytest.approx(np.log(table["time"]))
    with pytest.raises(jf.InputError, match="infinite or undefined"):
        model.population_trajectory(0)
