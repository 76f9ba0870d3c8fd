"""Tables as studies really have them: what is used, what is counted, and what is refused."""

import numpy as np
import pandas as pd
import pytest
from support import Likelihood, model_of, small_study

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.data.study import RESPONSE


@pytest.fixture
def tables():
    return small_study(12)


def refused(message, visits, subjects=None, **model):
    with pytest.raises(jf.InputError, match=message):
        model_of(**model).priors(visits, subjects)


def test_the_audit_of_pbc():
    marker = jf.Marker("log(cholesterol) ~ year + (1 | id)")
    event = jf.Event("Surv(years, status == 'dead') ~ value(chol)")
    visits, subjects = jf.datasets.pbc()
    audit = jf.JointModel({"chol": marker}, {"death": event}, "year").audit(visits, subjects)
    assert audit["(subjects)"]["used"] == 312
    assert audit["(subjects)"]["censored"] == 172
    assert audit["death"]["events"] == 140
    assert (
        audit["death"]["status read as"]
        == "event: dead (140); no event: censored (143), transplant (29)"
    )
    assert (
        audit["death"]["events tied with another"]
        == subjects.query("status == 'dead'")["years"].duplicated(keep=False).sum()
    )
    assert audit["chol"]["measurements used"] == visits["cholesterol"].count()
    assert audit["chol"]["left out: value missing"] == visits["cholesterol"].isna().sum()
    assert (
        audit["chol"]["subjects with none"]
        == (visits.groupby("id")["cholesterol"].count() == 0).sum()
    )


def test_leading_zeros_make_another_subject(tables, tmp_path):
    for name, table in zip(("v.csv", "s.csv"), tables, strict=True):
        table.assign(id=table["id"].astype(str).replace("8", "007")).to_csv(
            tmp_path / name, index=False
        )
    study = assemble(model_of(), tmp_path / "v.csv", tmp_path / "s.csv")[0]
    assert {"7", "007"} <= set(study.ids)
    assert len(study) == 12


def test_both_times_may_have_one_name(tables):
    visits, subjects = tables
    study = assemble(model_of(surv="t, died"), visits, subjects.rename(columns={"end": "t"}))[0]
    assert study.records.exit == pytest.approx(subjects["end"])
    assert study.markers["m"].visits.time == pytest.approx(visits["t"])


def test_an_id_column_with_another_name(tables):
    visits, subjects = tables[0], tables[1].rename(columns={"id": "patient"})
    refused("'id'.*patient.*subject_id", visits, subjects)
    assert model_of(subject_id="patient").audit(visits, subjects)["(subjects)"]["used"] == 12


def test_one_table_gives_the_same_study(tables):
    one, two = assemble(model_of(), pd.merge(*tables), None)[0], assemble(model_of(), *tables)[0]
    assert np.array_equal(one.records, two.records)
    assert np.array_equal(one.covariates.fixed["x"], two.covariates.fixed["x"])


def test_subjects_with_no_measurement_or_one_still_count(tables):
    visits, subjects = tables
    case = Likelihood(
        model_of(baseline="exponential"), visits[(visits["id"] > 2) | (visits.index == 0)], subjects
    )
    found = case.records(case.values({"death:Intercept": -1}), np.zeros((2, 12)))
    assert found == pytest.approx(-subjects["died"] - np.exp(-1) * subjects["end"])


def test_a_missing_covariate_is_an_error_until_the_user_drops_it(tables):
    visits, subjects = tables
    subjects.loc[[2, 5], "x"] = np.nan
    refused("'x' is missing for 2 subject.*3, 6.*incomplete = \"drop\"", visits, subjects)
    audit = model_of(incomplete="drop").audit(visits, subjects)
    assert audit["(subjects)"]["left out: 'x' missing"] == 2
    assert audit["m"]["measurements used"] == 50


