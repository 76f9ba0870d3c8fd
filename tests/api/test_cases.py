"""Situations that users of JM, JMbayes, JMbayes2, rstanarm and INLAjoint have reported.

The others of their kind are tested beside what they exercise, chiefly in test_data.py,
test_invariance.py, test_models.py, test_prediction.py and test_scale.py.
"""

import io
import re

import numpy as np
import pandas as pd
import pytest
from support import (
    Likelihood,
    assert_recovers,
    at_parameters,
    fitted,
    model_of,
    small_study,
)

from jointfit.sampling.progress import Progress
from jointfit.terms.bases import basis


def test_age_as_the_time_scale_from_65_to_100():
    model = model_of("value(m)", "y ~ t + (1 | id)", surv="entry, end, died", origin=65)
    truth = {
        "m": {"Intercept": -6.5, "t": 0.1, "sigma": 0.4, "sd(Intercept)": 0.8},
        "death": {"Intercept": -14, "shape": 3, "value(m)": 0.7},
    }
    people = pd.DataFrame({"entry": np.linspace(65, 88, 300)})
    study = model.simulate(people, truth, visits=[0, 2, 5, 8], follow_up=12, seed=1)
    assert study.subjects["end"].max() > 95
    assert_recovers(fitted(model, study), truth)


@pytest.mark.parametrize(("baseline", "days"), [("pspline", 1), ("pspline", 3), ("piecewise", 3)])
def test_nearly_tied_times_do_not_collapse_the_knots(baseline, days):
    visits, subjects = small_study()
    nearly_tied = 8 + subjects["id"] % days + 1e-13 * subjects["id"]
    subjects["end"] = np.where(subjects["died"], nearly_tied, subjects["end"])
    constants = model_of(baseline=baseline).constants(visits, subjects)
    assert np.diff(constants["events"]["death"]["baseline"]["knots"]).min() > 1e-3


def test_an_area_near_zero():
    case = Likelihood(model_of("area(m)", baseline="exponential"), *small_study(8))
    values = case.values({"m:Intercept": 0.4, "m:t": 0.5, "death:area(m)": 1})
    t, b = np.array([[1e-12], [1e-6], [1e-3]]), np.random.default_rng(0).normal(0, 0.1, (2, 8))
    expected = (0.4 + b[0]) * t + (0.5 + b[1]) * t**2 / 2
    assert case.log_hazard(values, b, t.ravel()) == pytest.approx(expected, rel=1e-10, abs=0)


def test_one_new_row_is_coded_with_the_training_levels_and_knots():
    visits, subjects = small_study()
    model = model_of("arm + ns(x, 2)", "y ~ ns(t, 2) + (1 | id)", "exponential")
    marker = {"Intercept": 0, "ns(t, 2)[1]": 1, "ns(t, 2)[2]": 2, "sigma": 1, "sd(Intercept)": 1}
    hazard = {"Intercept": -3, "arm[b]": 0.5, "arm[c]": 1, "ns(x, 2)[1]": 0.7, "ns(x, 2)[2]": -0.4}
    known = at_parameters(model, (visits, subjects), {"m": marker, "death": hazard})
    x, one = subjects["x"][2], subjects[2:3]
    knots = known.constants["events"]["death"]["factors"]["ns(x, 2.0)"]
    rate = np.exp(-3 + 1 + np.array([0.7, -0.4]) @ basis(knots, np.array([x])))
    risk = known.predict(None, one, landmark=0, horizon=2)["risk"]
    assert (one["arm"].item(), risk.item()) == ("c", pytest.approx(-np.expm1(-2 * rate.item())))


def test_progress_shows_the_time_left_and_never_goes_back(monkeypatch):
    monkeypatch.setattr("sys.stderr", shown := io.StringIO())
    progress, now = Progress(True), [0.0]
    monkeypatch.setattr(progress.bar, "_time", lambda: progress.bar.start_t + now[0])
    for stage in ("Sampling", "Warm-up", "Sampling"):
        progress.begin(stage, 1500, share=0.75)
        for _ in range(3):
            now[0] += 10
            progress.tick(500)
    progress.close()
    shares = [int(share) for share in re.findall(r"(\d+)%", shown.getvalue())]
    assert shares == sorted(shares)
    assert 90 < shares[-1] < 100
    assert re.search(r"Sampling.*00:10 gone, 500/1500 draws, 00:20 left", shown.getvalue())
