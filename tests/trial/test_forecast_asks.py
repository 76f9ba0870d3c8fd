"""A forecast of events asks for what the data cannot tell. The hazard is constant and known."""

import numpy as np
import pandas as pd
import pytest
from known_fits import fit_at

import jointfit as jf

RATE, CUT = 0.2, 3.0
MODEL = jf.JointModel(events={"death": jf.Event("Surv(end, died) ~ 1", "exponential")})
TRUTH = {"death": {"Intercept": np.log(RATE)}}


def interim(accrual=2.5, withdrawals=0, shortly=0.3):
    rng = np.random.default_rng(0)
    entered, life = rng.uniform(0, accrual, 400), rng.exponential(1 / RATE, 400)
    died = life < CUT - entered
    lost = ~died & (np.cumsum(~died) <= withdrawals)
    end = np.where(died, life, CUT - entered - shortly * lost)
    columns = {"entered": entered, "end": end, "died": 1 * died, "lost": 1 * lost}
    return pd.DataFrame({"id": range(400), **columns})


def assert_expected(table, subjects, horizon):
    followed = ((subjects["died"] == 0) & (subjects["lost"] == 0)).sum()
    expected = subjects["died"].sum() - followed * np.expm1(-RATE * (horizon - CUT))
    assert table["estimate"].item() == pytest.approx(expected, abs=4 * table["mcse"].item())


@pytest.mark.parametrize(("withdrawals", "shortly"), [(69, 0.3), (2, 0.45), (69, 0.05)])
def test_any_who_were_censored_before_the_cut_are_asked_about(withdrawals, shortly):
    subjects = interim(withdrawals=withdrawals, shortly=shortly)
    fit, given = fit_at(MODEL, (None, subjects), TRUTH), {"entered": "entered"}
    with pytest.raises(jf.InputError, match="mark them with 'lost'"):
        fit.forecast_events(5, subjects=subjects, **given)
    table = fit.forecast_events(5, subjects=subjects, lost="lost", dropout=0, **given)
    assert_expected(table, subjects, 5)
    note = fit.forecast_events(5, subjects=subjects, lost="0", **given)["note"].item()
    assert f"{withdrawals} subjects censored before the cut go on" in note


def test_staggered_entry_is_asked_about():
    subjects = interim()
    fit = fit_at(MODEL, (None, subjects), TRUTH)
    for given in ({}, {"lost": "0"}):
        with pytest.raises(jf.InputError, match=r"spread out.*'entered'"):
            fit.forecast_events(5, **given)
    rounded = subjects.round({"entered": 2})
    assert_expected(fit.forecast_events(5, entered="entered", subjects=rounded), subjects, 5)


@pytest.mark.parametrize("entered", [None, "0"])
def test_a_trial_that_started_together_needs_nothing(entered):
    subjects = interim(accrual=0)
    table = fit_at(MODEL, (None, subjects), TRUTH).forecast_events(5, entered=entered)
    assert_expected(table, subjects, 5)


@pytest.mark.parametrize("factor", [12, 365.25, 1 / 12, 4])
def test_entry_in_another_unit_is_refused(factor):
    subjects = interim(withdrawals=69)
    fit, wrong = fit_at(MODEL, (None, subjects), TRUTH), subjects["entered"] * factor
    with pytest.raises(jf.InputError, match="not in the unit of the model's clock"):
        fit.forecast_events(
            target=250, entered="entered", lost="lost", subjects=subjects.assign(entered=wrong)
        )


def test_a_follow_up_of_fixed_length_is_no_other_unit():
    subjects = interim()
    subjects = subjects.assign(
        died=subjects["died"] * (subjects["end"] < 1), end=subjects["end"].clip(upper=1)
    )
    fit = fit_at(MODEL, (None, subjects), TRUTH)
    table = fit.forecast_events(9, entered="entered", subjects=subjects, follow_up=1)
    ahead = -np.expm1(-RATE * (1 - subjects.query("died == 0")["end"])).sum()
    assert table["estimate"].item() == pytest.approx(
        subjects["died"].sum() + ahead, abs=4 * table["mcse"].item()
    )


def test_a_rate_needs_its_accrual():
    fit = fit_at(MODEL, (None, interim(accrual=0)), TRUTH)
    with pytest.raises(jf.InputError, match="with 'accrue'"):
        fit.forecast_events(5, rate=100)
    with pytest.raises(jf.InputError, match="needs its 'rate'"):
        fit.forecast_events(5, entered="0", accrue=100)


def test_a_fit_keeps_its_dates(tmp_path):
    subjects, start = interim(), pd.Timestamp("2020-01-01")
    subjects["entered"] -= subjects["entered"].min()
    subjects["end"] = subjects["end"].where(subjects["died"] == 1, CUT - subjects["entered"])
    days = {"start": subjects["entered"], "end": subjects["entered"] + subjects["end"]}
    dated = subjects.assign(
        **{k: start + pd.to_timedelta(v * 365.25, "D") for k, v in days.items()}
    )
    model = MODEL.update(dates={"origin": "start", "unit": "years"})
    fit_at(model, (None, dated), TRUTH).save(tmp_path / "fit.nc")
    table = jf.load(tmp_path / "fit.nc").forecast_events("2024-01-01")
    assert table["horizon"].item() == pytest.approx(4)
    assert_expected(table, subjects, 4)
