"""Nonlinear trajectories, variability and unknowns, at fixed values. The answers are NumPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.special import expit
from support import (
    LINE,
    MARKER_TRUTH,
    Likelihood,
    at_truth,
    fitted,
    model_of,
    small_study,
)

import jointfit as jf
from jointfit.catalog.backend import float64
from jointfit.catalog.curves import CURVES
from jointfit.catalog.functions import FUNCTIONS
from jointfit.display.report import equations
from jointfit.likelihood.population import constrain, unconstrain

E = np.exp
CURVE_VALUES = {
    "stein_fojo": (lambda t, b, s, g: E(b) * (E(-E(s) * t) + E(E(g) * t) - 1), [0.5, 0.9, -1.5]),
    "claret": (
        lambda t, b, g, k, r: E(b + E(g) * t - E(k) / E(r) * (1 - E(-E(r) * t))),
        [0.5, -1.5, 0.3, 0.1],
    ),
    "logistic": (lambda t, a, z, c, r: a + (z - a) * expit(E(r) * (t - c)), [0.5, 3, 2.5, 0.8]),
    "asymptotic": (lambda t, a, z, r: z + (a - z) * E(-E(r) * t), [0.5, 3, 0.6]),
    "change_point": (
        lambda t, a, u, v, c, w: a + u * t + (v - u) * E(w) * np.logaddexp(0, (t - c) / E(w)),
        [2, -0.5, 0.8, 3, -1.2],
    ),
}
TIMES = [0.3, 2.9, 7.0]


def nonlinear(right, values, first="~ (1 | id)", **options):
    names = [f"p{k}" for k in range(len(values))]
    return jf.Marker(
        f"y ~ {right}",
        parameters=dict.fromkeys(names, "~ 1") | {"p0": first},
        priors={f"{p}[Intercept]": f"normal({v}, 0.1)" for p, v in zip(names, values, strict=True)},
        **options,
    )


def read(marker, term, given, times=TIMES, **options):
    """A term of the hazard for the first subject, whose random effects are 0."""
    case = Likelihood(model_of(term, marker, "exponential", **options), *small_study(12))
    values = case.values({f"m:{key}": value for key, value in given.items()} | {f"death:{term}": 1})
    return case.log_hazard(values, np.zeros((case.form.effects, 12)), times)[:, 0]


def numerically(term, m, t):
    def area(start, half_life=np.inf, f=m):
        return integrate.quad(lambda s: f(s) * 0.5 ** ((t - s) / half_life), max(start, 0), t)[0]

    return {
        "value(m)": lambda: m(t),
        "slope(m)": lambda: (m(t + 1e-5) - m(t - 1e-5)) / 2e-5,
        "acceleration(m)": lambda: (m(t + 1e-4) - 2 * m(t) + m(t - 1e-4)) / 1e-8,
        "area(m)": lambda: area(0),
        "area(m, window=2)": lambda: area(t - 2),
        "area(m, half_life=0.1)": lambda: area(0, 0.1),
        "average(m, half_life=2)": lambda: area(0, 2) / area(0, 2, lambda s: 1),
    }[term]()


@pytest.mark.parametrize("name", CURVES)
def test_each_curves_slopes_and_areas(name):
    function, values = CURVE_VALUES[name]
    given = {f"p{k}[Intercept]": value for k, value in enumerate(values)}
    call = f"{name}(t, {', '.join(f'p{k}' for k in range(len(values)))})"
    terms = ["value(m)", "slope(m)", "acceleration(m)", "area(m)", "area(m, half_life=0.1)"]
    for right, outer, own in ((call, np.positive, terms), (f"log({call})", np.log, terms[:2])):
        for term in own:
            expected = [numerically(term, lambda s: outer(function(s, *values)), t) for t in TIMES]  # noqa: B023
            found = read(nonlinear(right, values), term, given)
            assert found == pytest.approx(expected, rel=1e-5, abs=1e-6), term


@pytest.mark.parametrize("name", [name for name, f in FUNCTIONS.items() if f.arity == 1] + ["f"])
def test_each_functions_derivatives(name):
    function = np.arctan if name == "f" else FUNCTIONS[name].apply
    marker = nonlinear(f"{name}(expit(p0) / (1 + t)^p1) * maximum(t, p1)", [0.4, 1.5])
    for term in ("slope(m)", "acceleration(m)"):
        expected = [
            numerically(term, lambda s: function(expit(0.4) / (1 + s) ** 1.5) * max(s, 1.5), t)
            for t in TIMES
        ]
        given = {"p0[Intercept]": 0.4, "p1[Intercept]": 1.5}
        found = read(marker, term, given, functions={"f": jnp.arctan} if name == "f" else {})
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    "term", ["slope(m)", "acceleration(m)", "area(m, window=2)", "average(m, half_life=2)"]
)
def test_a_parameter_that_changes_with_time(term):
    marker = nonlinear("exp(p0) * ifelse(t > 2, p1 * t, 1)", [0, 0.7], "~ sqrt(t + 1) + (1 | id)")
    given = {"p0[sqrt(t + 1)]": 0.3, "p1[Intercept]": 0.7}

    def m(s):
        return E(0.3 * (s + 1) ** 0.5) * (0.7 * s if s > 2 else 1)

    expected = [numerically(term, m, t) for t in TIMES]
    assert read(marker, term, given) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("term", ["area(m, half_life=0.1)", "average(m, half_life=2)"])
def test_a_linear_markers_fading_area(term):
    marker, given = "y ~ sqrt(t) + (1 | id)", {"Intercept": 0.5, "sqrt(t)": 2}
    expected = [numerically(term, lambda s: 0.5 + 2 * s**0.5, t) for t in TIMES]
    assert read(marker, term, given) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("name", CURVES)
def test_no_curve_overflows(name):
    values = CURVE_VALUES[name][1]
    given = {f"p{k}[Intercept]": value for k, value in enumerate(values)}
    call = f"{name}(t, {', '.join(f'p{k}' for k in range(len(values)))})"
    for term in ("value(m)", "slope(m)"):
        assert np.isfinite(read(nonlinear(call, values), term, given, [1e5])).all()
    if CURVES[name].is_size:  # whose logarithm is exact however large
        found = read(nonlinear(f"log({call})", values), "slope(m)", given, [1e5])
        assert found == pytest.approx(E(-1.5))


def as_nonlinear(hazard):
    priors = {"a[Intercept]": "normal(0, 100)", "b[Intercept]": "normal(0, 100)"}
    parameters = {"a": "~ x + (1 | id)", "b": "~ (1 | id)"}
    return model_of(hazard, jf.Marker("y ~ a + b * t", parameters=parameters, priors=priors))


NAMES = {
    "Intercept": "a[Intercept]",
    "x": "a[x]",
    "t": "b[Intercept]",
    "sigma": "sigma",
    "sd(Intercept)": "sd(a[Intercept])",
    "sd(t)": "sd(b[Intercept])",
    "cor(Intercept, t)": "cor(a[Intercept], b[Intercept])",
}


@pytest.mark.slow
def test_a_linear_model_written_as_a_nonlinear_one_has_its_density():
    tables, hazard = small_study(12), "value(m) + slope(m) + area(m)"
    marker = MARKER_TRUTH | {"x": 0.2}
    death = {"Intercept": -3, "shape": 1.2, "value(m)": 0.4, "slope(m)": 1, "area(m)": 0.05}
    linear = model_of(hazard, "y ~ x + t + (t | id)").log_likelihood(
        *tables, parameters={"m": marker, "death": death}
    )
    renamed = {NAMES[term]: value for term, value in marker.items()}
    found = as_nonlinear(hazard).log_likelihood(*tables, parameters={"m": renamed, "death": death})
    # Each subject's integral is good to 0.001.
    assert found["log_likelihood"].tolist() == pytest.approx(linear["log_likelihood"], abs=0.002)


@pytest.mark.slow
def test_a_linear_model_written_as_a_nonlinear_one_has_its_posterior():
    tables = small_study(150)
    linear = fitted(model_of("value(m)", "y ~ x + t + (t | id)"), tables, draws=2000).summary()
    found = fitted(as_nonlinear("value(m)"), tables, draws=2000).summary()
    linear["term"] = linear["term"].where(linear["submodel"] != "m", linear["term"].map(NAMES))
    both = linear.merge(found, on=["submodel", "term"])
    assert len(both) == len(linear)
    errors = np.hypot(both["mcse_x"], both["mcse_y"])
    assert (abs(both["mean_x"] - both["mean_y"]) < 4 * errors).all()
    assert (abs(both["sd_x"] - both["sd_y"]) < 4 * errors).all()


def growth(response="log(y) ~ log(stein_fojo(t, b, s, g))", hazard="value(m)"):
    parameters = dict.fromkeys("bsg", "~ (1 | id)")
    model = model_of(hazard, jf.Marker(response, parameters=parameters, correlated=False))
    marker = {"b[Intercept]": 3.7, "s[Intercept]": -0.5, "g[Intercept]": -0.9, "sigma": 0.14}
    marker |= {"sd(b[Intercept])": 0.53, "sd(s[Intercept])": 1.27, "sd(g[Intercept])": 0.94}
    return model, {"m": marker, "death": {"Intercept": -4, "shape": 1.5, hazard: 0.8}}


def by_a_grid(log_density, log_hazard, landmark, horizons, points):
    """Over standard normals, as [effect, point]. The hazard is a Weibull's of shape 1.5."""
    z = np.stack(np.meshgrid(*points, indexing="ij")).reshape(3, -1)
    weights = log_density(z) - (z**2).sum(0) / 2
    kept = weights > weights.max() - 18
    z, weights, (u, shares) = z[:, kept], weights[kept], np.polynomial.legendre.leggauss(24)
    found = []
    for end in (landmark, *horizons):  # in v, with t = end v², which is smooth at 0
        v = (u[:, None] + 1) / 2
        rates = 1.5 * end**1.5 * v**2 * E(np.minimum(log_hazard(end * v**2, z), 500))
        found.append(E(weights - weights.max() - shares @ rates).sum())
    return 1 - np.array(found[1:]) / found[0]


