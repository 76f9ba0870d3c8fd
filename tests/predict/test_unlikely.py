"""New patients are judged by the fitted model, and ordinary ones pass."""

import re

import numpy as np
import pytest
from support import MARKER_TRUTH, at_parameters, pbc_model, pbc_parameters, people

import jointfit as jf

VISITS, SUBJECTS = jf.datasets.pbc()
ASKED = {"landmark": 2, "horizon": 5}


def patient(column, change, rows=slice(-1, None), table=0):
    tables = [VISITS.query("id == 4 and year <= 2").copy(), SUBJECTS.query("id == 4").copy()]
    chosen = tables[table].index[rows]
    tables[table].loc[chosen, column] = change(tables[table].loc[chosen, column])
    return tables


@pytest.fixture(scope="module")
def fit():
    markers = {
        "bili": jf.Marker("log(bilirubin) ~ year + (year | id)"),
        "alb": jf.Marker("albumin ~ year + (1 | id)"),
    }
    event = jf.Event("Surv(years, status == 'dead') ~ age + value(bili) + value(alb)", "weibull")
    model = jf.JointModel(markers, {"death": event}, "year")
    return model.fit(VISITS, SUBJECTS, seed=1, progress=False)


@pytest.fixture(scope="module")
def exported(fit, tmp_path_factory):
    fit.export(path := tmp_path_factory.mktemp("export") / "model.nc")
    return jf.load(path)


SLIPS = {
    "albumin ten times too small": ("albumin", lambda y: y / 10),
    "an albumin under any in the study": ("albumin", lambda y: 0.45),
    "every albumin ten times too small": ("albumin", lambda y: y / 10, slice(None)),
    "albumin with a digit too many": ("albumin", lambda y: y + 10),
    "the last bilirubin a thousand times too small": ("bilirubin", lambda y: y / 1000),
    "the first bilirubin a hundred times too large": ("bilirubin", lambda y: y * 100, slice(1)),
    "a child": ("age", lambda age: 5.0, slice(None), 1),
}


@pytest.mark.parametrize("slip", SLIPS.values(), ids=SLIPS)
def test_a_slip_is_doubted_by_a_fit_and_by_its_export(fit, exported, slip):
    entry = f'confirmed = ["unlike_study: {slip[0]}"]'
    for model in (fit, exported):
        with pytest.raises(jf.InputError, match=f"(?s)subjects 4\\b.*{re.escape(entry)}"):
            model.predict(*patient(*slip), **ASKED)


def test_every_use_of_a_history_is_guarded(fit):
    tables = patient("bilirubin", lambda y: y / 100)
    visits = VISITS.query("id < 200").copy()
    visits.loc[tables[0].index, "bilirubin"] = tables[0]["bilirubin"]
    for call in (
        lambda: fit.forecast(*tables, landmark=2, times=3),
        lambda: fit.time_to_risk(*tables, landmark=2),
        lambda: fit.plot.patient(*tables, **ASKED),
        lambda: fit.validate(visits, SUBJECTS.query("id < 200"), **ASKED),
    ):
        with pytest.raises(jf.InputError, match=r"Subject 4 has 0\.032 at year 1\.996"):
            call()


def test_a_doubt_can_be_confirmed_and_a_later_slip_does_not_count(exported):
    tables = patient("bilirubin", lambda y: y / 100)
    assert exported.predict(*tables, **ASKED, confirmed=["unlike_study: bilirubin"])["risk"][0] > 0
    assert exported.predict(*tables, landmark=1.5, horizon=5)["risk"][0] > 0


def test_a_surprise_that_the_study_also_had_is_noted(exported):
    odd = exported.predict(*patient("bilirubin", lambda y: y * 17.1), **ASKED)
    assert "'bilirubin' is 54.72 where about" in odd["note"][0]
    assert (
        "expected" not in exported.predict(*patient("bilirubin", lambda y: y), **ASKED)["note"][0]
    )


def test_a_patient_sicker_than_any_in_the_study_passes(exported):
    tables = patient("bilirubin", lambda y: [20.0, 28, 38, 55], slice(None))
    assert exported.predict(*tables, **ASKED)["risk"][0] > 0.9


def test_the_study_passes_with_its_heavy_tails(exported):
    """One albumin of 8.01 is 12 SDs from its prediction."""
    from jointfit.data.history import read_history
    from jointfit.predict.unlikely import unlikely_measurements

    estimates = exported._estimates
    for landmark in (0, 1, 3, 6, "last"):
        history = read_history(
            exported.model, VISITS, SUBJECTS, landmark, estimates.frozen.constants
        )
        assert not any(one.is_doubt for one in unlikely_measurements(estimates, history.study))


def test_a_fit_does_not_doubt_what_it_was_fitted_to(fit):
    """In a large study the worst subjects are beyond the limits. Here the limits are taken away."""
    from dataclasses import replace

    record = {key: value for key, value in fit.sampling.items() if key != "surprise_limits"}
    strict = jf.Fit(replace(fit._posterior, record=record))
    (worst,) = VISITS.loc[VISITS["albumin"] > 8, "id"]
    tables = [table[table["id"] == worst] for table in (VISITS, SUBJECTS)]
    strict.predict(*tables, landmark="last", ahead=0.1, extrapolate=True)
    with pytest.raises(jf.InputError, match="8.01"):
        strict.predict(*(t.assign(id=999) for t in tables), landmark="last", ahead=0.1)


