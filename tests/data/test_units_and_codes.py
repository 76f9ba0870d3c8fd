"""A column that is partly in another unit or holds a code is doubted, and a sound one passes."""

import numpy as np
import pandas as pd
import pytest

import jointfit as jf

DEATH = "Surv(years, status == 'dead') ~ treated + age"


def model(response="log(bilirubin)", hazard="", terms="", family="gaussian", **options):
    marker = jf.Marker(f"{response} ~ year {terms} + (year | id)", family)
    event = jf.Event(f"{DEATH} + value(m) {hazard}")
    return jf.JointModel({"m": marker}, {"death": event}, "year", **options)


@pytest.fixture
def pbc():
    return jf.datasets.pbc()


def refusal(entry, description, *tables):
    with pytest.raises(jf.InputError, match=f'confirmed = .*"{entry}"') as error:
        description.audit(*tables)
    return str(error.value)


def converted(table, column, factor, every, decimals=8):
    chosen = table["id"] % every == 0
    return table.assign(
        **{column: table[column].mask(chosen, (table[column] * factor).round(decimals))}
    )


@pytest.mark.parametrize(
    ("column", "factor", "every", "decimals"),
    [
        ("bilirubin", 17.1, 10, 8),
        ("bilirubin", 17.1, 10, 1),
        ("bilirubin", 17.1, 10, 0),
        ("bilirubin", 17.1, 3, 0),
        ("albumin", 10, 4, 8),
        ("albumin", 10, 2, 0),
        ("cholesterol", 1 / 38.67, 10, 2),
        ("platelets", 1000, 3, 0),
    ],
)
def test_a_marker_that_some_subjects_have_in_another_unit(pbc, column, factor, every, decimals):
    visits = converted(pbc[0], column, factor, every, decimals)
    message = refusal(f"mixed_units: {column}", model(f"log({column})"), visits, pbc[1])
    assert "two units" in message


def test_a_unit_that_changes_during_the_study(pbc):
    visits = pbc[0].assign(albumin=pbc[0]["albumin"] * np.where(pbc[0]["year"] > 3, 10, 1))
    refusal("mixed_units: albumin", model("albumin"), visits, pbc[1])


@pytest.mark.parametrize(("column", "factor", "every"), [("age", 12, 3), ("weight", 2.2046, 4)])
def test_a_covariate_that_some_subjects_have_in_another_unit(pbc, column, factor, every):
    subjects = pbc[1].assign(weight=np.random.default_rng(0).lognormal(4.2, 0.16, 312).round(1))
    description = model(hazard="+ weight")
    description.audit(pbc[0], subjects)
    refusal(
        f"mixed_units: {column}", description, pbc[0], converted(subjects, column, factor, every)
    )


def test_a_centre_in_another_unit(pbc):
    subjects = pbc[1].assign(centre=pbc[1]["id"] % 10)
    noise = np.random.default_rng(0).lognormal(0, 0.05, len(pbc[0]))
    visits = pbc[0].assign(bilirubin=pbc[0]["bilirubin"] * noise)
    description = model(terms="+ (1 | centre)")
    description.audit(visits, subjects)
    visits = converted(visits, "bilirubin", 17.1, 10)
    assert "'centre' is 0" in refusal("mixed_units: bilirubin", description, visits, subjects)


def test_rounding_to_significant_digits_passes(pbc):
    visits = pbc[0].assign(ast=[float(f"{x / 10:.2g}") for x in pbc[0]["ast"]])
    assert model("log(ast)").audit(visits, pbc[1])["m"]["measurements used"] == 1945


def test_a_formula_that_converts_the_unit_passes(pbc):
    visits = converted(pbc[0], "albumin", 10, 4).assign(si=pbc[0]["id"] % 4 == 0)
    assert model("I(albumin / (1 + 9 * si))").audit(visits, pbc[1])


@pytest.mark.parametrize(("factor", "every"), [(12, 10), (365.25, 4), (52, 20), (12, 3)])
@pytest.mark.parametrize("has_marker", [True, False])
def test_follow_up_that_some_subjects_have_in_another_unit(pbc, factor, every, has_marker):
    description = model() if has_marker else jf.JointModel(events={"death": jf.Event(DEATH)})
    subjects = converted(pbc[1], "years", factor, every)
    refusal("mixed_time_units: years", description, pbc[0] if has_marker else None, subjects)


def test_follow_up_in_a_larger_unit_when_late_visits_are_dropped(pbc):
    subjects = converted(pbc[1], "years", 1 / 12, 10)
    refusal("mixed_time_units: years", model(late_visits="drop"), pbc[0], subjects)


def test_visits_that_some_subjects_have_in_a_larger_unit(pbc):
    refusal("mixed_time_units: years", model(), converted(pbc[0], "year", 1 / 12, 10), pbc[1])


def test_an_extension_for_some_subjects_passes():
    rng = np.random.default_rng(0)
    closes = np.where(np.arange(1000) < 150, rng.uniform(5, 10, 1000), rng.uniform(0.8, 1, 1000))
    death = rng.exponential(8, 1000)
    subjects = pd.DataFrame({"end": np.minimum(death, closes), "died": death < closes})
    audit = jf.JointModel(events={"death": jf.Event("Surv(end, died) ~ 1")}).audit(None, subjects)
    assert audit["death"]["events"] == subjects["died"].sum()