VISITS = {1: [0], 2: [0, 0.4], 8: np.linspace(0, 1, 8)}
TUMOURS = {n: (t, np.polyval([1.2, -1.1, 3.9], t)) for n, t in VISITS.items()}
# One late rise leaves a thin tail, in which the tumour does not regrow at all.
TUMOURS["tail"] = [0, 0.11, 0.22, 0.37, 0.47], np.log([77, 52, 41, 32, 48])


@pytest.mark.parametrize("case", TUMOURS)
def test_a_growing_tumours_risk_against_a_dense_grid(case):
    t, y = np.array(TUMOURS[case], float)

    def m(t, z):
        shrinkage, rate = E(-0.5 + 1.27 * z[1]), E(-0.9 + 0.94 * z[2])
        return 3.7 + 0.53 * z[0] + np.log(E(-shrinkage * t) + np.expm1(np.minimum(rate * t, 600)))

    expected = by_a_grid(
        lambda z: sum(-0.5 * ((own - m(at, z)) / 0.14) ** 2 for at, own in zip(t, y, strict=True)),
        lambda t, z: -4 + 0.8 * m(t, z),
        1,
        [1.5, 2.2],
        [np.linspace(-1.2, 2, 33), *[np.linspace(-5, 5, 161)] * 2],
    )
    visits = pd.DataFrame({"id": 1, "t": t, "y": E(y)})
    risks = at_truth(*growth()).predict(visits, landmark=1, horizon=[1.5, 2.2])["risk"]
    assert risks.tolist() == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("count", VISITS)
