"""Formulas: their columns against formulaic and SciPy, and what they refuse."""

import contextlib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import BSpline, CubicSpline
from support import model_of, small_study

import jointfit as jf
from jointfit.spec.expression import on_columns
from jointfit.spec.formula import parse_formula
from jointfit.spec.syntax import parse
from jointfit.terms.bases import basis, learn_basis
from jointfit.terms.coding import Coding

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": RNG.uniform(1, 9, 60).round(2),
        "w": RNG.normal(size=60),
        "a": RNG.choice(["p", "q", "r"], 60).astype(object),
        "b": RNG.choice(["u", "v"], 60).astype(object),
    }
)


def lookup(name):
    return FRAME[name].to_numpy()


def columns(right):
    terms, coding = parse_formula(f"~ {right}").terms, Coding({}, {})
    for factor in {factor for term in terms for factor in term}:
        coding.learn(factor, lookup, {})
    found = coding.columns(terms)
    return [c.name for c in found], coding.matrix([c.pieces for c in found], lookup, len(FRAME))


@pytest.mark.parametrize(
    "right",
    [
        "x + w",
        "x * a",
        "a * b * w",
        "x:a",
        "x + x:a",
        "0 + a + b",
        "a + b - 1",
        "a / b",
        "(x + w + b)**2",
        "x * w - x:w",
        "log(x) + I(w**2):b",
        "bs(x, knots=[3, 5])",
        "bs(x, degree=2, knots=[4]):w",
        "poly(x, 3)",
    ],
)
def test_columns_are_formulaics(right):
    ours, theirs = columns(right)[1], model_matrix(right, FRAME).to_numpy(float).T
    assert ours.shape == theirs.shape
    assert all(np.isclose(column, theirs, atol=1e-9).all(1).any() for column in ours)


def test_rs_own_functions():
    x, a = FRAME["x"], FRAME["a"]
    z = (x - x.mean()) / x.std()
    assert columns("0 + scale(x) + I(scale(x)^2)")[1] == pytest.approx(np.array([z, z**2]))
    assert columns("0 + scale(x, scale=FALSE)")[1][0] == pytest.approx(x - x.mean())
    assert columns("0 + ifelse(a == 'p', x, 0)")[1][0] == pytest.approx(x.where(a == "p", 0))
    assert np.array_equal(columns("splines::ns(x, 2)")[1], columns("ns(x, 2)")[1])
    for text in ("relevel(factor(a), ref='r')", "relevel(a, 'r')", "factor(a, levels=c('r', 'p'))"):
        assert columns(text)[0][1:] == [f"{text}[p]", f"{text}[q]"]
    assert columns("ifelse(x > 5, 'high', 'low')")[1][1] == pytest.approx((x <= 5) * 1)
    names, matrix = columns("0 + cut(x, c(0, 2.5, 5, Inf))")
    assert [name.partition("))")[2] for name in names] == ["[(0,2.5]]", "[(2.5,5]]", "[(5,Inf]]"]
    assert np.array_equal(matrix.argmax(0), pd.cut(x, [0, 2.5, 5, np.inf], labels=False))
    assert np.array_equal(columns("0 + cut(x, 3)")[1].argmax(0), pd.cut(x, 3, labels=False))
    with pytest.raises(jf.InputError, match="no interval for"):
        columns("cut(x, c(2, 5, 9))")


def test_rs_own_spellings_of_a_model():
    visits, subjects = small_study()
    plain = model_of().priors(visits, subjects)
    event = jf.Event("survival::Surv(end, died) ~ x + value(m) + cluster(id)", "weibull")
    assert replace(model_of(), events={"death": event}).priors(visits, subjects).equals(plain)
    terms = set(model_of("x * strata(arm)").priors(visits, subjects)["term"])
    assert {"x", "x:strata(arm)[b]", "x:strata(arm)[c]", "Intercept[a]", "shape[c]"} <= terms
    visits = visits.assign(k=visits["y"].rank() % 5, n=6, f=lambda v: 6 - v["k"])
    stated = model_of(marker=jf.Marker("k ~ t + (1 | id)", "binomial", trials="n"))
    for counts in ("cbind(k, n - k)", "cbind(k, f)"):
        model = model_of(marker=jf.Marker(f"{counts} ~ t + (1 | id)", "binomial"))
        assert model.priors(visits, subjects).equals(stated.priors(visits, subjects))


@pytest.mark.parametrize("effects", ["ns(t, 2)", "grade"])
def test_two_bars_leave_no_correlation(effects):
    visits, subjects = small_study()
    visits["grade"] = np.random.default_rng(0).choice(["a", "b", "c"], len(visits))
    terms = model_of(marker=f"y ~ t + ({effects} || id)").priors(visits, subjects)["term"]
    assert terms.str.startswith("sd(").sum() == 3
    assert not terms.str.startswith("cor(").any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hazard": "x:I(1 < t <= 3)"}, r"Write \(1 < t\) & \(t <= 3\)"),
        ({"hazard": "value(m) + x > 1"}, "in parentheses"),
        ({"hazard": "value(m) + arm == 'a'"}, "in parentheses|not for equality"),
        ({"marker": "y ~ t * x > 0 + (1 | id)"}, "in parentheses|no random effects"),
        ({"marker": "y ~ t * (x - 1) + (1 | id)"}, r"Write I\(x - 1\)"),
        ({"hazard": "tt(x)"}, "the clock"),
        ({"hazard": "pspline(x)"}, r"Write ns\(x, 3\)"),
        ({"event": {"weights": "x"}}, "weights are not supported"),
        ({"hazard": "x + cluster(arm)"}, r"cluster\(arm\) is not supported"),
        ({"marker": "y ~ factor(t) + (1 | id)"}, r"per_visit\(t, at=c\("),
    ],
)
def test_a_formula_that_would_mean_something_else(arguments, message):
    with pytest.raises(jf.InputError, match=message):
        model_of(**arguments).priors(*small_study())