@pytest.mark.parametrize(
    ("column", "values", "doubted", "plausible"),
    [
        ("log(x)", lambda rng: rng.lognormal(1, 1.5, 312), [1e-5, 1e5], [0.02, 300]),
        ("x", lambda rng: rng.uniform(0, 10, 312), [-1, 150], [0, 11]),
        ("x", lambda rng: rng.normal(170, 10, 312), [1.7, 17, 67, 1700], [135, 210]),
    ],
)
def test_a_covariate_is_judged_on_its_own_scale(column, values, doubted, plausible):
    term = f"{column} + value(bili)"
    parameters = pbc_parameters("value(bili)", 1.35, 1.1)
    parameters["death"][column] = 0
    subjects = SUBJECTS.assign(x=values(np.random.default_rng(0)))
    model = at_parameters(pbc_model(term), (VISITS, subjects), parameters)
    for x in doubted:
        with pytest.raises(jf.InputError, match="unlike_study: x"):
            model.predict(None, subjects.head(1).assign(x=x), landmark=0, horizon=1)
    several = subjects.head(len(plausible)).assign(x=plausible)
    assert model.predict(None, several, landmark=0, horizon=1)["risk"].between(0, 1).all()


SPREAD = {term: value for term, value in MARKER_TRUTH.items() if term != "sigma"}
VARIABILITY = {"log_sigma[Intercept]": -1, "sd(log_sigma[Intercept])": 0.5}
VARIABILITY |= {"cor(Intercept, log_sigma[Intercept])": 0, "cor(t, log_sigma[Intercept])": 0}


@pytest.mark.parametrize(
    ("options", "truth"),
    [
        ({}, {"sigma": 0.35}),
        ({"lower": 0}, {"sigma": 0.35}),
        ({"sigma": "~ 1 + (1 | id)"}, VARIABILITY),
        ({"family": "student_t"}, {"sigma": 0.35, "nu": 3}),
        ({"family": "negative_binomial"}, {"size": 2}),
        ({"family": "zero_inflated_poisson"}, {"logit_zero[Intercept]": -1}),
        ({"family": "hurdle_lognormal"}, {"sigma": 0.35, "logit_zero[Intercept]": -1}),
        ({"family": "beta"}, {"precision": 30}),
        ({"family": "binomial", "trials": 20}, {}),
    ],
    ids=lambda given: "-".join(map(str, given.values())),
)
def test_a_cohort_from_the_model_itself_passes(options, truth):
    from jointfit.data.assemble import assemble
    from jointfit.predict.unlikely import unlikely_measurements

    model = jf.JointModel(
        {"m": jf.Marker("y ~ t + (t | id)", **options)}, {}, "t", confirmed=["outlier"]
    )
    truth = {"m": SPREAD | truth}
    tables = model.simulate(people(2000), truth, visits=[0, 0.5, 1, 2, 3], follow_up=4, seed=1)[:2]
    estimates = at_parameters(model, tables, truth)._estimates
    found = unlikely_measurements(estimates, assemble(model, *tables)[0])
    assert not any(one.is_doubt for one in found)


def test_one_visit_given_twice_is_doubted(exported):
    visits, subjects = patient("bilirubin", lambda y: y)
    twice = visits.iloc[[0, 1, 2, 3, 3]]
    with pytest.raises(jf.InputError, match="exact copies for subjects 4, first at year 1.996"):
        exported.predict(twice, subjects, **ASKED)


def test_a_covariate_that_is_held_is_noted():
    model = pbc_model("value(bili)").update(
        markers={"bili": "log(bilirubin) ~ year + ascites + (year | id)"}
    )
    visits = VISITS.dropna(subset="ascites")
    parameters = pbc_parameters("value(bili)", 1.35, 1.1)
    parameters["bili"]["ascites"] = 0.3
    risks = at_parameters(model, (visits, SUBJECTS), parameters).predict(
        *patient("bilirubin", lambda y: y), **ASKED
    )
    assert risks["note"].item() == "'ascites' is held at its value at the landmark"


@pytest.mark.filterwarnings("ignore::jointfit.errors.ConvergenceWarning")
@pytest.mark.parametrize("name", ["format_4/fit.nc", "format_1_of_0.2.0/model.nc"])
def test_a_file_of_an_earlier_release_doubts_a_child(name, request):
    stored = jf.load(request.config.rootpath / "tests/posterior/stored" / name)
    with pytest.raises(jf.InputError, match="unlike_study: age"):
        stored.predict(*patient("age", lambda age: 5.0, slice(None), 1), **ASKED)


def test_an_earlier_exports_ranges_no_longer_start_at_zero(fit):
    from jointfit.posterior.migrations import from_format_4

    constants = fit.constants
    ranges = constants["profile"]["ranges"] = {"age": [0, 110], "albumin of alb": [0, 15]}
    from_format_4(fit.model, constants)
    assert 5 < ranges["age"][0] < SUBJECTS["age"].min()
    assert 0.5 < ranges["albumin of alb"][0] < VISITS["albumin"].min()