def test_the_risk_from_variability_against_a_dense_grid(count):
    t, term = np.array(VISITS[count], float), "parameter(m, 'log_sigma')"
    y = 1 + 0.9 * np.cos(9 * t)
    marker = {key: value for key, value in MARKER_TRUTH.items() if key != "sigma"}
    marker |= {"log_sigma[Intercept]": -1, "sd(log_sigma[Intercept])": 0.6, "cor(Intercept, t)": 0}
    marker |= {"cor(Intercept, log_sigma[Intercept])": 0.6, "cor(t, log_sigma[Intercept])": 0}
    truth = {"m": marker, "death": {"Intercept": -1.5, "shape": 1.5, "value(m)": 0.7, term: 1}}

    def parts(t, z):
        m = 0.5 + z[0] + (0.18 + 0.033**0.5 * z[1]) * t
        return m, -1 + 0.6 * (0.6 * z[0] + 0.8 * z[2])

    def log_density(z):
        each = ((own, *parts(at, z)) for at, own in zip(t, y, strict=True))
        return sum(stats.norm.logpdf(own, m, E(log_sd)) for own, m, log_sd in each)

    expected = by_a_grid(
        log_density,
        lambda t, z: -1.5 + 0.7 * parts(t, z)[0] + parts(t, z)[1],
        1,
        [1.5, 2.2],
        [np.linspace(-3.5, 3.5, 281), *[np.linspace(-5, 5, 41)] * 2],
    )
    model = model_of(f"value(m) + {term}", jf.Marker(LINE, sigma="~ (1 | id)"))
    visits = pd.DataFrame({"id": 1, "t": t, "y": y})
    risks = at_truth(model, truth).predict(visits, landmark=1, horizon=[1.5, 2.2])["risk"]
    assert risks.tolist() == pytest.approx(expected, abs=0.003)