@pytest.mark.parametrize("value", [0.0, -1.0, np.inf])
def test_an_impossible_response_is_not_missing(tables, value):
    visits, subjects = tables
    visits["y"] = np.exp(visits["y"])
    visits.loc[7, "y"] = value
    refused("rows 7 of the visits", visits, subjects, marker="log(y) ~ t + (1 | id)")


def test_an_undefined_covariate_names_its_subjects(tables):
    refused(r"'log\(x\)' is infinite or undefined for subjects \d", *tables, hazard="log(x)")
    refused(r"'log\(value\(m\)\)' is undefined", *tables, hazard="log(value(m))")


def test_ids_that_repeat_or_do_not_match(tables):
    visits, subjects = tables
    refused("more than once.*subjects 4", visits, pd.concat([subjects, subjects.iloc[[3]]]))
    refused("not in the subjects table: 4", visits, subjects.drop(3))


@pytest.mark.parametrize("column", ["died", "x", "end"])
def test_in_one_table_a_subjects_column_cannot_vary(tables, column):
    table = pd.merge(*tables)
    table.loc[6, column] = 0 if column == "died" else 20
    refused(f"'{column}' varies within a subject, for subjects 2", table)


@pytest.mark.parametrize(
    ("values", "surv", "message"),
    [
        ([1, 2], "end, died", r"values 1, 2, not 0 and 1.*Surv\(end, died == 2\)"),
        ([0, 1, 2], "end, died", "values 0, 1, 2"),
        (["alive", "dead"], "end, died", "died == 'dead'"),
        (["alive", "dead"], "end, died == 'Dead'", "'Dead' matches nothing.*alive, dead"),
        (["alive", "dead"], "end, died != 'Alive'", "'Alive' matches nothing"),
        (["alive", "dead"], "end, died %in% c('dead', 'died')", "'died' matches nothing"),
        (["alive", "dead", "Dead"], "end, died == 'dead'", "both 'dead' and 'Dead'"),
        (
            ["alive", "dead"] * 5 + ["dead", "daed"],
            "end, died == 'dead'",
            "is daed for subjects 12",
        ),
        (["alive", "dead"] * 5 + ["dead", "dead\u200b"], "end, died == 'dead'", "both 'dead' and"),
        ([0, 1], "end, died == 2", "matches nothing among the values 0, 1"),
    ],
)
def test_a_status_is_never_guessed(tables, values, surv, message):
    refused(message, tables[0], tables[1].assign(died=values * (12 // len(values))), surv=surv)


@pytest.mark.parametrize("slip", ["Low dose", "low  dose", "low dose.", "ｌｏｗ dose"])
def test_a_slip_does_not_become_a_level(tables, slip):
    levels = ["low dose", "ER+", "ER-"] * 4
    subjects = tables[1].assign(arm=levels)
    assert "arm[ER-]" in set(model_of("arm").priors(tables[0], subjects)["term"])
    subjects["arm"] = [*levels[:-1], slip]
    refused(f"both 'low dose' and '{slip}'", tables[0], subjects, hazard="arm")


def test_both_unicode_spellings_of_an_accent_are_one_level(tables):
    subjects = tables[1].assign(arm=["a", "cafe\u0301", "caf\xe9"] * 4)
    study = assemble(model_of("arm"), tables[0], subjects)[0]
    assert study.covariates.fixed["arm"].tolist() == ["a", "caf\xe9", "caf\xe9"] * 4


def test_a_model_that_cannot_be_what_was_meant(tables):
    visits, subjects = tables
    table = visits.merge(subjects)
    refused("in parentheses", *tables, marker="y ~ t + t | id")
    refused(r"write value\(m\)", table, hazard="y")
    refused("holds the end of follow-up", table, surv="t, died")
    refused("'end'.*table of subjects", visits)
    refused("status last", *small_study(20), surv="died, end")
    model = model_of()
    with pytest.raises(jf.InputError, match="'end', is the same at all.*while t changes"):
        jf.JointModel(model.markers, model.events, "end").audit(table)
    aged = visits.assign(t=visits["t"] + 60), subjects.assign(end=subjects["end"] + 60, entry=60)
    refused("nobody is seen before t = 60", *aged)
    for stated in (model_of(origin=0), model_of(surv="entry, end, died")):
        assert stated.audit(*aged)["(subjects)"]["used"] == 12


def test_rs_names_for_the_parts_of_a_record():
    plain = model_of(surv="a, b, c").surv
    assert model_of(surv="event=c, time=a, time2=b").surv == plain
    assert model_of(surv="a, b, event=c").surv == plain
    with pytest.raises(jf.InputError, match="must be Surv"):
        model_of(surv="c, time=a")


def test_visits_at_after_and_before_the_follow_up(tables):
    visits, subjects = tables
    visits.loc[0, "t"], visits.loc[4, "t"] = -3.0, subjects.loc[0, "end"]
    case = Likelihood(model_of(), visits, subjects)
    assert len(case.study.markers["m"].visits.time) == 60
    assert case.frozen.origin == 0
    visits.loc[9, "t"] = 99
    refused("subjects 2.*same unit.*origin.*late_visits", visits, subjects)
    assert model_of(late_visits="keep").audit(visits, subjects)["m"]["measurements used"] == 60
    dropped = model_of(late_visits="drop").audit(visits, subjects)["m"]
    assert (dropped["measurements used"], dropped["left out: after the end of follow-up"]) == (
        59,
        1,
    )


def test_follow_up_of_zero_or_less(tables):
    visits, subjects = tables[0].query("id > 2"), tables[1]
    subjects.loc[0, "end"] = 0.0
    case = Likelihood(model_of(), visits, subjects)
    assert case.records(case.values({"death:shape": 0.5}), np.zeros((2, 12)))[0] == 0
    refused(
        "event is recorded at time 0.*subjects 2",
        visits,
        subjects.assign(end=subjects["end"].mask(subjects["id"] == 2, 0)),
    )
    refused(
        "before time 0.*subjects 1",
        visits,
        subjects.assign(end=subjects["end"].mask(subjects["id"] == 1, -1)),
    )


def test_constant_and_collinear_terms_are_named(tables):
    visits, subjects = (
        tables[0],
        tables[1].assign(one=1, twice=lambda s: 2 * s["x"] + 1, site="here"),
    )
    refused("'one'.*constant", visits, subjects, hazard="one + value(m)")
    refused("'site' is constant", visits, subjects, hazard="site")
    refused("'twice'.*collinear with x", visits, subjects, hazard="x + twice")
    refused("'twice'.*collinear with x", visits, subjects, marker="y ~ x + twice + (1 | id)")
    refused(
        r"'slope\(m\)'.*constant", visits, subjects, marker="y ~ 1 + (1 | id)", hazard="slope(m)"
    )
    refused(
        r"'slope\(m\)'.*constant", visits, subjects, marker="y ~ t + (1 | id)", hazard="slope(m)"
    )


def test_a_changing_covariate_is_carried_forward(tables):
    visits, subjects = tables
    visits["dose"] = np.random.default_rng(0).integers(0, 4, len(visits))
    model = model_of("value(m)", "y ~ dose + (1 | id)", "exponential")
    assert model.audit(visits, subjects)["m"]["carried forward between visits"] == "dose"
    case = Likelihood(model, visits, subjects)
    found = case.cumulative(case.values({"m:dose": 0.5, "death:value(m)": 1}), np.zeros((1, 12)))[0]
    expected = [
        np.exp(0.5 * rows["dose"]) @ np.diff(rows["t"], append=end)
        for (_, rows), end in zip(visits.groupby("id"), subjects["end"], strict=True)
    ]
    assert found == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("cell", ["<0.5", "n/a", "1,5"])
def test_a_stray_cell_is_named(tables, cell):
    visits, subjects = tables[0], tables[1].astype({"x": object})
    subjects.loc[3, "x"] = cell
    refused(rf"'x'.*'{cell}' \(row 3\)", visits, subjects)


def test_codes_that_the_user_declares_missing(tables):
    visits, subjects = tables[0].astype({"y": object}), tables[1]
    visits.loc[[3, 4, 5], "y"] = ["N/A", "-99.0", -99]
    audit = model_of(missing={"y": ["n/a", -99]}).audit(visits, subjects)
    assert (audit["m"]["measurements used"], audit["m"]["left out: value missing"]) == (57, 3)
    long = visits.rename(columns={"y": "result"}).assign(test="y")
    for name in ("y", "result"):
        model = model_of(long=("test", "result"), missing={name: ["n/a", -99]})
        assert model.audit(long, subjects) == audit


def test_measurements_do_not_become_a_factor():
    visits, subjects = small_study()
    text = subjects["x"].abs().round(2).astype(str)
    mistyped = text.mask(text.index == 3, "<0.5").astype("category")
    for cells, message in [
        (mistyped, r"'<0.5' \(row 3\)"),
        (text.astype("category"), "as categories"),
        (text + " mg", r"mg' \(row 0\)"),
    ]:
        refused(message, visits, subjects.assign(x=cells))
    doses = subjects.assign(x=np.resize(["10 mg", "20 mg"], 40))
    assert "x[20 mg]" in set(model_of().priors(visits, doses)["term"])


def test_a_misspelt_column_gets_the_nearest_name(tables):
    refused("'arms'. Did you mean 'arm'", *tables, hazard="arms")


SAVED_AS = {
    "semicolons and decimal commas": lambda t: t.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs in UTF-16": lambda t: t.to_csv(index=False, sep="\t").encode("utf-16"),
    "a BOM and CRLF": lambda t: t.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "a title and empty rows": lambda t: f"Étude, 2020\n\n{t.to_csv(index=False)},,\n\n".encode(
        "cp1252"
    ),
    "capitals": lambda t: t.rename(columns=str.upper).to_csv(index=False).encode(),
    "row numbers": lambda t: t.to_csv().encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them(tables, way, tmp_path):
    for name, table in zip(("v.csv", "s.csv"), tables, strict=True):
        (tmp_path / name).write_bytes(SAVED_AS[way](table))
    study = assemble(model_of(), tmp_path / "v.csv", tmp_path / "s.csv")[0]
    assert np.array_equal(study.markers["m"].visits.columns[RESPONSE], tables[0]["y"])
    assert np.array_equal(study.covariates.fixed["x"], tables[1]["x"])


def test_a_row_that_is_cut_short_is_named(tables, tmp_path):
    (tmp_path / "v.csv").write_text(tables[0].to_csv(index=False) + "12,1.5")
    refused("Line 62", tmp_path / "v.csv", tables[1])


def test_a_time_spelt_two_ways_is_not_taken_for_a_covariate(tables):
    refused("'t' in the model but 'T' in a formula", *tables, marker="y ~ T + (1 | id)")


def test_an_exact_name_in_either_table_wins_over_another_letter_case(tables):
    visits, subjects = tables[0].assign(X=7.0), tables[1].assign(Y=np.arange(12.0))
    study = assemble(model_of("X", "y ~ Y + (1 | id)"), visits, subjects)[0]
    assert np.array_equal(study.markers["m"].covariates.fixed["Y"], subjects["Y"])
    assert (study.covariates.fixed["X"] == 7).all()
    refused("'Y' is the response", *tables, marker="y ~ Y + (1 | id)")


def test_a_term_that_the_strata_absorb(tables):
    refused(r"'arm\[b\]'.*collinear with the stratum", *tables, hazard="strata(arm) + arm * x")


def test_constants_cannot_override_a_models_own_knots(tables):
    first, second = (model_of(baseline="piecewise", event={"knots": [k]}) for k in (2, 3))
    with pytest.raises(jf.InputError, match="other formulas, baselines, knots"):
        second.fit(*tables, constants=first.constants(*tables), progress=False)