@pytest.mark.parametrize(
    ("table", "column", "count"), [(1, "age", 1), (1, "age", 30), (0, "albumin", 40)]
)
def test_zero_for_unknown(pbc, table, column, count):
    pbc[table].loc[: count - 1, column] = 0
    message = refusal(f"outlier: {column}", model("albumin"), *pbc)
    assert f'missing = {{ "{column}" = [0] }}' in message


def test_true_zeros_pass(pbc):
    rng, subjects = np.random.default_rng(0), pbc[1]
    subjects["pack_years"] = (rng.gamma(2, 12, 312) * (rng.uniform(size=312) < 0.8)).round()
    subjects["dose"] = (subjects["sex"] == "female") * rng.normal(70, 10, 312).round()
    assert model(hazard="+ pack_years + dose + sex").audit(*pbc)


@pytest.mark.parametrize(("column", "count"), [("treated", 1), ("treated", 20), ("x", 5)])
def test_a_third_code_in_a_column_of_two(pbc, column, count):
    subjects = pbc[1].assign(x=pbc[1]["id"] % 2)
    subjects.loc[: count - 1, column] = 2
    message = refusal(f"stray_code: {column}", model(hazard="+ x"), pbc[0], subjects)
    assert "is 2 for subjects 1" in message


def test_a_rare_grade_and_a_genotype_pass(pbc):
    subjects = pbc[1].assign(
        ecog=np.where(pbc[1]["id"] < 4, 2, pbc[1]["id"] % 2),
        rs12=np.random.default_rng(0).binomial(2, 0.15, 312),
    )
    assert model(hazard="+ ecog + rs12").audit(pbc[0], subjects)


def test_one_count_of_nine_passes_but_not_a_grade(pbc):
    rng = np.random.default_rng(0)
    visits = pbc[0].assign(falls=rng.binomial(3, 0.4, 1945))
    subjects = pbc[1].assign(admissions=rng.binomial(3, 0.4, 312))
    visits.loc[5, "falls"] = subjects.loc[5, "admissions"] = 9
    assert model("falls", "+ admissions", family="negative_binomial").audit(visits, subjects)
    graded = subjects.rename(columns={"admissions": "ecog"})
    refusal("outlier: ecog", model(hazard="+ ecog"), visits, graded)


@pytest.mark.parametrize("response", ["hormone", "log(hormone)"])
def test_a_hormone_that_is_higher_in_men_passes(pbc, response):
    is_male = pbc[0].merge(pbc[1])["sex"] == "male"
    noise = np.random.default_rng(0).lognormal(0, 0.15, 1945)
    visits = pbc[0].assign(hormone=noise * np.where(is_male, 15, 1))
    description = model(response, terms="+ sex")
    assert description.audit(visits, pbc[1])["m"]["measurements used"] == 1945
    visits.loc[0, "hormone"] = 900
    assert "is 900 for subjects 1 " in refusal("outlier: hormone", description, visits, pbc[1])


def test_a_late_start_among_early_ones_passes(pbc):
    """Twelve subjects change treatment in their first weeks, and one after ten years."""
    subjects = pbc[1]
    changed = subjects[subjects["years"] > 11].head(13)
    when = np.append(np.linspace(0.01, 0.1, 12), 10)
    rows = pd.concat(
        [
            subjects.drop(changed.index).assign(start=0),
            changed.assign(start=0, years=when, status="censored"),
            changed.assign(start=when),
        ]
    )
    event = jf.Event("Surv(start, years, status == 'dead') ~ age")
    assert jf.JointModel(events={"death": event}, subject_id="id").audit(None, rows)


@pytest.mark.parametrize(
    "levels",
    [
        ("Ireland", "Iceland"),
        ("symptomatic", "asymptomatic"),
        ("microalbuminuria", "macroalbuminuria"),
        ("Bolton", "Boston"),
        ("0", "1+", "2+", "3+"),
    ],
)
def test_levels_that_look_alike_pass(pbc, levels):
    rare = np.repeat(levels[1:], 4)
    subjects = pbc[1].assign(group=np.append(rare, [levels[0]] * (312 - len(rare))))
    assert (
        f"{levels[1]} (4)" in model(hazard="+ group").audit(pbc[0], subjects)["(columns)"]["group"]
    )


def test_a_column_that_holds_roots_or_logarithms_passes(pbc):
    """Small counts' roots are often whole numbers, and the logarithm of 1 is 0."""
    visits, subjects = pbc
    rng = np.random.default_rng(0)
    level = rng.lognormal(3.3, 1.4, 313)[visits["id"]]
    roots = np.sqrt(rng.poisson(level))
    model("root_count").audit(visits.assign(root_count=roots), subjects)
    logs = np.log(visits["albumin"] * 5).mask(visits.index == 7, 0)
    model("log_gradient").audit(
        visits.assign(log_gradient=logs + (logs > 0) * rng.normal(0, 0.5, len(logs))), subjects
    )