def test_unbounded_growth_has_a_median_and_its_logarithm_a_mean():
    z = stats.norm.ppf(stats.qmc.Sobol(3, seed=1).random(2**17)).T
    shrinkage, rate = E(-0.5 + 1.27 * z[1]), E(-0.9 + 0.94 * z[2])
    logs = 3.7 + 0.53 * z[0] + np.log(E(-2 * shrinkage) + np.expm1(2 * rate))
    (row,) = at_truth(*growth()).population_trajectory(2).itertuples()
    assert (row.statistic, row.estimate) == ("mean", pytest.approx(logs.mean(), abs=0.003))
    fit = at_truth(*growth("y ~ stein_fojo(t, b, s, g)", "parameter(m, 'g')"))
    (row,) = fit.population_trajectory(2).itertuples()
    assert (row.statistic, row.estimate) == ("median", pytest.approx(E(np.median(logs)), rel=0.02))
    visit = pd.DataFrame({"id": [1], "t": 0, "y": 40})
    (row,) = fit.forecast(visit, landmark=0, times=2).itertuples()
    assert np.isnan(row.mean)
    # The visit fixes the size at the start, and says nothing of the rates. A share from 256
    # draws has a standard error of √(p (1 − p) / 256).
    sizes = 40 * (E(-2 * shrinkage) + np.expm1(2 * rate))
    for quantile, p in ((row.lower, 0.025), (row.measured, 0.5), (row.upper, 0.975)):
        assert np.mean(sizes < quantile) == pytest.approx(p, abs=3.5 * (p * (1 - p) / 256) ** 0.5)


def with_knees():
    term = "softplus(exp(steep) * (value(m) - knee))"
    priors = {"knee[Intercept]": "normal(1, 0.5)", "steep[Intercept]": "lognormal(0, 0.3)"}
    events = {
        name: jf.Event(
            f"Surv(end, cause == {k}) ~ x + value(m) + {term}",
            "exponential",
            parameters={"knee": formula, "steep": "~ 1"},
            priors=priors,
        )
        for k, (name, formula) in enumerate({"one": "~ 1", "two": "~ x"}.items(), 1)
    }
    visits, subjects = small_study(30)
    model = jf.JointModel({"m": jf.Marker(LINE)}, events, "t")
    return Likelihood(model, visits, subjects.assign(cause=np.arange(30) % 3)), term, subjects


def test_each_hazard_has_its_own_unknowns():
    case, term, subjects = with_knees()
    given = {"m:Intercept": 2, f"one:{term}": 0.3, f"two:{term}": -0.4, "two:knee[x]": 0.5}
    given |= {"one:knee[Intercept]": 1, "two:knee[Intercept]": 3, "two:steep[Intercept]": 0.2}
    found = case.cumulative(case.values(given), np.zeros((2, 30)))
    rates = [
        0.3 * np.logaddexp(0, E(1.0)) + 0 * subjects["x"],
        -0.4 * np.logaddexp(0, E(0.2) * (-1 - 0.5 * subjects["x"])),
    ]
    assert found == pytest.approx(E(rates) * subjects["end"].to_numpy())
    lines = dict(equations(case.frozen, False))["Hazard of two"]
    assert "knee = β0[knee] + β1[knee] · x" in lines


