"""Dates as times, and visits that are spread over columns."""

import datetime as dt
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MARKER_TRUTH, at_parameters, model_of, small_study

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.data.cleaning.dates import read_dates
from jointfit.data.subject_columns import subject_values

DAYS = {"origin": "start", "unit": "days"}
TRUTH = {"m": MARKER_TRUTH, "death": {"Intercept": -2, "shape": 1, "x": 0.3, "value(m)": 0.5}}


def read(cells, order=None):
    return read_dates(pd.Series(cells, dtype=object), order, "It").tolist()


@pytest.mark.parametrize(
    "text",
    [
        *("2020-03-04", "2020/3/4", "20200304", 20200304.0, "2020-Mar-04", "2020-03-04T00:00:00"),
        *("04MAR2020", "04mar20", "4-Mar-20", "4 March 2020", "March 4th, 2020", "Mar. 4, 2020"),
        *("04MAR2020:00:00:00", "Wednesday, March 4, 2020", "2020-03-04 12:00 AM"),
        dt.date(2020, 3, 4),
    ],
)
def test_spellings_that_leave_no_doubt(text):
    assert read([text, "NA", None]) == [pd.Timestamp("2020-03-04"), pd.NaT, pd.NaT]


FORMS = {"%d/%m/%Y": "day-first", "%m/%d/%Y": "month-first", "%d.%m.%y": "day-first"}
FORMS |= {"%m-%d-%y": "month-first", "%y/%m/%d": "year-first"}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.dates(dt.date(1960, 1, 1), dt.date(2025, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(list(FORMS)),
)
def test_a_date_is_read_rightly_or_refused(dates, form):
    cells, expected = [date.strftime(form) for date in dates], list(map(pd.Timestamp, dates))
    assert read(cells, FORMS[form]) == expected
    try:
        found = read(cells)
    except jf.InputError as error:
        found = str(error)
    assert found == expected or f'order = "{FORMS[form]}"' in found


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            ["01/02/2020", "03/04/2020"],
            r"day-first or month-first: '01/02/2020' \(row 0\).*order =",
        ),
        (["13/02/2020", "02/13/2020"], "mixes orders.*13/02/2020.*02/13/2020"),
        (["2020-01-05", "2020-02-30"], r"'2020-02-30' \(row 1\)"),
        (["2020-01-05", "2020-03"], "'2020-03'"),
        (["2020-01-05", "9999-12-31"], "'9999-12-31'"),
        (["43831", "43900"], "format them as dates"),
        ([dt.datetime(2020, 1, 2), "13/02/2020"], "may have swapped"),
        (["2020-01-05 10:00Z", "2020-01-06 10:00"], "time zone in some cells"),
    ],
)
def test_dates_that_are_refused(cells, message):
    with pytest.raises(jf.InputError, match=message):
        read(cells)


def test_one_date_settles_its_column():
    assert read(["01/02/2020", "13/02/2020"])[0] == pd.Timestamp("2020-02-01")
    assert read(["2020-01-05T23:30-02:00"]) == [pd.Timestamp("2020-01-06 01:30Z")]


@pytest.fixture
def both():
    """One study in whole days, and as dates."""
    visits, subjects = small_study(12)
    visits["t"], subjects["end"] = np.floor(100 * visits["t"]), np.ceil(100 * subjects["end"])
    start = pd.Timestamp("2019-12-20") + pd.to_timedelta(37 * subjects["id"], "D")
    return (visits, subjects), (
        visits.assign(t=start.to_numpy()[visits["id"] - 1] + pd.to_timedelta(visits["t"], "D")),
        subjects.assign(start=start, end=start + pd.to_timedelta(subjects["end"], "D")),
    )


def assert_same_study(a, b):
    calendar = {"origin_days": None}  # which only a study with dates has
    np.testing.assert_equal(vars(a[0]) | calendar, vars(b[0]) | calendar)


