"""Shortcuts to a quantity at every draw, against integrals that are known."""

import numpy as np
import pytest
from scipy import special
from support import at_truth

import jointfit as jf
from jointfit.latent.draws import Draws
from jointfit.latent.every_draw import at_every_draw
from jointfit.latent.thinning import KEPT, thinned
from jointfit.quadrature.effects import sobol


def test_a_thinned_rule_serves_other_draws():
    """If z is N(mean, 1), the mean of Phi(a'z + c) is Phi((a'mean + c) / sqrt(1 + a'a))."""
    rng, z = np.random.default_rng(1), 1.2 * sobol(3, 2048).points
    mean, slopes = 0.2 * rng.normal(size=(216, 3)), 0.5 + 0.1 * rng.normal(size=(216, 3))
    shifts = 0.2 * rng.normal(size=216)
    logs = (z**2).sum(1) / 2.88 - ((z - mean[:, None]) ** 2).sum(2) / 2
    values = special.ndtr(slopes @ z.T + shifts[:, None])
    kept, factors = thinned(special.softmax(logs[:16], 1), values[:16, :, None])
    found = (special.softmax(logs[:, kept] + factors, 1) * values[:, kept]).sum(1)
    expected = special.ndtr(((slopes * mean).sum(1) + shifts) / np.sqrt(1 + (slopes**2).sum(1)))
    assert len(kept) == KEPT
    assert (found - expected)[16:].std() < 0.02 * expected.std()


@pytest.fixture(scope="module")
def draws():
    model = jf.JointModel(markers={"m": jf.Marker("y ~ t + (1 | id)")}, time="t")
    truth = {"m": {"Intercept": 1, "t": 1, "sigma": 1, "sd(Intercept)": 1}}
    frozen = at_truth(model, truth)._estimates.frozen
    return Draws(frozen, np.exp(0.2 * np.random.default_rng(2).normal(size=(2000, 4))))


def counted(draws, function, **options):
    """The answer, the truth and the number of draws at which each level was taken."""
    values, taken = np.vstack([draws.values, draws.typical]), {}

    def evaluate(level, positions, members):
        taken[level] = taken.get(level, 0) + len(positions)
        return function(level, values[positions])[:, None, None]

    found = at_every_draw(draws, evaluate, [1, 2, 3, 4, 5], 1, 1e-3, **options).draws
    return found.ravel(), function(5, draws.values), taken


def test_a_product_of_parameters_needs_few_draws(draws):
    found, expected, taken = counted(draws, lambda _, x: (x[:, 0] - 1) * (x[:, 1] - 0.9))
    assert found == pytest.approx(expected, abs=1e-9)
    assert max(taken.values()) < 200


@pytest.mark.parametrize(("fault", "is_used"), [(0, True), (0.3, False)])
def test_a_stand_in_is_used_only_if_it_agrees(draws, fault, is_used):
    def function(level, x):
        error = {"thin": 0.1 + fault * x[:, 1], 5: 0}.get(level)
        noise = np.cos(999 * x[:, 2]) / 6.0**level if error is None else error
        return np.sin(3 * x[:, 0]) * 0.4 + noise

    found, expected, taken = counted(
        draws, function, stand_in=lambda level: "thin" if level > 1 else None
    )
    assert (taken["thin"] > len(draws)) == is_used
    assert (found - expected).std() < 0.03 * expected.std()
    assert found.mean() == pytest.approx(expected.mean(), abs=0.002)
