"""A table's row says what it is for, and a picture's axis follows its data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import MARKER_TRUTH, at_parameters, model_of, small_study

import jointfit as jf
from jointfit.display.estimates import trajectories


def with_levels(order, formula, given, **options):
    visits, subjects = small_study()
    subjects["arm"] = pd.Categorical.from_codes(np.arange(40) % 3, order, ordered=True)
    model = model_of(formula, baseline="exponential", **options)
    parameters = {"m": MARKER_TRUTH, "death": {"Intercept": -3} | given}
    return at_parameters(model, (visits, subjects), parameters)


def cells(*fits, **options):
    return jf.table(*fits, **options).frame.set_index("Term").map(lambda text: text[:4])


def test_rows_name_their_reference():
    first = with_levels(["a", "b", "c"], "arm", {"arm[b]": 1, "arm[c]": 2})
    second = with_levels(["b", "a", "c"], "arm", {"arm[a]": -1, "arm[c]": 1})
    rows = cells(first, second, first)
    assert rows.loc["arm: c (vs a)"].tolist() == ["7.39", "", "7.39"]
    assert rows.loc["arm: c (vs b)"].tolist() == ["", "2.72", ""]


def test_an_effect_within_the_reference_names_it_where_the_models_differ():
    def fit(order):
        terms = [f"arm[{level}]{partner}" for level in order[1:] for partner in ("", ":x")]
        given = dict.fromkeys(["x", *terms], 1)
        return with_levels(order, "arm * x", given, labels={"arm[c]": "High dose"})

    first, second = fit(["a", "b", "c"]), fit(["b", "a", "c"])
    rows = cells(first, second)
    assert rows.loc["x (reference arm: a)"].tolist() == ["2.72", ""]
    assert rows.loc["High dose (reference arm: b)"].tolist() == ["", "2.72"]
    assert {"x", "High dose"} <= set(cells(first, first).index)


def test_a_frailtys_ratio_is_per_its_fitted_sd_draw_by_draw():
    frailty = "random(death, 'Intercept')"
    surv = "Surv(end, died == {}) ~ "
    events = {
        "death": jf.Event(surv.format(1) + "(1 | id)", "exponential"),
        "other": jf.Event(
            surv.format(2) + f"{frailty} + {frailty}:flag + exp({frailty} * x)", "exponential"
        ),
    }
    subjects = small_study()[1].assign(died=np.arange(40) % 3, flag=np.arange(40) % 2)
    terms = {frailty: 1, f"{frailty}:flag": 0.5, f"exp({frailty} * x)": 0.1}
    given = {"death": {"Intercept": -3, "sd(Intercept)": 1}, "other": {"Intercept": -3} | terms}
    known = at_parameters(jf.JointModel({}, events, "t"), (None, subjects), given)._estimates
    sds, values = np.linspace(1, 2, 32), known.values.copy()
    values[..., known.names.index("death: sd(Intercept)")] = sds.reshape(2, 16)
    fit = jf.Predictor(replace(known, values=values))
    ratios = jf.table(fit, per="sd").frame.iloc[1:4]
    for text, (unit, coefficient) in zip(
        ratios["Estimate"], [(sds, 1), (1 + 0 * sds, 0.1), (sds, 0.5)], strict=True
    ):
        expected = np.exp(np.quantile(coefficient * unit, [0.5, 0.025, 0.975]))
        assert text == "{:.2f} ({:.2f} to {:.2f})".format(*expected)
    assert ratios["Term"].iloc[0] == "Frailty of death, per SD (1.5)"


@pytest.mark.parametrize(
    ("label", "needs", "written"),
    [
        ("Возраст", r"\usepackage[T2A]{fontenc}", "Возраст"),
        ("Ciąża", r"\usepackage[T1]{fontenc}", r"Ci\k{a}"),
        ("年齢", "XeLaTeX", "年齢"),
        ("Größe ≥ 2", r"\begin{tabular}", r"\geq"),
    ],
)
def test_latex_says_what_its_letters_need(label, needs, written):
    source = jf.table(with_levels(["a", "b", "c"], "x", {"x": 1}, labels={"x": label})).to_latex()
    assert needs in source.splitlines()[0]
    assert written in source


def test_one_wide_band_does_not_set_every_axis():
    times = np.linspace(0, 1, 40)
    fitted = pd.concat(
        pd.DataFrame({"id": subject, "time": times, "median": 50.0, "lower": 45.0, "upper": upper})
        for subject, upper in (("1", 55.0), ("2", 55 + 1800 * times**6))
    ).assign(marker="sld", column="sld", outcome="")
    measured = pd.DataFrame({"id": ["1", "2"], "marker": "sld", "time": 0, "observed": [30, 90]})
    for axes in trajectories(measured, fitted, "year").axes:
        bottom, top = axes.get_ylim()
        assert 0 < bottom < 30
        assert 90 < top < 150
