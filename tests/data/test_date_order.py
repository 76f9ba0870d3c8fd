"""A fit remembers how its study wrote dates."""

import numpy as np
import pandas as pd
import pytest
from starlette.testclient import TestClient
from support import MARKER_TRUTH, at_parameters, cohort, model_of

import jointfit as jf
from jointfit.serve.app import build

START = pd.Timestamp("2020-01-01")
TRUTH = {"m": MARKER_TRUTH, "death": {"Intercept": -3.5, "value(m)": 1}}
MODEL = model_of("value(m)", baseline="exponential", dates={"origin": "start", "unit": "years"})
DAY_FIRST, MONTH_FIRST = "%d/%m/%Y", "%m/%d/%Y"


def study(of_visits, of_subjects):
    def written(years, style):
        return (START + pd.to_timedelta(np.ceil(years * 365.25), "D")).dt.strftime(style)

    visits, subjects = cohort(60, 1, lambda t, m, s: -3.5 + m)
    return visits.assign(t=written(visits["t"], of_visits)), subjects.assign(
        start="2020-01-01", end=written(subjects["end"], of_subjects)
    )


def landmark(model, *dates):
    patient = pd.DataFrame({"id": 1, "start": "2020-01-01", "t": dates, "y": 0.5})
    return model.predict(patient, landmark="last", ahead=1)["landmark"].item()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("dates") / "model.nc"
    at_parameters(MODEL, study(DAY_FIRST, DAY_FIRST), TRUTH).export(path)
    return path


def test_one_stray_date_cannot_flip_a_new_patients_column(exported):
    with pytest.raises(jf.InputError, match=r"must hold day-first dates, but has '02/25/2021'"):
        landmark(jf.load(exported), "02/01/2020", "01/07/2020", "02/25/2021")


def test_dates_that_fit_both_orders_take_the_studys(exported):
    days = (pd.Timestamp("2021-03-02") - START).days
    for last in ("02/03/2021", "2021-03-02"):
        assert landmark(jf.load(exported), "02/01/2020", last) == pytest.approx(days / 365.25)


@pytest.mark.slow
def test_the_calculator_marks_the_stray_cell(exported):
    visits = [{"t": t, "y": 0.5} for t in ("02/01/2020", "01/07/2020", "02/25/2021")]
    question = {"patients": {"covariates": {"start": "2020-01-01"}, "visits": visits}, "ahead": [1]}
    answer = TestClient(build(exported), "http://127.0.0.1:8000").post("/predict", json=question)
    assert answer.status_code == 422
    assert [slip["loc"][2:] for slip in answer.json()["detail"]] == [["visits", 2, "t"]]


def test_each_column_keeps_its_own_order(tmp_path):
    tables = study(DAY_FIRST, MONTH_FIRST)
    at_parameters(MODEL, tables, TRUTH).export(tmp_path / "model.nc")
    loaded = jf.load(tmp_path / "model.nc")
    with pytest.raises(jf.InputError, match="must hold day-first dates"):
        landmark(loaded, "01/07/2020", "02/25/2021")
    assert loaded.model.dates["order"] == {"end": "month-first", "t": "day-first"}
    assert loaded.model.audit(*tables) == MODEL.audit(*tables)
