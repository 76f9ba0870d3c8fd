"""The entry divisor and its shortcuts, against dense integrals that share no code with it."""

import jax
import numpy as np
import pytest
from support import Likelihood, small_study

import jointfit as jf
from jointfit.catalog.backend import float64
from jointfit.likelihood.entry import entry_arrays, log_entry_probability
from jointfit.likelihood.population import covariance, population
from jointfit.quadrature.empirical import gauss_for_sample

N = 90
NAMES = ("u", "v", "w")
ASSOCIATIONS = np.array([0.9, -0.6, 0.5])


def test_a_samples_gaussian_rule_gives_its_moments():
    times = np.random.default_rng(0).exponential(size=200)
    nodes, weights = gauss_for_sample(times, 7)
    powers = np.arange(14)[:, None]
    assert nodes**powers @ weights == pytest.approx((times**powers).sum(1), rel=1e-9)
    assert (weights > 0).all()


def three_markers(covariate):
    rng = np.random.default_rng(3)
    visits, subjects = small_study(N)
    visits = visits.assign(**{name: visits["y"] + rng.normal(size=len(visits)) for name in NAMES})
    subjects = subjects.assign(entry=rng.uniform(0.2, 1.9, N), male=np.arange(N) // 2 % 2)
    markers = {name: jf.Marker(f"{name} ~ t + (t | id)") for name in NAMES}
    terms = " + ".join([covariate, *(f"value({name})" for name in NAMES)])
    event = jf.Event(f"Surv(entry, end, died) ~ {terms}", "weibull")
    case = Likelihood(jf.JointModel(markers, {"death": event}, "t", origin=0.1), visits, subjects)
    given = {f"death:value({name})": a for name, a in zip(NAMES, ASSOCIATIONS, strict=True)}
    given |= {"death:Intercept": -1.5, "death:shape": 1.4, f"death:{covariate}": 0.4}
    values = case.values(given)
    values[case.form.scalars + 6 :] = rng.uniform(-0.15, 0.15, 15)
    return case, values, subjects


def dense_log_divisor(case, values, entry, covariate):
    """The hazard reads one normal intercept and one normal slope, which a fine grid covers."""
    combinations = np.kron(ASSOCIATIONS, np.eye(2))
    factor = np.linalg.cholesky(combinations @ covariance(case.form, values) @ combinations.T)
    axis = np.linspace(-6.5, 6.5, 66)
    normal = np.array(np.meshgrid(axis, axis)).reshape(2, -1)
    weights = np.exp(-0.5 * (normal**2).sum(0))
    intercept, slope = factor @ normal
    nodes, node_weights = np.polynomial.legendre.leggauss(30)
    total = 0.0
    for end, x in zip(entry, covariate, strict=True):
        t = 0.1 + (end - 0.1) * (nodes[:, None] + 1) / 2
        hazard = 1.4 * t**0.4 * np.exp(-1.5 + 0.4 * x + intercept + slope * t)
        total += np.log(np.exp(-(end - 0.1) / 2 * node_weights @ hazard) @ weights / weights.sum())
    return total


def log_divisor(form, given, entry):
    return jax.vmap(lambda block: log_entry_probability(form, given, block))(entry).sum()


@pytest.mark.parametrize(("covariate", "is_chained"), [("male", True), ("x", False)])
def test_six_effects_need_a_grid_in_two_dimensions(covariate, is_chained):
    case, values, subjects = three_markers(covariate)
    rule = case.rule.finer_at_entry().finer_at_entry()
    entry = entry_arrays(case.layout, rule)
    assert entry.points.shape[-1] == 2
    assert (entry.accumulate.shape[-1] > 1) == is_chained
    with float64():
        result = jax.jit(log_divisor, static_argnums=0)(
            case.form, population(case.form, values), entry
        )
    expected = dense_log_divisor(case, values, subjects["entry"], subjects[covariate])
    assert float(result) == pytest.approx(expected, abs=2e-3)


def test_the_gradient_is_right_where_the_associations_are_zero():
    """Every fit starts there, and the hazard then has no direction of its own."""
    case, values, _ = three_markers("male")
    positions = [case.names.index(f"death:value({name})") for name in NAMES]
    values[positions] = 0
    given = population(case.form, values)
    entry = entry_arrays(case.layout, case.rule)
    with float64():
        gradient = jax.jit(jax.grad(log_divisor, 1), static_argnums=0)(case.form, given, entry)
    # The markers have a mean of 0, so an association has no effect of the first order.
    assert np.asarray(gradient.values)[positions] == pytest.approx(0, abs=1e-6)
