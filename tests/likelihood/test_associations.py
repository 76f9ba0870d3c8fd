"""Each association against direct numerical calculation, and the smooth against a truth."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, interpolate, stats
from scipy.special import expit
from support import Likelihood, assert_recovers, cohort, fitted, model_of, small_study

import jointfit as jf

N, KNOTS = 8, [0, 1.5, 3, 6]
TIMES = [1e-9, 0.3, 1.7, 4.2, 7.5]
B = np.random.default_rng(1).normal(0, 0.3, (2, N))
VISITS, SUBJECTS = small_study(N)
X = SUBJECTS["x"].to_numpy()
SPLINE = interpolate.CubicSpline(KNOTS, [0, 1, -0.5, 0.7], bc_type="natural")
BASIS = "ns(t, knots=c(1.5, 3), boundary=c(0, 6))"
MARKER = f"y ~ {BASIS} + x:t + log(t + 1) + (log(t + 1) | id)"


def m(t, i):
    spline = SPLINE(min(t, 6)) + max(t - 6, 0) * SPLINE(6, 1)
    return 0.5 + B[0, i] + spline + 0.2 * X[i] * t + (0.4 + B[1, i]) * np.log(t + 1)


def slope(t, i):
    return (m(t + 1e-5, i) - m(t - 1e-5, i)) / 2e-5


def area(low, high, i):
    return integrate.quad(m, low, high, (i,), points=[k for k in KNOTS if low < k < high] or None)[
        0
    ]


DIRECT = {
    "value(m)": m,
    "value(m, lag=2)": lambda t, i: m(max(t - 2, 0), i),
    "slope(m)": slope,
    "slope(m, lag=1)": lambda t, i: slope(max(t - 1, 0), i),
    "abs(slope(m))": lambda t, i: abs(slope(t, i)),
    "acceleration(m)": lambda t, i: (m(t + 3e-4, i) - 2 * m(t, i) + m(t - 3e-4, i)) / 9e-8,
    "area(m)": lambda t, i: area(0, t, i),
    "area(m, window=2)": lambda t, i: area(max(t - 2, 0), t, i),
    "average(m)": lambda t, i: area(0, t, i) / t,
    "average(m, window=2, lag=1)": lambda t, i: (
        area(max(t - 3, 0), t - 1, i) / min(t - 1, 2) if t > 1 else m(0, i)
    ),
    "random(m, 'log(t + 1)')": lambda t, i: B[1, i],
    "value(m):x": lambda t, i: m(t, i) * X[i],
    "value(m):slope(m)": lambda t, i: m(t, i) * slope(t, i),
    "expit(3 * (value(m) - x * t))": lambda t, i: expit(3 * (m(t, i) - X[i] * t)),
    "value(m):I(t > 2)": lambda t, i: m(t, i) * (t > 2),
}


@pytest.mark.parametrize("term", DIRECT)
def test_the_term_and_its_cumulative_hazard(term):
    case, direct = Likelihood(model_of(term, MARKER, "exponential"), VISITS, SUBJECTS), DIRECT[term]
    coding, grid = case.frozen.markers[0].coding, np.linspace(0, 6, 9)
    basis = coding.code(
        case.frozen.markers[0].predictors[""].fixed[1].pieces[0].factor, lambda _: grid
    )
    weights = np.linalg.lstsq(basis.T, SPLINE(grid), rcond=None)[0]
    given = {f"m:{BASIS}[{k + 1}]": weight for k, weight in enumerate(weights)}
    values = case.values(
        given | {"m:Intercept": 0.5, "m:x:t": 0.2, "m:log(t + 1)": 0.4, f"death:{term}": 0.3}
    )
    expected = 0.3 * np.array([[direct(t, i) for i in range(N)] for t in TIMES])
    assert case.log_hazard(values, B, TIMES) == pytest.approx(expected, abs=1e-6)
    edges = [t for t in (0, 1, 1.5, 2, 3) if t < SUBJECTS["end"][0]] + [SUBJECTS["end"][0]]
    total = sum(
        integrate.quad(lambda t: np.exp(0.3 * direct(t, 0)), *edges[k : k + 2], epsabs=1e-6)[0]
        for k in range(len(edges) - 1)
    )
    assert case.cumulative(values, B, replace(case.rule, panels=64))[0, 0] == pytest.approx(
        total, rel=1e-5
    )


def test_the_area_of_log_time_in_days_and_of_a_covariate_carried_forward():
    visits = VISITS.assign(t=365 * VISITS["t"], dose=np.arange(len(VISITS)) % 3)
    model = model_of("area(m)", "y ~ log(t + 1) + dose + (1 | id)", "exponential")
    case = Likelihood(model, visits, SUBJECTS.assign(end=365 * SUBJECTS["end"]))
    values, t = case.values({"m:log(t + 1)": 1, "m:dose": 2, "death:area(m)": 1}), 700.0
    doses = [
        rows["dose"] @ np.diff(np.minimum(rows["t"], t), append=t)
        for _, rows in visits.groupby("id")
    ]
    expected = (t + 1) * np.log(t + 1) - t + 2 * np.array(doses)
    assert case.log_hazard(values, np.zeros((1, N)), [t])[0] == pytest.approx(expected, rel=1e-9)


def test_expected_is_on_the_response_scale():
    marker = jf.Marker("y > 1 ~ t + (1 | id)", "bernoulli")
    case = Likelihood(model_of("expected(m)", marker, "exponential"), VISITS, SUBJECTS)
    values = case.values({"m:t": 0.3, "death:expected(m)": 2})
    assert case.log_hazard(values, B[:1], [2.0])[0] == pytest.approx(2 * expit(0.6 + B[0]))


def smooth_fit(truth):
    return fitted(
        model_of("s(value(m))", baseline="exponential"),
        cohort(500, 15, lambda t, m, s: -3 + truth(m)),
    )


@pytest.mark.slow
def test_a_smooth_recovers_a_u_shape_and_extends_linearly():
    fit = smooth_fit(lambda m: 0.7 * (m - 1) ** 2)
    curve = fit.association_curve(reference=1, level=0.99)
    table = curve.table.query("supported")
    assert np.exp(0.7 * (table["value"] - 1) ** 2).between(table["lower"], table["upper"]).all()
    (turn,) = curve.turning_point.itertuples()
    assert turn.kind == "minimum"
    assert turn.lower < 1 < turn.upper
    form, posterior = fit._posterior.frozen.form, fit._posterior
    case = Likelihood(fit.model, *cohort(500, 15, lambda t, m, s: -3 + 0.7 * (m - 1) ** 2))
    for far in (-20, 20):
        b = np.zeros((form.effects, 500))
        b[0, :3] = far + np.arange(3)
        assert np.diff(case.log_hazard(posterior.pooled[0], b, [1.0])[0, :3], 2) == pytest.approx(
            0, abs=1e-7
        )


@pytest.mark.slow
def test_a_smooth_shrinks_to_a_line():
    fit = smooth_fit(lambda m: m)
    table = fit.association_curve(reference=1, level=0.99).table.query("supported")
    assert np.exp(table["value"] - 1).between(table["lower"], table["upper"]).all()
    curve = np.log(table["hazard_ratio"])
    bend = curve - np.polyval(np.polyfit(table["value"], curve, 1), table["value"])
    # Unpenalised, each of the six wiggles would add a variance of 1 / events.
    assert bend.std() < np.sqrt(6 / fit.audit["death"]["events"])
    spread = fit.estimate("`sd(s(value(m)))`")["median"].item()
    assert spread < stats.t(4).ppf(0.75)  # the prior's median


@pytest.mark.slow
def test_a_horseshoe_shrinks_the_terms_that_do_nothing():
    visits, subjects = cohort(200, 17, lambda t, m, s: -3.5 + m)
    noise = {f"u{k}": np.random.default_rng(k).normal(size=200) for k in range(8)}
    terms, study = f"value(m) + value(m):({' + '.join(noise)})", (visits, subjects.assign(**noise))
    plain, shrunk = (
        fitted(model_of(terms, baseline="exponential", event={"priors": priors}), study)
        for priors in ({}, {"associations": "horseshoe(0.2, 2)"})
    )
    assert_recovers(shrunk, {"death": {"value(m)": 1}})
    plain, shrunk = plain.hazard_ratios(), shrunk.hazard_ratios()
    # A horseshoe spares what looks like a signal, so the typical term is the measure.
    before, after = (
        np.abs(np.log(table["hazard_ratio"][1:])).median() for table in (plain, shrunk)
    )
    assert after < 0.5 * before
