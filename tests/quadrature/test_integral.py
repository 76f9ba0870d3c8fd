"""The weighted sum over random effects, against a normal model's closed forms."""

import jax
import numpy as np
import pytest
from scipy import stats

from jointfit.catalog.backend import float64
from jointfit.quadrature.effects import gauss_hermite
from jointfit.quadrature.integral import integral

Y = np.array([-1.0, 0.3, 2.0])


def integrated(mean):
    """y ~ N(mean + b, 1) with b ~ N(0, 1), so y ~ N(mean, 2) and E[b | y] = (y − mean) / 2."""
    b, log_weights = gauss_hermite(1, 40)
    log_density = -0.5 * (Y - mean - b) ** 2 - 0.5 * np.log(2 * np.pi)
    return integral(log_weights[:, None] + log_density, b[:, None] + 0 * Y)


def test_it_gives_the_marginal_likelihood_and_the_posterior_mean():
    log_value, mean = integrated(0.5)
    assert log_value == pytest.approx(stats.norm(0.5, 2**0.5).logpdf(Y), abs=1e-8)
    assert mean[0] == pytest.approx((Y - 0.5) / 2, abs=1e-8)


def test_its_derivative_is_the_score():
    with float64():
        scores = jax.jacrev(lambda mean: integrated(mean).log_value)(0.5)
    assert np.asarray(scores) == pytest.approx((Y - 0.5) / 2, abs=1e-8)


def test_a_quantity_may_overflow_where_there_is_no_mass():
    result = integral(np.array([[0.0], [-np.inf]]), np.array([[[2.0]], [[np.inf]]]))
    assert (result.log_value.item(), result.mean.item()) == (0, 2)