def test_the_shear_is_an_exact_change_of_variables():
    frozen = with_knees()[0].frozen
    form, where = frozen.form, frozen.coordinates
    theta = np.random.default_rng(0).normal(size=(2, form.size))
    assert abs(where.shear.moves).max() > 0.1
    assert unconstrain(form, where, constrain(form, where, theta).values) == pytest.approx(theta)
    with float64():
        jacobians = jax.jit(jax.vmap(jax.jacfwd(lambda x: constrain(form, where, x).values)))(theta)
    gaps = np.linalg.slogdet(jacobians)[1] - constrain(form, where, theta).log_adjustment
    assert gaps[0] == pytest.approx(gaps[1])


def test_the_reports_equations():
    model, truth = growth()
    lines = dict(equations(at_truth(model, truth)._estimates.frozen, False))
    assert lines["Marker m"][0] == "m(t) = log(stein_fojo(t, b, s, g))"
    assert "g = β0[g] + b2[g]" in lines["Marker m"]
    assert "{m: b[Intercept]}; {m: s[Intercept]}" in lines["Random effects"][1]


OWN = {"a": "~ (1 | id)"}


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a * t + (1 | id)", {"parameters": OWN}, "Move .1 . id. to"),
        ("y ~ t", {"parameters": OWN}, "'a' is not used"),
        ("y ~ a * t", {"parameters": {"a": "~ 0 + x + (1 | id)"}}, "with an intercept"),
        ("y ~ a * t", {"parameters": {"a": "~ 1"}}, "no random effects"),
        ("y ~ stein_fojo(t, a, b, c)", {}, "Give each parameter a formula"),
        ("y ~ claret(t, a)", {"parameters": OWN}, "baseline, growth, kill, resistance"),
        ("y ~ claret(t, a, 0, 0, 0)", {"parameters": OWN, "family": "gamma"}, r"Write log\("),
        ("y ~ a * t", {"parameters": OWN}, r"give a prior for a\[Intercept\]"),
        ("y ~ asymptotic(t, a, 1, 0) + arm", {"parameters": OWN}, "arm"),
        ("y ~ t", {"parameters": {"t": "~ (1 | id)"}}, "is the time"),
        (LINE, {"zero": "~ 1"}, "not supported with the gaussian"),
        (LINE, {"correlated": False}, "setting of the model"),
        ("y ~ t + (t || id)", {"sigma": "~ (1 | id)"}, "correlated = false on the marker"),
    ],
)
def test_slips_in_a_marker(formula, options, message):
    with pytest.raises(jf.InputError, match=message):
        model_of(marker=jf.Marker(formula, **options)).priors(*small_study(12))


@pytest.mark.parametrize(
    ("hazard", "parameters", "message"),
    [
        ("parameter(m, 'log_sigma')", {}, "a formula that 'm' lacks"),
        ("abs(value(m) - k)", {"k": "~ 1"}, r"give a prior for k\[Intercept\]"),
        ("abs(value(m) - k)", {"k": "~ (1 | id)"}, "not supported"),
        ("value(m)", {"k": "~ 1"}, "not used"),
        ("area(m, half_life=k)", {"k": "~ 1"}, "must be a number"),
    ],
)
def test_slips_in_a_hazard(hazard, parameters, message):
    with pytest.raises(jf.InputError, match=message):
        model_of(hazard, event={"parameters": parameters}).priors(*small_study(12))


@pytest.mark.slow
def test_an_unknown_that_the_data_cannot_tell_is_flagged_and_widens_the_curve():
    # A prior gives the term a coefficient of its own, and the data tell only its product with k.
    priors = {"k[Intercept]": "normal(1, 0.2)", "I(k * value(m))": "normal(0, 2.5)"}
    options = {"parameters": {"k": "~ 1"}, "priors": priors}
    fit = fitted(model_of("I(k * value(m))", event=options), small_study(150))
    verdicts = fit.check().set_index("check")["verdict"]
    assert verdicts["contraction: death: k[Intercept]"] == "warning"
    curve, draws = fit.association_curve(reference=0, values=[1]).table, fit.draws()
    ratios = E(draws["death: k[Intercept]"] * draws["death: I(k * value(m))"])
    ends = curve[["lower", "upper"]].iloc[0].tolist()
    assert ends == pytest.approx(ratios.quantile([0.025, 0.975]).tolist())
