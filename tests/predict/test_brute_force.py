"""Predictions from real posteriors, against a dense grid at every one of their draws."""

import pytest

from studies.brute_force import CASES, one


# Both answers are of the same draws, so a short run serves.
@pytest.mark.filterwarnings("ignore::jointfit.ConvergenceWarning")
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_estimates_and_intervals_are_within_what_is_allowed(name):
    errors = one((name, 1))
    assert (errors[["estimate", "ends"]] <= 1).all(axis=None), errors