def test_names_are_the_formulas_text():
    names = columns("x:a + I((w - 1)**2) + x + factor(b, ref='v') + ns(w, 2)")[0]
    assert names == [
        "Intercept",
        "I((w - 1)**2)",
        "x",
        "factor(b, ref='v')[u]",
        "ns(w, 2)[1]",
        "ns(w, 2)[2]",
        "x:a[q]",
        "x:a[r]",
    ]


def test_natural_splines_span_scipys_and_extend_linearly():
    state = learn_basis(parse("ns(x, knots=c(3, 5), Boundary.knots=c(1, 9))"), lookup("x"))
    spline, x = CubicSpline([1, 3, 5, 9], [0, 2, -1, 3], bc_type="natural"), np.linspace(1, 9, 30)
    weights = np.linalg.lstsq(basis(state, x).T, spline(x), rcond=None)[0]
    for order in (0, 1, 2):
        assert weights @ basis(state, x, order) == pytest.approx(spline(x, order), abs=1e-9)
    assert weights @ basis(state, np.array([12.0])) == pytest.approx(spline(9) + 3 * spline(9, 1))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_b_splines_and_their_derivatives_are_scipys(order):
    state, x = learn_basis(parse("bs(x, 6)"), lookup("x")), np.linspace(0, 10, 41)
    assert basis(state, x, order) == pytest.approx(
        BSpline(state["knots"], np.eye(7), 3)(x, order).T[1:], abs=1e-10
    )


def test_tied_values_do_not_merge_knots():
    knots = learn_basis(parse("ns(x, 4)"), np.array([0.0] * 50 + [1, 2, 3, 4]))["knots"]
    assert len(set(knots)) == 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-2^2", -4),
        ("2^3^2", 512),
        ("2**-1", 0.5),
        ("1 - 2 - 3", -4),
        ("8 / 4 * 2", 4),
        ("1 < 2 & !(3 < 2)", 1),
        ("2 %in% c(1, 2)", 1),
        ("pmax(1, 2) + softplus(0)", 2 + np.log(2)),
        ("expit(logit(0.3))", 0.3),
    ],
)
def test_arithmetic(text, expected):
    assert on_columns(parse(text), lookup, {}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"marker": "y ~ t + (1 | centre/id)"}, "Nested"),
        ({"marker": "y ~ t + (1 | id) + (1 | centre) + (1 | rater)"}, "crossed"),
        ({"marker": "y ~ t"}, "no random effects"),
        ({"marker": "y ~ value(m) + (1 | id)"}, "event's formula"),
        ({"hazard": "value(m)^2"}, r"write I\(value\(m\)\^2\)"),
        ({"hazard": "value(m) / log(x)"}, "For a ratio"),
        ({"hazard": "2 * value(m)"}, "inside I"),
        ({"hazard": "value(mm)"}, "Did you mean 'm'"),
        ({"hazard": "valeu(m)"}, "Did you mean 'value'"),
        ({"hazard": "value(m, lagg=1)"}, "Did you mean 'lag'"),
        ({"hazard": "I(x - mean(x))"}, "Unknown function"),
        ({"hazard": "x + frailty(centre)"}, r"write \(1 \| centre\)"),
        ({"hazard": "ns(value(m), 3)"}, r"s\(value"),
        ({"surv": "end"}, r"Surv\(time, status\)"),
        ({"surv": "end, status, type='mstate'"}, "each transition"),
        ({"baseline": "weibul"}, "Did you mean 'weibull'"),
        ({"event": {"prior": {}}}, "Did you mean 'priors'"),
        ({"hazard": "(" * 40 + "x" + ")" * 40}, "nested at most"),
        ({"hazard": "x + " * 2000 + "x"}, "at most 5000 characters"),
        ({"hazard": "*".join(f"x{k}" for k in range(40))}, "at most 300 terms"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(jf.InputError, match=message):
        model_of(**arguments)


@pytest.mark.parametrize(
    "code",
    [
        "__import__('os').system('touch {}')",
        "open('{}', 'w')",
        "I(x.__class__())",
        "eval('1')",
        "I((lambda: 1)())",
        "np.save('{}', x)",
        "I([c for c in x])",
        "{{open('{}', 'w')}}",
        "factor(open('{}', 'w'))",
    ],
)
def test_a_formula_cannot_run_code(code, tmp_path):
    with pytest.raises(jf.InputError):
        model_of(code.format(tmp_path / "ran"))
    assert not list(tmp_path.iterdir())


PIECES = [
    *"()+-*/:^~|,=<>!&[]`'1 0",
    "x",
    "m",
    "value(m)",
    "I(",
    "s(",
    "ns(",
    "c(",
    "strata(",
    "lag=",
    "==",
    "'a'",
    "%in%",
    "random(",
]


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_a_model_or_a_clear_error(text):
    with contextlib.suppress(jf.InputError):
        assert model_of(text).events["death"].formula.endswith(text)
