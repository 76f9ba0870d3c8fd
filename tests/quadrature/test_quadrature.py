"""The cumulative hazard against SciPy's adaptive integration."""

import numpy as np
import pytest
from scipy import integrate, optimize
from support import Likelihood, model_of, small_study

from jointfit.quadrature.time import MAX_NODES, Rule

N = 8
B = np.random.default_rng(1).normal(0, [[0.6], [0.1]], (2, N))
MARKER = {"m:Intercept": 0.5, "m:t": 0.18, "death:Intercept": -3.0}


def m(t, i):
    return 0.5 + B[0, i] + (0.18 + B[1, i]) * t


def by_scipy(case, hazard, points=lambda i: (), power=0.0):
    """The integral of t^power * hazard, split at the given points."""
    totals = []
    for i, end in enumerate(case.study.records.exit):
        edges = [0, *sorted(p for p in points(i) if 0 < p < end), end]
        total = (
            integrate.quad(
                hazard, *edges[:2], (i,), weight="alg", wvar=(power, 0), epsrel=1e-11, epsabs=0
            )[0]
            if power
            else integrate.quad(hazard, *edges[:2], (i,), epsrel=1e-11, epsabs=0)[0]
        )
        for k in range(1, len(edges) - 1):
            total += integrate.quad(
                lambda t, i=i: t**power * hazard(t, i), *edges[k : k + 2], epsrel=1e-11, epsabs=0
            )[0]
        totals.append(total)
    return np.array(totals)


def refined(case, values, rule=None):
    """Double the rule until H stops changing."""
    rule = rule or case.rule
    last = case.cumulative(values, B, rule)[0]
    while (rule := rule.finer()).nodes <= MAX_NODES:
        before, last = last, case.cumulative(values, B, rule)[0]
        if np.abs(last / before - 1).max() < 3e-7:
            break
    return last


@pytest.mark.parametrize("shape", [0.3, 0.6, 1.1, 6.0])
def test_weibull(shape):
    case = Likelihood(model_of("value(m)"), *small_study(N))
    values = case.values(MARKER | {"death:shape": shape, "death:value(m)": 1.35})
    expected = by_scipy(case, lambda t, i: shape * np.exp(-3 + 1.35 * m(t, i)), power=shape - 1)
    assert refined(case, values) == pytest.approx(expected, rel=1e-6)
    assert case.cumulative(values, B)[0] == pytest.approx(expected, rel=1e-6)


def test_simpson_converges_despite_the_singularity():
    case = Likelihood(model_of("value(m)"), *small_study(N))
    values = case.values(MARKER | {"death:shape": 0.6, "death:value(m)": 1.35})
    expected = by_scipy(case, lambda t, i: 0.6 * np.exp(-3 + 1.35 * m(t, i)), power=-0.4)
    errors = [
        np.abs(
            case.cumulative(values, B, case.layout.initial_rule("simpson", n))[0] / expected - 1
        ).max()
        for n in (65, 129, 513)
    ]
    assert errors[0] / errors[1] > 7  # graded panels give the order 5 * shape = 3
    assert errors[2] < 1e-6


@pytest.mark.parametrize("kind", ["gauss", "simpson"])
def test_piecewise(kind):
    knots = [1.0, 2.5, 4.0]
    case = Likelihood(
        model_of("value(m)", baseline="piecewise", event={"knots": knots}), *small_study(N)
    )
    levels = [0, 1.5, -1.0, 0.7]
    values = case.values(
        MARKER
        | {"death:value(m)": 1.35}
        | {f"death:baseline[{k + 1}]": levels[k] for k in (1, 2, 3)}
    )
    expected = by_scipy(
        case,
        lambda t, i: np.exp(-3 + levels[np.searchsorted(knots, t)] + 1.35 * m(t, i)),
        lambda i: knots,
    )
    assert refined(case, values, case.layout.initial_rule(kind)) == pytest.approx(
        expected, rel=1e-6
    )
    at_knot = case.log_hazard(values, B, [2.5])[0]
    assert at_knot == pytest.approx(-3 + 1.5 + 1.35 * m(2.5, np.arange(N)))


def test_a_steep_square_defeats_one_panel_but_not_refinement():
    case = Likelihood(model_of("I(value(m)**2)", baseline="exponential"), *small_study(N))
    values = case.values(MARKER | {"death:I(value(m)**2)": 30.0})
    expected = by_scipy(case, lambda t, i: np.exp(-3 + 30 * m(t, i) ** 2))
    assert np.abs(case.cumulative(values, B, Rule(order=15))[0] / expected - 1).max() > 1e-2
    assert refined(case, values) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("baseline", ["exponential", "weibull"])
def test_steps_are_integrated_up_to_their_crossing_times(baseline):
    hazard = "value(m) + I(value(m) > 1) + I(exp(value(m)) <= 4)"
    case = Likelihood(model_of(hazard, baseline=baseline), *small_study(N))
    shape = 0.6 if baseline == "weibull" else 1.0
    given = {
        "death:value(m)": 0.5,
        "death:I(value(m) > 1)": 2.0,
        "death:I(exp(value(m)) <= 4)": -1.0,
    }
    values = case.values(MARKER | given | ({"death:shape": shape} if shape != 1 else {}))

    def crossings(i):
        return [optimize.brentq(lambda t, c=c: m(t, i) - c, -1e4, 1e4) for c in (1, np.log(4))]

    def hazard(t, i):
        return shape * np.exp(-3 + 0.5 * m(t, i) + 2 * (m(t, i) > 1) - (m(t, i) <= np.log(4)))

    assert sum(0 < crossings(i)[0] < case.study.records.exit[i] for i in range(N)) >= 3
    expected = by_scipy(case, hazard, crossings, shape - 1)
    assert refined(case, values) == pytest.approx(expected, rel=1e-6)
