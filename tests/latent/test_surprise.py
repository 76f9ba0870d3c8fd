"""The mean-shift test, against the dense normal distribution and against SciPy's optimiser."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from support import MARKER_TRUTH, at_truth

import jointfit as jf
from jointfit.data.history import read_history
from jointfit.latent.draws import Draws
from jointfit.latent.surprise import surprises

TIMES = np.array([0, 0.3, 0.6, 1, 1.5])
LINE = np.column_stack([np.ones(len(TIMES)), TIMES])
D = np.array([[1, 0.07], [0.07, 0.033]])
SPREAD = {term: value for term, value in MARKER_TRUTH.items() if term != "sigma"}


def judged(marker, truth, y):
    model = jf.JointModel({"m": marker}, {}, "t")
    estimates = at_truth(model, {"m": truth})._estimates
    visits = pd.DataFrame({"id": 1, "t": TIMES, "y": y})
    study = read_history(model, visits, None, "last", estimates.frozen.constants, ["unlike_study"])
    return surprises(Draws(estimates.frozen, estimates.pooled), study.study)["m"]


def predictive(y, j):
    """The mean and SD of visit j given the others."""
    mean, covariance = LINE @ [0.5, 0.18], LINE @ D @ LINE.T + 0.35**2 * np.eye(len(y))
    rest = np.arange(len(y)) != j
    weights = np.linalg.solve(covariance[np.ix_(rest, rest)], covariance[rest, j])
    variance = covariance[j, j] - weights @ covariance[rest, j]
    return mean[j] + weights @ (y - mean)[rest], variance**0.5


def test_a_gaussian_visit_is_judged_by_its_predictive_distribution():
    y = np.array([1.0, 0.7, 1.5, 1.1, 2.1])
    surprise = judged(jf.Marker("y ~ t + (t | id)"), MARKER_TRUTH, y)
    means, sds = np.array([predictive(y, j) for j in range(len(y))]).T
    assert surprise.of_visits == pytest.approx((y - means) / sds, abs=1e-3)


def test_a_slip_is_not_blamed_on_its_neighbours():
    y = np.array([1.0, 0.7, 1.5, 1.1, -6.0])
    surprise = judged(jf.Marker("y ~ t + (t | id)"), MARKER_TRUTH, y)
    mean, sd = predictive(y, 4)
    assert surprise.expected[4] == pytest.approx(mean, abs=1e-3)
    assert surprise.of_visits[4] == pytest.approx((y[4] - mean) / sd, abs=1e-2)
    assert abs(surprise.of_visits[:4]).max() < 2
    assert surprise.of_courses[0] < 1


def test_values_that_agree_with_each_other_are_judged_as_a_course():
    y = np.array([10.0, 9.7, 10.5, 10.1, 10.6])
    surprise = judged(jf.Marker("y ~ t + (t | id)"), MARKER_TRUTH, y)
    precision = LINE.T @ LINE / 0.35**2 + np.linalg.inv(D)
    b = np.linalg.solve(precision, LINE.T @ (y - LINE @ [0.5, 0.18]) / 0.35**2)
    chance = stats.chi2.sf(b @ np.linalg.solve(D, b), 2)
    assert surprise.of_courses[0] == pytest.approx(stats.norm.isf(chance / 2), abs=1e-2)


def line(b):
    return LINE @ (b + np.array([0.5, 0.18]))


def growth(b):
    return np.exp(3.7 + b[0]) * (np.exp(-np.exp(b[1]) * TIMES) + np.exp(0.2 * TIMES) - 1)


GROWTH = jf.Marker(
    "y ~ exp(b) * (exp(-exp(s) * t) + exp(0.2 * t) - 1)",
    family="gaussian_proportional",
    parameters={"b": "~ 1 + (1 | id)", "s": "~ 1 + (1 | id)"},
    priors={"b[Intercept]": "normal(4, 1)", "s[Intercept]": "normal(0, 1)"},
)
GROWTH_TRUTH = {"b[Intercept]": 3.7, "s[Intercept]": 0, "sigma": 0.1}
GROWTH_TRUTH |= {"sd(b[Intercept])": 1, "sd(s[Intercept])": 0.033**0.5}
GROWTH_TRUTH |= {"cor(b[Intercept], s[Intercept])": 0.07 / 0.033**0.5}


@pytest.mark.parametrize(
    ("marker", "truth", "y", "log_density"),
    [
        (
            jf.Marker("y ~ t + (t | id)", family="gamma"),
            SPREAD | {"shape": 12},
            [2.0, 2.4, 1.9, 2.2, 0.02],
            lambda y, b: stats.gamma.logpdf(
                y, 12, scale=(y if b is None else np.exp(line(b))) / 12
            ),
        ),
        (
            jf.Marker("y ~ t + (t | id)", family="poisson"),
            SPREAD,
            [3, 5, 2, 4, 60],
            lambda y, b: stats.poisson.logpmf(y, y if b is None else np.exp(line(b))),
        ),
        (
            jf.Marker("y ~ t + (t | id)", family="student_t"),
            MARKER_TRUTH | {"nu": 5},
            [1.0, 0.7, 1.5, 1.1, 40],
            lambda y, b: stats.t.logpdf(y, 5, y if b is None else line(b), 0.35),
        ),
        (
            GROWTH,
            GROWTH_TRUTH,
            [50, 41, 33, 30, 3],
            lambda y, b: stats.norm.logpdf(y, m := y if b is None else growth(b), 0.1 * m),
        ),
    ],
    ids=["gamma", "poisson", "student_t", "nonlinear"],
)
def test_other_models_give_the_likelihood_ratio(marker, truth, y, log_density):
    y = np.array(y, float)

    def least(visits):
        def q(b):
            deviances = 2 * (log_density(y, None) - log_density(y, b))
            return deviances[:visits].sum() + b @ np.linalg.solve(D, b)

        return optimize.minimize(q, np.zeros(2), method="Nelder-Mead").fun

    sds = judged(marker, truth, y).of_visits[4]
    assert abs(sds) == pytest.approx((least(5) - least(4)) ** 0.5, abs=0.05)
    assert np.sign(sds) == np.sign(y[4] - y[3])
