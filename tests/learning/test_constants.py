"""The constants that are learned from a study, against the same figures worked out by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from support import cohort, model_of, small_study

import jointfit as jf


def test_a_markers_scales_are_over_its_visits():
    visits, subjects = small_study()
    visits = visits[(visits["id"] > 10) | (visits["t"] == 0)]
    marker = model_of("1", "y ~ t + x + (t | id)").constants(visits, subjects)["markers"]["m"]
    merged = visits.merge(subjects)
    assert marker["response"] == pytest.approx([merged["y"].mean(), merged["y"].std(ddof=0)])
    for column in ("t", "x"):
        expected = [merged[column].mean(), merged[column].std(ddof=0)]
        assert marker["scaling"][column][:2] == pytest.approx(expected)


def test_a_hazards_scales_are_over_its_subjects():
    visits, subjects = small_study()
    death = model_of("x + strata(arm)").constants(visits, subjects)["events"]["death"]
    expected = [subjects["x"].mean(), subjects["x"].std(ddof=0)]
    assert death["scaling"]["x"][:2] == pytest.approx(expected)
    assert death["follow_up"] == pytest.approx(subjects["end"].mean())
    assert death["strata"] == ["a", "b", "c"]
    assert death["events"] == subjects.groupby("arm")["died"].sum().tolist()


def test_an_associations_scale_is_that_of_the_true_values_without_their_noise():
    rng = np.random.default_rng(0)
    level = rng.normal(3, 2, 1000)
    who = np.repeat(np.arange(1000), 4)
    visits = pd.DataFrame({"id": who, "t": np.tile(np.arange(4.0), 1000)})
    visits["y"] = rng.normal(level[who], 3)
    subjects = pd.DataFrame({"id": range(1000), "end": rng.uniform(4, 6, 1000), "died": 1})
    constants = model_of("value(m)", "y ~ 1 + (1 | id)").constants(visits, subjects)
    mean, sd, _ = constants["events"]["death"]["scaling"]["value(m)"]
    # Both have a standard error of about 0.08. The measurements' own SD is 3.6.
    assert [mean, sd] == pytest.approx([3, 2], abs=3.5 * 0.08)


def test_the_smooths_range_is_the_trajectories_not_the_noises():
    visits, subjects = cohort(300, 16, lambda t, m, s: -3 + m)
    visits["y"] += np.random.default_rng(0).normal(0, 3, len(visits))
    (smooth,) = (
        model_of("s(value(m))").constants(visits, subjects)["events"]["death"]["smooths"].values()
    )
    assert np.ptp(smooth["knots"]) < 0.5 * np.ptp(np.quantile(visits["y"], [0.005, 0.995]))


def test_a_curves_parameters_lie_at_the_pooled_least_squares_fit():
    visits = small_study()[0]
    visits["y"] = np.random.default_rng(0).normal(10 * np.exp(-0.5 * visits["t"]), 0.5)
    marker = jf.Marker(
        "y ~ start * exp(-rate * t)",
        parameters={"start": "~ (1 | id)", "rate": "~ 1"},
        priors={"start[Intercept]": "normal(0, 100)", "rate[Intercept]": "normal(0, 10)"},
    )
    typical = jf.JointModel({"m": marker}, time="t").constants(visits)["markers"]["m"]["typical"]
    best, covariance = optimize.curve_fit(
        lambda t, start, rate: start * np.exp(-rate * t), visits["t"], visits["y"]
    )
    levels = [typical["start"][0], typical["rate"][0]]
    assert (abs(levels - best) < np.sqrt(np.diag(covariance))).all()
    # The curve is linear in its start, so the move that changes it by one SD has a closed form.
    exact = visits["y"].std(ddof=0) / np.sqrt(np.mean(np.exp(-2 * levels[1] * visits["t"])))
    assert exact <= typical["start"][1] < exact * np.sqrt(2)
