"""Turnbull's estimator, and the pictures and checks that use it under interval censoring."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jointfit as jf

MODEL = jf.JointModel(
    {}, {"onset": jf.Event("Surv(left, right, type='interval') ~ 1", "weibull")}, "t"
)


def seen_every_two_years(n, seed):
    """Onset has a rate of 0.2, and follow-up ends at year 6."""
    onset = np.random.default_rng(seed).exponential(5, n)
    left = np.minimum(onset // 2 * 2, 6)
    return pd.DataFrame(
        {"id": np.arange(n), "left": left, "right": np.where(onset < 6, left + 2, np.nan)}
    )


def test_with_exact_times_and_delayed_entry_it_is_kaplan_meier():
    from jointfit.data.nonparametric import kaplan_meier
    from jointfit.data.turnbull import turnbull

    rng = np.random.default_rng(0)
    entry = rng.uniform(0, 1, 80) * (np.arange(80) % 2)
    end, has_event = entry + rng.exponential(size=80).round(1) + 0.1, rng.uniform(size=80) < 0.7
    at = np.append(np.linspace(0, 4, 30), end)
    assert turnbull(entry, end, end, has_event, at) == pytest.approx(
        kaplan_meier(entry, end, has_event, at)[0], abs=1e-6
    )


def test_with_one_inspection_each_it_is_isotonic_regression():
    from jointfit.data.turnbull import turnbull

    rng = np.random.default_rng(0)
    seen = np.sort(rng.uniform(0.1, 3, 200))
    has_event = rng.exponential(size=200) < seen
    curve = turnbull(np.zeros(200), np.where(has_event, 0, seen), seen, has_event, seen)
    assert 1 - curve == pytest.approx(optimize.isotonic_regression(has_event * 1.0).x, abs=0.005)


def test_a_large_study_with_delayed_entry_recovers_its_curve():
    from jointfit.data.turnbull import turnbull

    rng, n = np.random.default_rng(0), 40_000
    entry = rng.uniform(0, 2, n) * (np.arange(n) % 2)
    onset, gap = entry + rng.exponential(5, n), rng.uniform(0.2, 2, n)
    left = entry + np.minimum((onset - entry) // gap, 4) * gap
    has_event, at = onset < entry + 4 * gap, np.array([1, 2, 4, 6])
    curve = turnbull(entry, left, np.where(has_event, left + gap, left), has_event, at)
    assert curve == pytest.approx(stats.expon.sf(at, scale=5), abs=0.02)


def test_the_picture_does_not_put_events_at_their_intervals_ends():
    subjects = seen_every_two_years(400, 1)
    (line,) = MODEL.explore(None, subjects).axes[0].lines
    free = [np.mean(subjects["left"] >= t) for t in (0, 2, 4, 6)]
    assert line.get_drawstyle() == "default"
    assert np.interp([1, 2, 4, 6], *line.get_data()) == pytest.approx(
        [np.mean(free[:2]), *free[1:]], abs=1e-4
    )


@pytest.mark.slow
def test_the_checks_compare_turnbulls_curves():
    subjects = seen_every_two_years(400, 1)
    fit = MODEL.fit(None, subjects, seed=1, progress=False)
    rows = fit.predictive_check(replicates=50).table.query("time == time")
    rows = rows[rows["statistic"].isin(["Kaplan-Meier", "Turnbull"])]
    free = [np.mean(subjects["left"] >= t) for t in (0, 2, 4, 6)]
    expected = np.interp(rows["time"], [0, 2, 4, 6], free)
    assert rows["observed"].to_numpy() == pytest.approx(expected, abs=1e-4)
    assert rows["observed"].between(rows["lower"], rows["upper"]).all()
    assert fit.check().set_index("check")["verdict"]["Turnbull against replicates: onset"] == "ok"
    residuals = fit.residuals()
    events = residuals.events.query("status == 1")
    assert events["cox_snell"].between(events["cox_snell_lower"], events["cox_snell_upper"]).all()
    assert residuals.plot().axes[0].lines[1].get_label() == "Turnbull"
    assert "Turnbull" in fit.plot.survival().axes[0].get_title("left")
