"""The rising factorial against the product that defines it."""

import jax
import numpy as np
import pytest

from jointfit.catalog.backend import float64
from jointfit.catalog.rising import log_rising

X, K = (grid.ravel() for grid in np.meshgrid(10.0 ** np.arange(-8, 10), [0.0, 1, 2, 30, 400]))
FACTORS = [x + np.arange(k) for x, k in zip(X, K, strict=True)]


def test_the_value():
    expected = [np.log(factors).sum() for factors in FACTORS]
    assert log_rising(X, K) == pytest.approx(expected, rel=1e-13, abs=1e-11)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-5)])
def test_the_derivative_does_not_cancel(dtype, tolerance):
    with float64():
        slope = jax.jit(jax.grad(lambda x: log_rising(x, K.astype(dtype)).sum()))(X.astype(dtype))
    expected = [(1 / factors).sum() for factors in FACTORS]
    assert np.asarray(slope) == pytest.approx(expected, rel=tolerance, abs=0)
