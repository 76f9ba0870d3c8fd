"""Sobol points, against SciPy's."""

import numpy as np
import pytest
from scipy.stats import qmc

from jointfit.quadrature.sobol import uniform_points
from jointfit.structure.effects import MAX_EFFECTS


@pytest.mark.parametrize(
    ("dimension", "count", "variant"), [(1, 1, 0), (2, 2**15, 0), (MAX_EFFECTS, 2**15, 3)]
)
def test_they_are_scipys(dimension, count, variant):
    expected = qmc.Sobol(dimension, seed=variant).random(count)
    np.testing.assert_array_equal(uniform_points(dimension, count, variant), expected)
