"""Each guard fires on its planted slip, says how to mend it, and lets ordinary studies pass."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import at_parameters, pbc_model, pbc_parameters

import jointfit as jf
from studies.false_alarms import KINDS, refusals

DEATH = "Surv(years, status == 'dead') ~ treated + age + value(bili)"


def model(marker="log(bilirubin) ~ year + (year | id)", event=DEATH, **options):
    return jf.JointModel({"bili": jf.Marker(marker)}, {"death": jf.Event(event)}, "year", **options)


@pytest.fixture
def pbc():
    return jf.datasets.pbc()


def doubted(entry, message, description, *tables):
    """The guard refuses, and the line that it offers is a way past it."""
    with pytest.raises(jf.InputError, match=message) as refusal:
        description.audit(*tables)
    assert str(refusal.value).endswith(f'confirmed = ["{entry}"]')
    audit = replace(description, confirmed=[entry]).audit(*tables)
    assert audit["(subjects)"]["confirmed"] == entry
    return str(refusal.value)


def test_confirming_one_thing_confirms_no_other(pbc):
    visits, subjects = pbc
    subjects.loc[4, "age"] = visits.loc[9, "bilirubin"] = 999
    with pytest.raises(jf.InputError, match="'bilirubin' is 999") as refusal:
        model(confirmed=["outlier: age"]).audit(visits, subjects)
    assert "'age' is" not in str(refusal.value)
    with pytest.raises(jf.InputError, match="Did you mean 'outlier'"):
        model(confirmed=["outliers"]).audit(visits, subjects)


@pytest.mark.parametrize(
    "term",
    [
        "treated:log(years)",
        "value(bili):ns(years, 2)",
        "I(status == 'transplant')",
        "strata(status)",
    ],
)
def test_the_outcome_cannot_be_on_the_right(pbc, term):
    with pytest.raises(jf.InputError, match="part of the outcome.*clock, 'year'"):
        model(event=f"{DEATH} + {term}").audit(*pbc)


def test_nor_in_a_marker_but_the_entry_may(pbc):
    visits, subjects = pbc
    with pytest.raises(jf.InputError, match="part of the outcome"):
        model("log(bilirubin) ~ year * years + (1 | id)").audit(*pbc)
    late = model(event="Surv(entry, years, status == 'dead') ~ entry + value(bili)")
    assert (
        late.audit(visits, subjects.assign(entry=subjects["age"] / 1000))["death"]["events"] == 140
    )


@pytest.mark.parametrize("copy", ["years * 365.25", "log(years)", "status == 'dead'"])
def test_nor_under_another_name(pbc, copy):
    subjects = pbc[1].assign(x=pbc[1].eval(copy) * 1.0)
    doubted("copy_of_outcome: x", "know the future", model(event=f"{DEATH} + x"), pbc[0], subjects)


@pytest.mark.parametrize(
    ("made", "formula"),
    [
        ("(year - 2) / 10", "I(0.1 * year - 0.2)"),
        ("year ** 2", "I(year^2)"),
        ("log(year + 1)", "I(log(year + 1))"),
        ("treated * year", "treated:year"),
        ("age + year", "I(start + year)"),
        ("floor(age + year)", "I(start + year)"),
        ("(year > 2) * 1", "I(year > 2"),
        ("(year > 2) * (year - 2)", "ns(year, 3)"),
        ("treated * (year > 2) * (year - 2)", "group:ns(year, 3)"),
    ],
)
def test_a_column_computed_from_the_clock(pbc, made, formula):
    visits = pbc[0].assign(x=pbc[0].merge(pbc[1]).eval(made, engine="python").round(4))
    description = model("log(bilirubin) ~ x + (1 | id)")
    doubted("computed_from_time: x", re.escape(formula), description, visits, pbc[1])


def test_an_infinite_covariate(pbc):
    subjects = pbc[1].assign(age=pbc[1]["age"].mask(pbc[1]["id"] == 3, np.inf))
    with pytest.raises(jf.InputError, match="'age' is inf for subjects 3"):
        model().audit(pbc[0], subjects)


def test_a_covariate_that_really_changes_passes(pbc):
    description = model("log(bilirubin) ~ year + stage + albumin + (1 | id)")
    assert description.audit(*pbc)["bili"]["carried forward between visits"] == "stage, albumin"


@pytest.mark.parametrize(("factor", "units"), [(365.25, "days"), (52.18, "weeks"), (12, "months")])
def test_follow_up_in_another_unit(pbc, factor, units):
    subjects = pbc[1].assign(years=pbc[1]["years"] * factor)
    advice = doubted("time_units: bili", f"{units} and years", model(), pbc[0], subjects)
    mended = DEATH.replace("years", re.search(r"Surv\((.*), \.\.\.", advice)[1])
    assert model(event=mended).audit(pbc[0], subjects) == model().audit(*pbc)


@pytest.mark.parametrize("late", ["drop", "keep"])
def test_visits_in_another_unit(pbc, late):
    visits = pbc[0].assign(year=pbc[0]["year"] * 12)
    doubted("time_units: bili", "different units", model(late_visits=late), visits, pbc[1])


def test_follow_up_as_age_beside_visits_since_entry(pbc):
    subjects = pbc[1].assign(years=pbc[1]["years"] + pbc[1]["age"])
    description = model(event="Surv(age, years, status == 'dead') ~ value(bili)")
    doubted("time_units: bili", "before their entry", description, pbc[0], subjects)


@pytest.mark.parametrize("until", [0.6, 1.1, 3])
def test_a_study_that_measures_only_early_passes(pbc, until):
    early = pbc[0][pbc[0]["year"] < until]
    assert model().audit(early, pbc[1])["bili"]["measurements used"] == len(early)


def test_durations_keep_their_unit(pbc):
    visits, subjects = pbc
    timed = subjects.assign(years=pd.to_timedelta(subjects["years"] * 365.25, "D"))
    expected = model().audit(*pbc)["(subjects)"]
    assert model(dates={"unit": "years"}).audit(visits, timed)["(subjects)"] == expected
    doubted("time_units: bili", "days and years", model(), visits, timed)


@pytest.mark.parametrize(
    ("column", "value"),
    [("age", 999), ("age", -99), ("age", -1), ("age", 587), ("treated", 9), ("years", 999)],
)
def test_a_covariate_far_from_the_rest(pbc, column, value):
    pbc[1].loc[4, column] = value
    doubted(f"outlier: {column}", rf"is {value} for subjects 5 \(rows 4 ", model(), *pbc)


@pytest.mark.parametrize(
    ("response", "value", "count"),
    [
        ("albumin", 999, 1),
        ("albumin", 35, 1),
        ("log(albumin)", 99, 200),
        ("cholesterol", 9999, 3),
        ("ast", -9, 5),
        ("log(bilirubin)", 999, 1),
    ],
)
def test_a_measurement_far_from_the_rest(pbc, response, value, count):
    column = response.removeprefix("log(").rstrip(")")
    description = model(f"{response} ~ year + (1 | id)")
    description.audit(*pbc)
    pbc[0].loc[7 : 6 + count, column] = value
    advice = doubted(f"outlier: {column}", f"is {value} for subjects 2", description, *pbc)
    assert f'missing = {{ "{column}" = [{value}] }}' in advice


@pytest.mark.parametrize("slip", ["femal", "feamle", "femalle", "F"])
def test_a_misspelt_level(pbc, slip):
    pbc[1].loc[0, "sex"] = slip
    for term in ("sex", "I(sex == 'female')"):
        doubted(
            "misspelt_level: sex", f"{slip} for subjects 1 ", model(event=f"{DEATH} + {term}"), *pbc
        )


@pytest.mark.parametrize("other", ["died", "death", "deceased", "daed"])
def test_another_word_for_the_event(pbc, other):
    subjects = pbc[1]
    subjects.loc[subjects.index[subjects["status"] == "dead"][:10], "status"] = other
    doubted("misspelt_status: status", rf"c\('dead', '{other}'\)", model(), *pbc)
    mended = DEATH.replace("== 'dead'", f"%in% c('dead', '{other}')")
    assert model(event=mended).audit(*pbc)["death"]["events"] == 140


@pytest.mark.parametrize(
    "status", ["CNSR", "CNSR == 1", "censored", "is_censored", "OS.CENSOR", "alive"]
)
def test_a_status_named_as_censoring(pbc, status):
    name = status.split()[0]
    subjects = pbc[1].assign(**{name: (pbc[1]["status"] != "dead") * 1})
    description = model(event=f"Surv(years, {status}) ~ value(bili)")
    doubted(f"reversed_status: {name}", f"{name} == 0", description, pbc[0], subjects)
    mended = model(event=f"Surv(years, {name} == 0) ~ value(bili)")
    assert mended.audit(pbc[0], subjects)["death"]["events"] == 140


def test_a_level_named_as_censoring(pbc):
    description = model(event="Surv(years, status == 'censored') ~ value(bili)")
    doubted("reversed_status: status", "status == 'dead'", description, *pbc)


def test_rows_copied_by_a_merge(pbc):
    visits, subjects = pbc
    for copies in (visits, visits[visits["id"] < 100]):
        doubted(
            "repeated_rows: bili", "exact copies", model(), pd.concat([visits, copies]), subjects
        )
    noise = np.random.default_rng(0).lognormal(0, 0.1, len(visits))
    replicates = pd.concat(
        [visits, visits.assign(bilirubin=(visits["bilirubin"] * noise).round(1))]
    )
    assert model().audit(replicates, subjects)["bili"]["repeats of a visit's time"] == len(visits)


def test_a_column_that_differs_between_the_tables(pbc):
    visits = pbc[0].merge(pbc[1][["id", "treated"]])
    description = model("log(bilirubin) ~ year * treated + (1 | id)")
    description.audit(visits, pbc[1])
    for rows in (visits["id"] == 7, visits.index == visits.index[visits["id"] == 7][2]):
        changed = visits.assign(treated=visits["treated"].mask(rows, 1 - visits["treated"]))
        with pytest.raises(
            jf.InputError, match="'treated' differs between the tables, for subjects 7:"
        ):
            description.audit(changed, pbc[1])


def test_a_visits_file_that_is_cut_short(pbc):
    visits, subjects = pbc
    doubted("cut_short: bili", "cut short", model(), visits.iloc[: len(visits) // 2], subjects)
    assert (
        model().audit(visits[visits["id"] % 3 > 0], subjects)["bili"]["subjects with none"] == 104
    )


def test_the_audit_describes_each_column(pbc):
    audit = model(event=f"{DEATH} + sex").audit(*pbc)
    age = pbc[1]["age"]
    assert audit["(columns)"] == {
        "treated": "0 (154), 1 (158)",
        "age": f"{age.min():.4g} to {age.max():.4g}, median {age.median():.4g}",
        "sex": "female (276), male (36)",
        "bilirubin": "0.1 to 41, median 1.4",
    }
    shares = pbc[0].groupby("id")["year"].max() / pbc[1].set_index("id")["years"]
    assert audit["bili"]["last visit, as a share of follow-up"].endswith(f"{shares.median():.4g}")


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_studies_pass(kind):
    assert refusals(range(25 if kind == "plain" else 8), kind) == []


@pytest.fixture(scope="module")
def predictor():
    term = "value(bili)"
    return at_parameters(pbc_model(term), jf.datasets.pbc(), pbc_parameters(term, 1.35, 1.1))


@pytest.mark.parametrize(
    ("table", "column", "change", "entry"),
    [
        (1, "age", "age * 12", "unlike_study: age"),
        (1, "age", "0 * age - 99", "unlike_study: age"),
        (1, "treated", "0 * treated + 9", "unlike_study: treated"),
        (0, "bilirubin", "0 * bilirubin + 99999", "unlike_study: bilirubin"),
        (0, "year", "year * 12", "unlike_schedule: year"),
    ],
)
def test_a_new_patient_unlike_the_study(predictor, pbc, table, column, change, entry):
    patient = [t[t["id"] == 4].head(3) for t in pbc]
    patient[table] = patient[table].assign(**{column: patient[table].eval(change)})
    for extrapolate in (False, True):
        with pytest.raises(jf.InputError, match=re.escape(f'confirmed = ["{entry}"]')):
            predictor.predict(*patient, landmark=2, horizon=5, extrapolate=extrapolate)
    if column == "treated":
        assert len(predictor.predict(*patient, landmark=2, horizon=5, confirmed=[entry])) == 1
