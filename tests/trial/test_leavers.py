"""Who counts as having left, against trials in which it is known who did."""

import numpy as np
import pandas as pd
import pytest
from known_fits import fit_at

import jointfit as jf

WEEKS = np.array([0, 4, 8, 12, 16, 20, 24.0])
MARKER = {"Intercept": 0, "treated": -1, "sigma": 1, "sd(Intercept)": 1}
# A share is drawn 400 times, each with an SD of up to 0.036 in an arm of 200.
DRAWN = 4 * 0.036 / 20


def trial(n=400, seed=0, accrual=0.0, cut=24.0):
    """By week 24, 35% of the treated and 15% of the others withdraw, and 4% die."""
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame({"id": np.arange(n), "treated": np.arange(n) % 2})
    subjects["entered"] = rng.uniform(0, accrual, n)
    subjects["leaves"] = rng.exponential(-24 / np.log(np.where(subjects["treated"], 0.65, 0.85)))
    subjects["dies"] = rng.exponential(-24 / np.log(0.96), n)
    subjects["closes"] = np.minimum(cut - subjects["entered"], 24)
    subjects["gone"] = subjects[["leaves", "dies"]].min(axis=1)
    subjects["end"] = subjects[["gone", "closes"]].min(axis=1)
    return subjects.assign(died=(subjects["end"] == subjects["dies"]) * 1)


def fitted_to(subjects, times=WEEKS, has_events=True, keep=None):
    """`times` are everyone's visits, or a row of them for each subject."""
    rng = np.random.default_rng(1)
    times = np.broadcast_to(times, (len(subjects), np.shape(times)[-1]))
    who, visit = np.nonzero(times <= subjects[["gone", "closes"]].min(axis=1).to_numpy()[:, None])
    y = rng.normal(size=len(subjects))[who] + rng.normal(size=len(who))
    visits = pd.DataFrame({"id": who, "week": times[who, visit], "y": y})
    events = {"death": jf.Event("Surv(end, died) ~ 1", "exponential")} if has_events else {}
    model = jf.JointModel({"m": jf.Marker("y ~ treated + (1 | id)")}, events, "week")
    truth = {"m": MARKER} | ({"death": {"Intercept": -6}} if has_events else {})
    tables = visits if keep is None else visits.query(keep), subjects
    return fit_at(model, tables, truth, {("m", "treated"): 0.2})


def shares(result):
    return result.table.iloc[0][["left_reference", "left_compared"]].tolist()


def true_shares(subjects, time=24):
    return (subjects["gone"] < time).groupby(subjects["treated"]).mean().tolist()


@pytest.mark.parametrize("survival_is_followed", [False, True])
def test_those_who_withdrew_have_left_and_give_a_tipping_point(survival_is_followed):
    subjects = trial()
    if survival_is_followed:
        subjects = subjects.assign(end=subjects["dies"].clip(upper=24))
        subjects["died"] = (subjects["end"] < 24) * 1
    result = fitted_to(subjects).dropout("treated", 24, np.linspace(0, 3, 31))
    expected = true_shares(subjects)
    assert shares(result) == pytest.approx(expected, abs=DRAWN)
    # The interval's upper end is -1 + delta * share + 1.96 SD, with the share's own variance.
    delta, share = result.tipping_point()["delta"].iloc[0], expected[1]
    sd = np.sqrt(0.2**2 + delta**2 * share * (1 - share) / 200)
    assert -1 + delta * share + 1.96 * sd == pytest.approx(0, abs=0.12)  # 4 SEs of a quantile
    assert ("taken to have left" in result.table["note"][0]) != survival_is_followed


@pytest.mark.parametrize("has_events", [False, True])
def test_those_not_yet_due_have_not_left(has_events):
    subjects = trial(600, accrual=30, cut=34)
    fit = fitted_to(subjects, has_events=has_events)
    with pytest.raises(jf.InputError, match="whether they left or are not yet due"):
        fit.dropout("treated", 24, 0)
    result = fit.dropout("treated", 24, 0, entered="entered", subjects=subjects)
    due = subjects[subjects["closes"] == 24]
    assert shares(result) == pytest.approx(true_shares(due), abs=1.5 * DRAWN)
    assert f"{600 - len(due)} subjects who were not yet due" in result.table["note"][0]


def test_a_missed_visit_counts_and_an_early_one_does_not():
    subjects = trial().assign(gone=99.0, closes=26.0, end=26.0, died=lambda s: 1 * (s["id"] < 4))
    times = WEEKS + np.random.default_rng(2).uniform(-1, 1, (400, 7)) * (WEEKS > 0)
    fit = fitted_to(subjects, times, keep="not (id < 80 and 10 < week < 14)")
    assert shares(fit.dropout("treated", 12, 0)) == pytest.approx([0.2, 0.2], abs=DRAWN)
    assert shares(fit.dropout("treated", 24, 0)) == [0, 0]


@pytest.mark.slow
# Over 12 seeds, the estimate misses by an SD of 0.004 at week 12. At week 23, when few could have
# come again, it is 0.02 too high with an SD of 0.02.
@pytest.mark.parametrize(("time", "error"), [(12, 0.015), (23, 0.08)])
@pytest.mark.parametrize(("nobody_leaves", "has_events"), [(0, 0), (1, 0), (0, 1)])
def test_irregular_visits(time, error, nobody_leaves, has_events):
    """They come as a Poisson process, so many who stay have been silent for a long time."""
    subjects = trial(4000).assign(**{"gone": 99.0} if nobody_leaves else {})
    gaps = np.random.default_rng(3).exponential(3, (4000, 30))
    fit = fitted_to(subjects, np.cumsum(gaps, 1) - gaps[:, :1], has_events)
    result = fit.dropout("treated", time, 0, **{"entered": "0"} if not has_events else {})
    assert shares(result) == pytest.approx(true_shares(subjects, time), abs=error)


@pytest.mark.parametrize("left", [None, "withdrew"])
def test_under_interval_censoring_only_a_planned_visit_tells_who_left(left):
    subjects = trial().assign(withdrew=lambda s: (s["gone"] < 24) & (s["died"] == 0))
    subjects["seen"] = 4 * (subjects["end"] // 4)
    subjects["found"] = (subjects["seen"] + 4).where(subjects["died"] == 1)
    who, visit = np.nonzero(subjects[["seen"]].to_numpy() >= WEEKS)
    y = np.random.default_rng(1).normal(size=len(who))
    visits = pd.DataFrame({"id": who, "week": WEEKS[visit], "y": y})
    death = jf.Event("Surv(seen, found, type='interval') ~ 1", "exponential")
    model = jf.JointModel({"m": jf.Marker("y ~ treated + (1 | id)")}, {"death": death}, "week")
    fit = fit_at(model, (visits, subjects), {"m": MARKER, "death": {"Intercept": -6}})
    # With `left`, death censors the wait for a withdrawal.
    gone = subjects["leaves" if left else "gone"]
    result = fit.dropout("treated", 12, 0, left=left, subjects=subjects)
    expected = true_shares(subjects.assign(gone=gone), 12)
    assert shares(result) == pytest.approx(expected, abs=DRAWN + (0.01 if left else 0))
    with pytest.raises(jf.InputError, match="interval censoring.*planned visit"):
        fit.dropout("treated", 13.5, 0, left=left, subjects=subjects)
