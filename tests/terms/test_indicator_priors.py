"""An indicator's default prior does not widen with its rarity, and arms are compared over time."""

import numpy as np
import pandas as pd
import pytest
from support import LINE, Likelihood, model_of, small_study

import jointfit as jf

SUBJECTS = 120


def study_with_level_of(size):
    """The first subjects are in the level, and none of a rare level's has an event."""
    visits, subjects = small_study(SUBJECTS)
    is_in = np.arange(SUBJECTS) < size
    subjects.loc[is_in & (size < 10), "died"] = 0
    subjects = subjects.assign(
        flag=is_in * 1,
        coded=is_in + 1,
        count=is_in * (1 + np.arange(SUBJECTS) % 2),
        last=np.where(is_in, "z", "a"),
        first=np.where(is_in, "a", np.where(np.arange(SUBJECTS) % 4 < 2, "b", "c")),
        rank=np.arange(SUBJECTS),
        treated=np.arange(SUBJECTS) // 2 % 2,
    )
    return visits, subjects


def prior_sds(model, tables, constants=None):
    case = Likelihood(model, *tables, constants)
    both = zip(case.names, case.frozen.parameters, strict=True)
    return {name: p.prior.arguments[-1] for name, p in both if p.prior}


@pytest.mark.parametrize("size", [4, 60])
@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("flag + x", ["flag"]),
        ("coded", ["coded"]),
        ("last", ["last[z]"]),
        ("first", ["first[b]", "first[c]"]),
        ("I(rank < {size})", ["I(rank < {size})"]),
        ("flag * treated", ["flag", "treated", "flag:treated"]),
        ("flag + strata(treated)", ["flag"]),
        ("I(value(m) > 3)", ["I(value(m) > 3)"]),
    ],
)
def test_a_log_hazard_ratio_has_one_prior_however_rare_its_level(formula, terms, size):
    sds = prior_sds(model_of(formula.format(size=size)), study_with_level_of(size))
    assert [sds[f"death:{term}".format(size=size)] for term in terms] == pytest.approx(
        [2.5] * len(terms)
    )


def test_a_rare_count_is_measured_among_those_who_have_any():
    sds = prior_sds(model_of("count"), study_with_level_of(4))
    assert sds["death:count"] == pytest.approx(2.5 / np.sqrt(np.mean([1, 4])))


def test_an_interaction_keeps_the_scale_of_its_continuous_factor():
    visits, subjects = study_with_level_of(4)
    year = 1950 + 10 * subjects["x"]
    sds = prior_sds(model_of("flag * born"), (visits, subjects.assign(born=year)))
    assert sds["death:flag:born"] == pytest.approx(2.5 / year.std(ddof=0), rel=0.05)
    # The level's own coefficient is its effect on those born in the year 0.
    assert sds["death:flag"] == pytest.approx(2.5 * year.mean() / year.std(ddof=0), rel=0.05)


@pytest.mark.parametrize("family", ["bernoulli", "poisson", "gaussian"])
def test_a_markers_rare_level(family):
    visits, subjects = study_with_level_of(4)
    visits["y"] = (visits["y"] > 1) * 1 if family != "gaussian" else visits["y"]
    marker = jf.Marker("y ~ t + flag + (1 | id)", family)
    expected = 5 * visits["y"].std(ddof=0) if family == "gaussian" else 2.5
    sds = prior_sds(model_of("x", marker), (visits, subjects))
    assert sds["m:flag"] == pytest.approx(expected)


def test_a_frailty_is_no_indicator():
    events = {
        "death": jf.Event("Surv(end, died == 1) ~ (1 | id)", "exponential"),
        "other": jf.Event("Surv(end, died == 2) ~ random(death, 'Intercept')", "exponential"),
    }
    subjects = small_study()[1].assign(died=np.arange(40) % 3)
    sds = prior_sds(jf.JointModel({}, events, "t"), (None, subjects))
    assert sds["other:random(death, 'Intercept')"] == pytest.approx(2.5)


def test_a_steep_slope_in_a_short_phase_is_not_shrunk():
    visits, subjects = study_with_level_of(60)
    visits = pd.concat([visits, visits[visits["t"] == 0].assign(t=0.01)])
    sds = prior_sds(model_of("x", LINE + " + I(t < 0.02):t"), (visits, subjects))
    assert sds["m:I(t < 0.02):t"] > 2.5 * visits["y"].std() / 0.01


def test_the_users_scaling_and_older_constants_keep_their_priors():
    tables, model = study_with_level_of(4), model_of("flag")
    scaled = model_of("flag", event={"scaling": {"flag": [0, 0.25]}})
    assert prior_sds(scaled, tables)["death:flag"] == pytest.approx(10)
    constants = model.constants(*tables)
    scaling = constants["events"]["death"]["scaling"]
    scaling["flag"] = scaling["flag"][:3]  # as formats 1 to 4 hold it
    share = 4 / SUBJECTS
    expected = 2.5 / np.sqrt(share * (1 - share))
    assert prior_sds(model, tables, constants)["death:flag"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "formula",
    ["{0} + {0}:log(t + 1)", "{0} + {0}:ns(t, 2)", "{0}:I(t <= 3) + {0}:I(t > 3)", "{0} * t"],
)
def test_a_text_arm_is_compared_over_time_as_a_numeric_one_is(formula):
    visits, subjects = study_with_level_of(60)
    text, numeric = (
        Likelihood(model_of(formula.format(arm)), visits, subjects) for arm in ("last", "flag")
    )
    assert [name.replace("last[z]", "flag") for name in text.names] == numeric.names
    values, b = np.linspace(0.1, 0.5, len(text.names)), np.zeros((2, SUBJECTS))
    assert text.log_hazard(values, b, [1, 4]) == pytest.approx(
        numeric.log_hazard(values, b, [1, 4])
    )


def test_older_constants_keep_a_course_over_time_for_each_level():
    tables, model = study_with_level_of(60), model_of("last + last:log(t + 1)")
    constants = model.constants(*tables)
    constants["events"]["death"].pop("in_baseline", None)
    assert "death:last[a]:log(t + 1)" in Likelihood(model, *tables, constants).names