def test_dates_give_the_study_in_numbers(both):
    plain, dated = both
    expected, model = assemble(model_of(), *plain), model_of(dates=DAYS)
    assert_same_study(assemble(model, *dated), expected)
    assert_same_study(assemble(model, pd.merge(*dated), None), expected)
    mixed = model_of(dates=DAYS | {"columns": ["t"]})
    assert_same_study(assemble(mixed, dated[0], dated[1].assign(end=plain[1]["end"])), expected)
    zoned = dated[1].assign(start=dated[1]["start"].dt.tz_localize("Asia/Tokyo"))
    assert_same_study(assemble(model, dated[0], zoned), expected)
    years = assemble(model_of(dates=DAYS | {"unit": "Years"}), *dated)[0]
    assert years.records.exit == pytest.approx(plain[1]["end"] / 365.25, rel=1e-15)


def test_age_as_the_time_scale(both):
    plain, (visits, subjects) = both
    model = model_of(surv="start, end, died", dates={"origin": "born", "unit": "days"})
    born = subjects["start"] - pd.Timedelta(days=20_000)
    records = assemble(model, visits, subjects.assign(born=born))[0].records
    assert np.array_equal(records[:2], [np.full(12, 20_000), plain[1]["end"] + 20_000])


def test_dates_that_the_model_cannot_place(both):
    plain, (visits, subjects) = both
    gap = subjects.assign(start=subjects["start"].mask(subjects["id"] == 3))
    table = pd.merge(visits, subjects)
    table.loc[6, "start"] += pd.Timedelta(days=1)
    for options, tables, message in [
        ({}, (visits, subjects), "holds dates.*dates = { origin"),
        ({}, (visits.astype({"t": str}), plain[1]), "holds dates"),
        ({"dates": DAYS}, (visits, gap), "'start' is missing for 1 subject.*3"),
        ({"dates": DAYS}, (table,), "'start' varies within a subject, for subjects 2"),
        ({"dates": DAYS}, (visits, subjects.assign(end=43831)), "format them as dates"),
        ({"dates": DAYS | {"origin": "strat"}}, (visits, subjects), "Did you mean 'start'"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            model_of(**options).audit(*tables)
    dropped = model_of(dates=DAYS, incomplete="drop").audit(visits, gap)
    assert dropped["(subjects)"]["left out: 'start' missing"] == 1


def test_a_model_with_dates_predicts_simulates_and_saves(both, tmp_path):
    plain, dated = both
    truth = TRUTH | {"m": MARKER_TRUTH | {"t": 0.002, "sd(t)": 0.002}}
    truth["death"] = truth["death"] | {"Intercept": -7}
    model = model_of(dates=DAYS, missing={"y": [-99, "n/a"]})
    at_parameters(model, dated, truth).export(tmp_path / "model.nc")
    loaded, options = jf.load(tmp_path / "model.nc"), {"landmark": 100, "horizon": 300}
    assert loaded.model == model
    expected = at_parameters(model_of(), plain, truth).predict(*plain, **options)
    later = dated[1].assign(end="01/02/2030")  # an outcome changes no risk
    found = loaded.predict(dated[0], later, **options)
    pd.testing.assert_frame_equal(found.drop(columns="note"), expected.drop(columns="note"))
    assert len(loaded.population_trajectory(100, {"one": {"x": 1}})) == 1

    plan = {"visits": [0, 100, 250], "follow_up": 700, "seed": 1}
    numbers = assemble(model_of(), *model_of().simulate(plain[1], truth, **plan)[:2])[0]
    for subjects in (dated[1], plain[1]):
        study = assemble(model, *model.simulate(subjects, truth, **plan)[:2])[0]
        assert study.records.exit == pytest.approx(numbers.records.exit, abs=1e-9)
        assert study.markers["m"].visits.time == pytest.approx(numbers.markers["m"].visits.time)
    closes = dated[1].assign(closes=dated[1]["start"] + pd.Timedelta(days=700))
    again = model.simulate(closes, truth, **plan | {"follow_up": "closes"})
    assert assemble(model, *again[:2])[0].records.exit == pytest.approx(numbers.records.exit)


def spread_out(visits, subjects, *names):
    visits = visits.assign(visit=visits.groupby("id").cumcount() * 5)
    wide = visits.pivot(index="id", columns="visit", values=list(names))
    wide.columns = [f"{name.upper()}.v{visit}" for name, visit in wide.columns]
    return subjects.merge(wide.reset_index())


def test_wide_columns_give_the_long_study(both, tmp_path):
    (visits, subjects), dated = both
    visits = visits.assign(
        t=visits.groupby("id").cumcount() * 5.0, y=visits["y"].mask(visits.index == 7)
    )
    model, path = model_of(wide={"y": "y.v*"}), tmp_path / "wide.csv"
    spread_out(visits, subjects, "y").to_csv(path, sep=";", decimal=",", index=False)
    expected = assemble(model_of(), visits, subjects)
    assert_same_study(assemble(model, path, None), expected)
    assert_same_study(assemble(model, path, path), expected)
    assert_same_study(assemble(model, visits, subjects), expected)

    timed, table = (
        model_of(wide={"y": "y.v*", "t": "t.v*"}, dates=DAYS),
        spread_out(*dated, "y", "t"),
    )
    assert_same_study(assemble(timed, table, None), assemble(model_of(), *both[0]))
    for description, source, message in [
        (timed, table.drop(columns="T.v10"), "time of visit 10"),
        (replace(model, wide={"y": "y_*"}), path, r"No column.*'y_\*'"),
        (model, spread_out(visits, subjects, "y").assign(y=1), "would make 'y'"),
        (model, table.rename(columns={"Y.v0": "Y.vbaseline"}), "looks like a visit"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            description.audit(source)


def test_zones_named_months_and_codes_in_dates(both):
    plain, (visits, subjects) = both
    assert read(["20-Jan-15"], "year-first") == [pd.Timestamp("2020-01-15")]
    model, expected = model_of(dates=DAYS), assemble(model_of(), *plain)
    zoned = visits.assign(t=visits["t"].dt.strftime("%Y-%m-%dT00:00+10:00"))
    for table in (zoned, visits.astype({"t": "date32[pyarrow]"})):
        assert_same_study(assemble(model, table, subjects), expected)
    zoned.loc[0, "t"] = zoned.loc[0, "t"].replace("+10", "+11")
    far = subjects.astype({"end": "datetime64[s]"})
    far.loc[0, "end"] = pd.Timestamp("9999-12-31")
    for description, tables, message in [
        (model, (zoned, subjects), "one has no time zone"),
        (model, (visits, far), "9999-12-31"),
        (replace(model, missing={"end": ["9999-12-31"]}), (visits, far), "'end' is missing"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            description.audit(*tables)


def test_a_visit_during_the_last_day_is_in_time(both):
    visits, subjects = both[1]
    model = model_of(dates=DAYS, late_visits="drop")
    for hours, used in ((10, 60), (24, 59)):
        visits.loc[4, "t"] = subjects["end"][0] + pd.Timedelta(hours=hours)
        assert model.audit(visits, subjects)["m"]["measurements used"] == used


def test_an_origin_in_a_long_table_and_a_date_that_the_model_does_not_read(both):
    plain, (visits, subjects) = both
    long = visits.merge(subjects[["id", "start"]]).rename(columns={"y": "result"})
    long["test"] = np.where(long["id"] > 1, "y", "w")
    markers = {name: jf.Marker(f"{name} ~ t + (1 | id)") for name in "yw"}
    events = {"death": jf.Event("Surv(end, died) ~ value(y)")}
    model = jf.JointModel(markers, events, "t", long=("test", "result"), dates=DAYS)
    study = assemble(model, long, subjects.drop(columns="start"))[0]
    assert np.array_equal(study.records.exit, plain[1]["end"])
    posterior = SimpleNamespace(frozen=SimpleNamespace(spec=model), study=study)
    planned = subjects.assign(planned=subjects["start"] + pd.Timedelta(days=900))
    assert (subject_values(posterior.frozen.spec, posterior.study, "planned", planned) == 900).all()


def test_a_two_digit_year_does_not_depend_on_today():
    assert [date.year for date in read(["04MAR39", "04MAR40", "04MAR00"])] == [2039, 1940, 2000]
