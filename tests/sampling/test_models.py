"""Awkward but ordinary models converge with default settings."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_recovers, cohort, model_of

import jointfit as jf


@pytest.fixture(scope="module")
def data():
    return cohort(200, 5, lambda t, m, s: -3.5 + m)


@pytest.mark.parametrize(
    ("marker", "baseline"),
    [
        ("y ~ t + (1 | id)", "exponential"),
        ("y ~ t + (0 + t | id)", "piecewise"),
        ("y ~ ns(t, 2) * factor(treated) + (ns(t, 2) | id)", "weibull"),
    ],
)
def test_random_effects_and_baselines(data, marker, baseline):
    fit = model_of("value(m)", marker, baseline).fit(*data, seed=1, progress=False)
    assert fit.converged
    assert fit.hazard_ratios()["lower"].item() > 1


@pytest.mark.parametrize("baseline", [pytest.param("pspline", marks=pytest.mark.slow), "piecewise"])
def test_most_events_at_one_time(data, baseline):
    visits, subjects = data
    tied = subjects.assign(
        end=subjects["end"].mask((subjects["died"] == 1) & (subjects["id"] % 5 > 0), 6.0)
    )
    model = model_of("value(m)", baseline=baseline, late_visits="drop", confirmed=["coarse_times"])
    fit = model.fit(visits, tied, seed=1, progress=False)
    assert fit.converged
    assert (np.diff(fit.constants["events"]["death"]["baseline"]["knots"]) > 0).all()


def test_a_users_function_is_fitted_and_must_be_given_again_to_load(tmp_path):
    study = cohort(300, 6, lambda t, m, s: -3 + 2 * np.arctan(m))
    fit = model_of("f(value(m))", functions={"f": jnp.arctan}).fit(*study, seed=1, progress=False)
    assert_recovers(fit, {"death": {"f(value(m))": 2, "Intercept": -3}})
    fit.save(tmp_path / "fit.nc")
    with pytest.raises(jf.InputError, match="functions={'f'"):
        jf.load(tmp_path / "fit.nc")
    assert jf.load(tmp_path / "fit.nc", functions={"f": jnp.arctan}).summary().equals(fit.summary())


def test_a_binary_marker_with_separation_converges(data):
    """Nobody in one arm is ever positive, and most of the others never change."""
    visits, subjects = data
    level = visits.groupby("id")["y"].transform("mean") + 0.1 * visits["y"]
    visits = visits.assign(y=(level > 1) & (visits["id"] % 2 == 1))
    marker = jf.Marker("y ~ t + treated + (1 | id)", "bernoulli")
    fit = model_of("expected(m)", marker).fit(visits, subjects, seed=1, progress=False)
    assert fit.converged
    assert fit.summary().set_index("term").loc["treated", "lower"] > 0
