"""Sound columns that look like slips pass, and the slips that they look like do not."""

import numpy as np
import pandas as pd
import pytest

import jointfit as jf

MARKER = {"m": jf.Marker("y ~ t + (1 | id)")}


def audit_with(**columns):
    (n,) = {len(values) for values in columns.values()}
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame({"id": range(n), "end": rng.uniform(1, 5, n), **columns})
    event = jf.Event(f"Surv(end, died) ~ {' + '.join(columns)}")
    return jf.JointModel(events={"death": event}).audit(subjects.assign(died=np.arange(n) % 2))


@pytest.mark.parametrize("n", [60, 400, 3000])
@pytest.mark.parametrize(("means", "sds"), [((30, 70), (4, 6)), ((2, 6), (0.5, 1))])
def test_two_populations_are_not_two_units(n, means, sds):
    group = np.arange(n) // 2 % 2
    audit_with(x=np.random.default_rng(1).normal(np.take(means, group), np.take(sds, group)))


def test_half_of_the_heights_in_inches_are():
    height = np.random.default_rng(1).normal(170, 9, 200) / np.repeat([1, 2.54], 100)
    with pytest.raises(jf.InputError, match="mixed_units: height"):
        audit_with(height=height)


def test_many_zeros_are_a_group_unless_nobody_can_have_none():
    amounts = np.random.default_rng(1).normal(30, 6, 400) * (np.arange(400) % 5 > 0)
    audit_with(x=amounts)
    with pytest.raises(jf.InputError, match="outlier: bmi"):
        audit_with(bmi=amounts)


def test_a_column_of_mostly_zeros_is_judged_by_its_other_values():
    amounts = np.append(np.zeros(380), [*np.geomspace(3, 40, 19), 130])
    audit_with(x=amounts)
    with pytest.raises(jf.InputError, match="outlier: x"):
        audit_with(x=np.append(amounts[:-1], 9999))


def test_a_marker_may_sink_to_its_floor():
    rng = np.random.default_rng(1)
    who, t = np.repeat(np.arange(40), 4), np.tile(np.arange(4.0), 40)
    y = np.linspace(30, 80, 40)[who] + rng.normal(0, 2, 160)
    y[:4] = [28, 20, 12, 0]
    model, visits = jf.JointModel(MARKER, time="t"), pd.DataFrame({"id": who, "t": t, "y": y})
    model.audit(visits)
    with pytest.raises(jf.InputError, match="outlier: y"):
        model.audit(visits.assign(y=np.where(np.arange(160) == 101, 0, np.maximum(y, 12))))


def test_a_small_trial_may_have_a_small_third_arm():
    audit_with(arm=np.repeat([0, 1, 2], [7, 6, 2]))


def test_visits_in_the_first_year_of_a_study_with_few_early_deaths():
    end = np.append([0.4, 0.6, 0.8, *np.linspace(2, 4.9, 20)], np.full(977, 5.0))
    who, t = np.repeat(np.arange(1000), 5), np.tile(np.linspace(0, 1, 5), 1000)
    visits = pd.DataFrame({"id": who, "t": t, "y": np.random.default_rng(1).normal(size=5000)})
    subjects = pd.DataFrame({"id": range(1000), "end": end, "died": end < 5})
    model = jf.JointModel(MARKER, {"death": jf.Event("Surv(end, died) ~ value(m)")}, "t")
    model.audit(visits[t <= end[who]], subjects)


def infections(terms):
    event = jf.Event(f"Surv(start, stop, infection) ~ {terms}", "weibull", recurrent=True)
    return jf.JointModel(events={"infection": event})


@pytest.mark.parametrize("column", ["stop - start", "stop / 365.25"])
def test_a_rows_own_length_or_end_tells_the_future(column):
    rows = jf.datasets.cgd()
    with pytest.raises(jf.InputError, match="copy_of_outcome: x"):
        infections("x").audit(rows.assign(x=rows.eval(column)))


@pytest.mark.parametrize(("name", "said"), [("Total", "row of totals"), (9999, "holds totals")])
def test_a_row_of_totals_is_named(name, said):
    rows = jf.datasets.cgd()[["id", "start", "stop", "infection", "age"]]
    foot = pd.DataFrame([{**rows.sum(), "id": name}])
    with pytest.raises(jf.InputError, match=said):
        infections("age").audit(pd.concat([rows, foot], ignore_index=True))


def test_an_earlier_events_own_time_points_to_time_of():
    death = "Surv(years, died) ~ "
    events = {
        "ill": jf.Event("Surv(progression_years, progressed) ~ 1", transition=["well", "ill"]),
        "early": jf.Event(death + "1", transition=["well", "dead"]),
        "late": jf.Event(death + "progression_years", transition=["ill", "dead"]),
    }
    with pytest.raises(jf.InputError, match=r"time_of\(ill\)"):
        jf.JointModel(events=events).audit(jf.datasets.oak()[1])
