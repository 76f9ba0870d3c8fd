"""The ladder to a quantity at every draw, on made-up integrals whose every value is known."""

from collections import Counter

import numpy as np
import pytest
from scipy import special
from support import at_truth

import jointfit as jf
from jointfit.latent.draws import Draws
from jointfit.latent.ladder import Ladder, summarised
from jointfit.latent.summary import Scale

COUNT, POINTS = 2000, [9, 25, 100, 400, 1600]
LADDER = Ladder(range(1, 5), range(5), range(5), POINTS, budget=COUNT * 400)


@pytest.fixture(scope="module")
def frozen():
    model = jf.JointModel(markers={"m": jf.Marker("y ~ t + (1 | id)")}, time="t")
    truth = {"m": {"Intercept": 1, "t": 1, "sigma": 1, "sd(Intercept)": 1}}
    return at_truth(model, truth)._estimates.frozen


def draws_of(frozen, second_mode=0.0):
    rng = np.random.default_rng(2)
    values = np.exp(0.2 * rng.normal(size=(COUNT, 4)))
    values[rng.uniform(size=COUNT) < second_mode, 1] -= 4
    return Draws(frozen, values)


def climbed(draws, function, ladder=LADDER, scale=None):
    """The summary, the errors as shares of what is allowed, and the draws taken by each rule."""
    values, taken = np.vstack([draws.values, draws.typical]), Counter()

    def integrate(rule, positions, members):
        taken[rule] += len(positions)
        return function(rule, values[positions])[:, None, None]

    summary = summarised(draws, integrate, ladder, 1, scale or Scale(), 1e-4)
    exact, described = function(np.inf, draws.values), summary.described(0.95)
    estimate = abs(described.estimate.item() - exact.mean()) / (0.05 * exact.std())
    ends = np.ravel([described.lower, described.upper]) - np.quantile(exact, [0.025, 0.975])
    return summary, max(estimate, abs(ends).max() / (0.1 * exact.std())), taken


def test_a_plane_on_the_scale_of_the_link_needs_few_draws(frozen):
    draws, scale = draws_of(frozen), Scale(special.logit, special.expit)

    def risk(_, x):
        return special.expit(3 * x[:, 0] - 2 * x[:, 1] + np.log(x[:, 2]) - 3)

    summary, error, taken = climbed(draws, risk, scale=scale)
    assert summary.draws().ravel() == pytest.approx(risk(0, draws.values), abs=1e-9)
    assert error < 0.1
    assert max(taken.values()) < 30
    by_batch = risk(0, draws.values).reshape(40, -1).mean(1)
    expected = by_batch.std(ddof=1) / 40**0.5
    assert summary.described(0.95).mcse.item() == pytest.approx(expected, rel=0.25)


def test_a_product_of_parameters_takes_the_quadratic(frozen):
    _, error, taken = climbed(draws_of(frozen), lambda _, x: (x[:, 0] - 1) * (x[:, 1] - 0.9))
    assert error < 0.2
    assert max(taken.values()) < 200


def test_a_small_rule_guides_a_large_one_through_what_no_quadratic_fits(frozen):
    def wavy(rule, x):
        return np.sin(12 * x[:, 0]) + x[:, 1] / 5.0**rule

    _, error, taken = climbed(draws_of(frozen), wavy)
    assert error < 1
    assert taken[0] > COUNT
    assert max(taken[rule] for rule in range(1, 5)) < 200


def test_a_small_second_mode_reaches_the_interval(frozen):
    """It holds 4% of the draws, and the quantity there is not what the main mode leads to."""
    _, error, _ = climbed(draws_of(frozen, 0.04), lambda _, x: x[:, 0] + 0.5 * abs(x[:, 1]))
    assert error < 1


def test_rules_that_never_agree_are_reported(frozen):
    def unsettled(rule, x):
        return x[:, 0] + (0.1 * np.cos(rule * 2.0) * (x[:, 1] - 1) * 5 if rule < np.inf else 0)

    summary, _, _ = climbed(draws_of(frozen), unsettled)
    assert summary.roughness.item() > 0.02


def test_a_surface_that_the_budget_cannot_mend_is_reported(frozen):
    def wavy(_, x):
        return np.sin(12 * x[:, 0])

    summary, _, taken = climbed(draws_of(frozen), wavy, LADDER._replace(budget=COUNT))
    assert max(taken.values()) < 200
    assert summary.roughness.item() > 0.05
    assert climbed(draws_of(frozen), wavy)[0].errors().item() == 0


def test_an_undefined_value_is_not_taken_for_an_accurate_one(frozen):
    summary, _, _ = climbed(draws_of(frozen), lambda _, x: np.where(x[:, 0] > 1.2, np.nan, x[:, 1]))
    assert not summary.is_finite().any()
