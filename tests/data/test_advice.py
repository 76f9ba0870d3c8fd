"""Labels, statuses, limits and rounded times: each doubt's advice is followed, and must work."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import Likelihood

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.data.study import RESPONSE
from jointfit.learning.learn import learn


def refusal(description, *tables):
    with pytest.raises(jf.InputError) as error:
        description.audit(*tables)
    return str(error.value)


def marker_model(formula, family="gaussian", time="year", **keys):
    return jf.JointModel({"m": jf.Marker(formula, family, **keys)}, time=time)


def survival_model(record):
    return jf.JointModel(events={"death": jf.Event(f"Surv({record}) ~ 1", "weibull")})


def trial_visits(weeks, days_off, unscheduled, n=150):
    rng = np.random.default_rng(0)
    week = np.tile(weeks, n)
    day = np.maximum(7 * week + (week > 0) * rng.normal(0, days_off, len(week)).round(), 0)
    visits = pd.DataFrame({"id": np.repeat(np.arange(n), len(weeks)), "day": day, "week": week})
    visits["avisit"] = [f"Week {k:02}" for k in week]
    extra = rng.uniform(size=len(week)) < unscheduled
    visits.loc[extra, "avisit"] = "Unscheduled"
    visits.loc[extra, "day"] = rng.integers(1, 7 * max(weeks), extra.sum())
    return visits.assign(treated=visits["id"] % 2, y=rng.normal(size=len(week)))


@pytest.mark.parametrize(
    ("weeks", "days_off", "unscheduled", "term"),
    [
        ([0, 4, 8, 12, 24], 7, 0, "avisit"),
        ([0, 4, 8, 12, 24], 0, 0.02, "avisit"),
        ([0, 4, 8, 12, 24], 3, 0, "avisit"),
        ([0, 4, 8, 12, 24], 7, 0, "factor(week)"),
        ([0, 1, 2, 3, 4], 7, 0.02, "avisit"),
        ([0, 2, 4, 6, 8, 12, 16], 7, 0.1, "avisit"),
    ],
)
def test_a_visit_label_off_schedule(weeks, days_off, unscheduled, term):
    visits = trial_visits(weeks, days_off, unscheduled)
    message = refusal(marker_model(f"y ~ {term} * treated + (1 | id)", time="day"), visits)
    advised, planned = re.search(r"(per_visit\(day, at=c\((.*?)\)\))", message).groups()
    # A median of 150 times with an SD of 7 days has a standard error of 0.7, and is then rounded.
    assert np.array(planned.split(","), float) == pytest.approx(7 * np.array(weeks), abs=3)
    mended = marker_model(f"y ~ {advised} * treated + (1 | id)", time="day")
    frozen = learn(mended, assemble(mended, visits, None)[0])[0]
    assert sum("per_visit" in p.term for p in frozen.parameters) == 2 * (len(weeks) - 1)


def test_a_stage_that_worsens_at_each_subject_s_own_pace_passes():
    visits = trial_visits([0, 4, 8, 12, 24], 7, 0)
    pace = np.random.default_rng(1).uniform(20, 150, 150)[visits["id"]]
    visits["stage"] = np.array(["mild", "moderate", "severe"])[
        np.minimum(visits["day"] // pace, 2).astype(int)
    ]
    assert marker_model("y ~ day + stage + (1 | id)", time="day").audit(visits)


@pytest.fixture
def adtte():
    subjects = jf.datasets.pbc()[1]
    return subjects.assign(CNSR=np.where(subjects["status"] == "dead", 0, 1 + subjects["id"] % 3))


@pytest.mark.parametrize("status", ["CNSR != 1", "CNSR < 2", "CNSR", "1 - CNSR"])
def test_several_reasons_for_censoring(adtte, status):
    message = refusal(survival_model(f"years, {status}"), None, adtte)
    record = re.search(r"Surv\((.*?)\)", message)[1]
    assert survival_model(record).audit(None, adtte)["death"]["events"] == 140


def test_a_reason_for_censoring_may_be_a_competing_event(adtte):
    events = {f"e{code}": jf.Event(f"Surv(years, CNSR == {code}) ~ 1") for code in (0, 2)}
    assert jf.JointModel(events=events).audit(None, adtte)["e0"]["events"] == 140


def test_no_code_is_guessed_for_a_status(adtte):
    message = refusal(survival_model("years, code"), None, adtte.assign(code=adtte["id"] % 7 + 1))
    assert not re.search(r"== \d", message)
    assert "7 in 44" in message
    assert "status == 'dead'" in refusal(survival_model("years, status"), None, adtte)


def adlb_with_limits():
    visits = jf.datasets.pbc()[0]
    low, high = visits["bilirubin"] < 0.6, visits["bilirubin"] > 20
    return visits.assign(
        AVAL=visits["bilirubin"].mask(low, 0.3).mask(high, 20),
        DTYPE=np.select([low, high, visits.index % 50 == 7], ["HALFLLOQ", "ULOQ", "LOCF"], ""),
    )


@pytest.mark.parametrize("rows", [{}, {"visits": "is.na(DTYPE)"}])
def test_results_beyond_the_assay_s_range(rows):
    adlb, formula = adlb_with_limits(), "log(AVAL) ~ year + (1 | id)"
    message = refusal(marker_model(formula).update(rows=rows), adlb)
    limits = dict(re.findall(r'(lower|upper) = "(.*?)"', message))
    assert limits == {"lower": "log(0.6)", "upper": "log(20)"}
    kept = {"visits": re.search(r"\(is\.na\(DTYPE\) \|.*?\)\)", message)[0]}
    audit = marker_model(formula, **limits).update(rows=kept).audit(adlb)["m"]
    assert audit["measurements used"] == (adlb["DTYPE"] != "LOCF").sum()
    assert audit["at or beyond the upper limit"] >= (adlb["DTYPE"] == "ULOQ").sum()
    too_low = marker_model(formula, lower="log(0.1)", upper="log(20)").update(rows=kept)
    assert 'lower = "log(0.6)"' in refusal(too_low, adlb)


def test_another_test_s_limits_do_not_matter():
    adlb = adlb_with_limits()
    both = pd.concat([adlb.assign(PARAMCD="BILI"), adlb.assign(PARAMCD="ALB", DTYPE="")])
    rows = {"visits": "PARAMCD == 'ALB' & is.na(DTYPE)"}
    audit = marker_model("log(AVAL) ~ year + (1 | id)").update(rows=rows).audit(both)
    assert audit["m"]["measurements used"] == len(adlb)


def test_a_column_of_units_with_two_of_them():
    visits = jf.datasets.pbc()[0]
    visits["AVALU"] = np.where(visits["id"] == 3, "umol/L", "mg/dL")
    assert "umol/L" in refusal(marker_model("log(bilirubin) ~ year + (1 | id)"), visits)


@pytest.fixture
def sizes():
    visits = jf.datasets.pbc()[0]
    return visits.assign(size=visits["ast"].mask(visits.index % 33 == 0, 0))


@pytest.mark.parametrize("limit", [{}, {"lower": 0}])
def test_zeros_under_proportional_error(sizes, limit):
    formula = "size ~ year + (1 | id)"
    assert "set lower" in refusal(marker_model(formula, "gaussian_proportional", **limit), sizes)
    audit = marker_model(formula, "gaussian_proportional", lower=5).audit(sizes)
    assert audit["m"]["at or beyond the lower limit"] == 59


@pytest.mark.parametrize(
    ("response", "family", "lower", "limit"),
    [("size", "lognormal", 5, 5), ("log(size)", "gaussian", "log(5)", np.log(5))],
)
def test_a_zero_is_below_the_limit(sizes, response, family, lower, limit):
    formula = f"{response} ~ year + (1 | id)"
    visits = (
        assemble(marker_model(formula, family, lower=lower), sizes, None)[0].markers["m"].visits
    )
    assert visits.columns[RESPONSE][visits.columns["size"] == 0] == pytest.approx([limit] * 59)
    assert "set lower" in refusal(marker_model(formula, family), sizes)
    sizes.loc[1, "size"] = -3
    assert "is -3" in refusal(marker_model(formula, family, lower=lower), sizes)


@pytest.mark.parametrize(
    ("response", "side", "given", "meant"),
    [
        ("log(bilirubin)", "lower", 0.5, "log(0.5)"),
        ("log10(bilirubin)", "lower", 0.3, "log10(0.3)"),
        ("log(bilirubin)", "upper", 30, "log(30)"),
        ("bilirubin", "lower", "log(0.5)", "0.5"),
    ],
)
def test_a_limit_on_the_wrong_scale(response, side, given, meant):
    visits, formula = jf.datasets.pbc()[0], f"{response} ~ year + (1 | id)"
    assert f'{side} = "{meant}"' in refusal(marker_model(formula, **{side: given}), visits)
    limit = float(re.search(r"[\d.]+(?=\)?$)", meant)[0])
    beyond = visits["bilirubin"] <= limit if side == "lower" else visits["bilirubin"] >= limit
    audit = marker_model(formula, **{side: meant}).audit(visits)
    assert audit["m"][f"at or beyond the {side} limit"] == beyond.sum()


def test_a_limit_given_as_its_logarithm_passes():
    visits = jf.datasets.pbc()[0]
    visits["copies"] = (visits["bilirubin"] * 80).clip(lower=50)
    assert marker_model("log10(copies) ~ year + (1 | id)", lower=1.7).audit(visits)
    assert marker_model("log(bilirubin) ~ year + (1 | id)", lower=-0.69).audit(visits)


@pytest.mark.parametrize("longest", [400, 4])
def test_an_offset_without_its_log(longest):
    rng, visits = np.random.default_rng(0), jf.datasets.pbc()[0]
    visits["days"] = rng.uniform(longest / 20, longest, len(visits))
    visits["y"] = rng.poisson(visits["days"] * 5 / longest)
    visits["logged"] = visits["x"] = np.log(visits["days"] * 100)
    message = refusal(marker_model("y ~ year + offset(days) + (1 | id)", "poisson"), visits)
    assert "write offset(log(days))" in message
    for offset in ("log(days)", "logged", "x"):
        assert marker_model(f"y ~ year + offset({offset}) + (1 | id)", "poisson").audit(visits)


def rounded_deaths(step):
    death = stats.weibull_min(1.2, scale=6).rvs(400, random_state=0)
    years = np.minimum(np.ceil(death / step) * step, 5)
    return pd.DataFrame({"years": years, "status": np.where(death < 5, "dead", "alive")})


def test_events_recorded_to_the_year():
    subjects = rounded_deaths(1)
    message = refusal(survival_model("years, status == 'dead'"), None, subjects)
    mended = survival_model(re.search(r"write Surv\((.*'interval')\)", message)[1])
    likelihood = Likelihood(mended, None, subjects)
    values = likelihood.values({"death:Intercept": -1.2 * np.log(6), "death:shape": 1.2})
    survival, end = stats.weibull_min(1.2, scale=6).sf, subjects["years"]
    expected = np.where(
        subjects["status"] == "dead", survival(end - 1) - survival(end), survival(5)
    )
    assert likelihood.records(values, np.zeros((0, 400))) == pytest.approx(np.log(expected), 1e-4)


def test_competing_events_recorded_to_the_year():
    subjects = rounded_deaths(1)
    subjects.loc[:60, "status"] = "left"

    def competing(time):
        causes = ("dead", "left")
        return jf.JointModel(
            events={c: jf.Event(f"Surv({time}, status == '{c}') ~ 1") for c in causes}
        )

    time = re.search(r"with (.*?) in each Surv", refusal(competing("years"), None, subjects))[1]
    exit_time = assemble(competing(time), None, subjects)[0].records.exit
    assert exit_time == pytest.approx(subjects["years"] - 0.5 * (subjects["status"] != "alive"))


def test_events_recorded_to_the_month_pass():
    assert survival_model("years, status == 'dead'").audit(None, rounded_deaths(1 / 12))
