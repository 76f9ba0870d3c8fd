"""Means, SDs and inflations of columns, and the way back to the user's units."""

import numpy as np
import pytest

import jointfit as jf
from jointfit.spec.syntax import parse
from jointfit.terms.coding import Column, Piece
from jointfit.terms.scaling import learn_scaling, to_users_units

INTERCEPT = Column("Intercept", "Intercept", ())
A, B, C = (Column(name, name, (Piece(parse(name), 0),)) for name in "abc")
# The columns a and b have the means 60 and 1, the SDs 10 and √2, and the correlation 1 / √2.
MATRIX = np.array([[1, 1, 1, 1], [50, 50, 70, 70], [-1, 1, 1, 3]], float)


def test_means_sds_and_the_root_of_the_variance_inflation_factor():
    scaling = learn_scaling([INTERCEPT, A, B], MATRIX, True, "a model")
    inflation = (1 - 1 / 2) ** -0.5
    assert scaling == {
        "a": pytest.approx([60, 10, inflation]),
        "b": pytest.approx([1, 2**0.5, inflation]),
    }


def test_with_no_intercept_a_scale_is_a_root_mean_square():
    assert learn_scaling([B], MATRIX[2:], False, "a model") == {"b": pytest.approx([0, 3**0.5, 1])}


def test_standardised_coefficients_in_the_users_units():
    """5 + 2 (a − 60) / 10 + 3 (b − 1) / 2 is −8.5 + 0.2 a + 1.5 b."""
    matrix = to_users_units([INTERCEPT, A, B], {"a": [60, 10], "b": [1, 2]})
    assert matrix @ [5, 2, 3] == pytest.approx([-8.5, 0.2, 1.5])


@pytest.mark.parametrize(
    ("third", "message"),
    [
        ([7, 7, 7, 7], "'c' in a model is constant"),
        ([1, 1, 3, 3], r"'c' in a model is collinear with a\."),
        ([49, 51, 71, 73], r"'c' in a model is collinear with a, b\."),
    ],
)
def test_a_column_that_adds_nothing_is_named_with_those_that_make_it(third, message):
    with pytest.raises(jf.InputError, match=message):
        learn_scaling([INTERCEPT, A, B, C], np.vstack([MATRIX, third]), True, "a model")
