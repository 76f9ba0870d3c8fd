"""A formula's columns and bases, against formulaic and SciPy."""

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from scipy.interpolate import BSpline, CubicSpline

import jointfit as jf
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
    are_same = np.isclose(ours[:, None], theirs, atol=1e-9).all(2)
    assert are_same.any(1).all()
    assert are_same.any(0).all()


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
