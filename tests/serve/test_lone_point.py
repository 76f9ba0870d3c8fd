"""1.250 is 1,250 in much of the world."""

import numpy as np
import pytest
from starlette.testclient import TestClient
from support import MARKER_TRUTH, at_parameters, cohort, model_of

from jointfit.serve.app import build

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Of a study in which a dose of 1.25 and one of 1,250 are both usual."""
    visits, subjects = cohort(80, 1, lambda t, m, s: -3.5 + m)
    tables = visits, subjects.assign(dose=np.geomspace(0.5, 3000, 80))
    model = model_of("log(dose) + value(m)", baseline="exponential")
    truth = {"m": MARKER_TRUTH, "death": {"Intercept": -4, "log(dose)": 0.1, "value(m)": 1}}
    at_parameters(model, tables, truth).export(path := tmp_path_factory.mktemp("m") / "model.nc")
    return TestClient(build(path), "http://127.0.0.1:8000")


def ask(client, dose, t="1", y="1"):
    patient = {"covariates": {"dose": dose}, "visits": [{"t": t, "y": y}]}
    return client.post("/predict", json={"patients": patient, "ahead": [1]}).json()


def test_a_lone_point_is_asked_about_where_thousands_are_plausible(client):
    (slip,) = ask(client, "1.250")["detail"]
    assert slip["loc"][2:] == ["covariates", "dose"]
    assert "thousands" in slip["msg"]


def test_it_is_a_decimal_one_if_another_cell_or_the_study_says_so(client):
    assert ask(client, "1.250", y="1.5")["risks"] == ask(client, 1.25, y=1.5)["risks"]
    assert ask(client, "9", "1.095", "1.250")["risks"] == ask(client, 9, 1.095, 1.25)["risks"]
