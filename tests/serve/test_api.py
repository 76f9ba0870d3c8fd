"""The calculator's API, in this process. The model's parameters are known, so nothing is fitted."""

import json
import mimetypes

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema
from starlette.testclient import TestClient
from support import MARKER_TRUTH, at_parameters, cohort, model_of

import jointfit as jf
from jointfit.cli.main import run
from jointfit.posterior import storage
from jointfit.serve.app import build
from jointfit.serve.gate import Gate
from jointfit.serve.requests import MOST_BYTES, MOST_PATIENTS

TOKEN = "a-secret-of-some-length"
VISITS = [{"t": 0, "y": 1.2}, {"t": 1.5, "y": 2.5}]
PATIENT = {"covariates": {"age": 60, "arm": "new"}, "visits": VISITS}
TRUTH = {"m": MARKER_TRUTH, "death": {"Intercept": -6, "age": 0.04, "arm[old]": 0.4, "value(m)": 1}}


def study():
    visits, subjects = cohort(80, 1, lambda t, m, s: -3.5 + m)
    return visits.assign(y=np.exp(visits["y"])), subjects.assign(
        arm=np.where(subjects["treated"], "new", "old")
    )


def client_of(app):
    return TestClient(app, "http://127.0.0.1:8000", follow_redirects=False)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = model_of("age + arm + value(m)", "log(y) ~ t + (t | id)", "exponential")
    at_parameters(model, study(), TRUTH).export(
        found := tmp_path_factory.mktemp("serve") / "model.nc"
    )
    return found


@pytest.fixture(scope="module")
def client(path):
    return client_of(build(path))


def ask(client, patients=PATIENT, **more):
    return client.post("/predict", json={"patients": patients, "ahead": [1, 3], **more})


def risks(response):
    return [row["risk"] for row in response.json()["risks"]]


def test_it_gives_what_predict_gives(client, path):
    table = pd.DataFrame(VISITS).assign(id=1, age=60, arm="new")
    expected = jf.load(path).predict(table, landmark="last", ahead=[1, 3])["risk"].tolist()
    assert risks(ask(client)) == pytest.approx(expected, abs=1e-9)
    typed = {
        "covariates": {"age": " 60 ", "arm": "NEW"},
        "visits": [{"t": "1,5", "y": "2,500"}, VISITS[0]],
    }
    assert risks(ask(client, typed)) == pytest.approx(expected, abs=1e-9)
    others = [{"id": f"p{k}", "covariates": {"age": 50 + k, "arm": "old"}} for k in range(11)]
    rows = pd.DataFrame(ask(client, [*others, PATIENT | {"id": "a"}]).json()["risks"])
    assert list(rows["id"].unique()) == [*(own["id"] for own in others), "a"]
    assert rows["risk"][-2:].tolist() == pytest.approx(expected, abs=1e-6)
    assert rows["risk"][:-2:2].diff().iloc[1:].gt(0).all()  # with age


def test_every_part(client):
    found = ask(client, parts=["risks", "curve", "changes", "times", "forecast"], risk=0.1).json()
    assert found["curve"][-1]["risk"] == pytest.approx(found["risks"][-1]["risk"], abs=0.001)
    earlier = ask(client, PATIENT | {"landmark": 0})
    assert [row["risk"] for row in found["changes"]] == pytest.approx(
        [risks(earlier)[0], found["risks"][0]["risk"]], abs=0.001
    )
    assert risks(ask(client, ahead=[found["times"][0]["ahead"]])) == pytest.approx([0.1], abs=0.001)
    assert [row["observed"] for row in found["measurements"]] == pytest.approx([1.2, 2.5])


def test_each_slip_has_its_cell(client):
    visits = [{"t": "soon", "y": 0}, {"t": 1, "y": "1,250"}]
    response = ask(client, {"covariates": {"age": 600, "arm": "neww"}, "visits": visits})
    assert response.status_code == 422
    found = {tuple(slip["loc"][2:]): slip["type"] for slip in response.json()["detail"]}
    cells = [("covariates", "arm"), ("visits", 0, "t"), ("visits", 0, "y"), ("visits", 1, "y")]
    assert found == dict.fromkeys(cells, "slip") | {("covariates", "age"): "doubt"}
    old = PATIENT | {"covariates": {"age": 200, "arm": "new"}}
    assert [ask(client, old, confirmed=own).status_code for own in (False, True)] == [422, 200]
    assert ask(client, ahead=[98, 99]).json()["detail"][1]["loc"] == ["ahead", 1]
    partly = ask(client, ahead=[1, 99])
    assert risks(partly) == risks(ask(client, ahead=[1]))
    assert [notice["loc"] for notice in partly.json()["notices"]] == [["ahead", 1]]


def test_a_key_confirms_one_doubt(client):
    patient = {"covariates": {"age": 200, "arm": "new"}, "visits": [*VISITS, {"t": 2, "y": 1e-4}]}
    first, second = (doubt["key"] for doubt in ask(client, patient).json()["detail"])
    assert [d["key"] for d in ask(client, patient, confirmed=[first]).json()["detail"]] == [second]
    answer = ask(client, patient, confirmed=[first, second]).json()
    assert [notice["type"] for notice in answer["notices"]] == ["confirmed"] * 2


def test_a_limit_is_told_in_plain_words(client):
    for patient, said in (
        (PATIENT | {"visits": VISITS * 60}, "At most 100 can be used, and there are 120."),
        (PATIENT | {"landmark": "9" * 300}, "This is too long: write at most 200 characters."),
        (PATIENT | {"weight": 70}, "The model has nothing of this name."),
    ):
        (slip,) = ask(client, patient).json()["detail"]
        assert (slip["msg"], len(slip["loc"])) == (said, 3)


@pytest.mark.parametrize(
    ("age", "first", "second", "meant"),
    [
        ("60", "1,2", "2,500", 2.5),
        ("60", "1.2", "2.500", 2.5),
        ("60", "1", "2.500", 2.5),
        ("60,5", "1", "2,500", 2.5),
        ("60,5", "1,2", 2.125, 2.125),
        ("60", "1,2", "2.500", None),
        ("60,5", "1.2", "2,500", None),
        ("60,5", "1", "2.500", None),
    ],
)
def test_a_mark_that_could_be_for_thousands(client, age, first, second, meant):
    def asked(age, *values):
        visits = [{"t": t, "y": y} for t, y in enumerate(values)]
        return ask(client, {"covariates": {"age": age, "arm": "new"}, "visits": visits})

    found = asked(age, first, second)
    if meant is None:
        assert [slip["loc"][2:] for slip in found.json()["detail"]] == [["visits", 1, "y"]]
    else:
        plain = (float(text.replace(",", ".")) for text in (age, first))
        assert risks(found) == risks(asked(*plain, meant))


def test_rows_that_add_no_measurement(client):
    def with_rows(*rows):
        return ask(client, PATIENT | {"visits": [*VISITS, *rows]})

    assert risks(with_rows({"t": 4, "y": ""}, {"t": "", "y": None})) == risks(ask(client))
    for rows, said in ((VISITS[1:], "copy"), ([{"t": -1, "y": 2}], "before follow-up")):
        (slip,) = with_rows(*rows).json()["detail"]
        assert slip["type"] == "doubt"
        assert said in slip["msg"]


def test_dates_and_a_long_table(tmp_path):
    visits, subjects = study()
    start = pd.Timestamp("2010-03-01")

    def dates(years):
        return start + pd.to_timedelta((years * 365.25).round(), "D")

    visits = visits.assign(t=dates(visits["t"]), test="y").rename(columns={"y": "result"})
    subjects = subjects.assign(end=dates(subjects["end"] + 0.01), seen=start)
    options = {"dates": {"origin": "seen", "unit": "years"}, "long": ("test", "result")}
    model = model_of("age + arm + value(m)", "log(y) ~ t + (t | id)", "exponential", **options)
    fit = at_parameters(model, (visits, subjects), TRUTH)
    fit.export(tmp_path / "model.nc")
    rows = [{"t": "01.02.2020", "y": 1.2}, {"t": "25.07.2021", "y": 2.5}]
    patient = {"covariates": PATIENT["covariates"] | {"seen": "2020-02-01"}, "visits": rows}
    response = ask(own := client_of(build(tmp_path / "model.nc")), patient)
    table = pd.DataFrame(
        {"id": 1, "t": ["2020-02-01", "2021-07-25"], "test": "y", "result": [1.2, 2.5]}
    )
    covariates = pd.DataFrame([patient["covariates"] | {"id": 1}])
    assert risks(response) == pytest.approx(
        fit.predict(table, covariates, landmark="last", ahead=[1, 3])["risk"].tolist()
    )
    assert response.json()["risks"][0]["horizon_date"] == "2022-07-25"
    (slip,) = ask(own, patient | {"visits": rows[:1]}).json()["detail"]  # which could be January
    assert slip["loc"] == ["patients", 0, "visits", 0, "t"]
    (slip,) = ask(own, patient | {"visits": [*rows, {"t": "31.09.2021", "y": 1}]}).json()["detail"]
    assert slip["loc"] == ["patients", 0, "visits", 2, "t"]


def test_requests_from_its_own_schema_never_fail(client):
    described = client.get("/openapi.json").json()
    schemas = described["components"]["schemas"]
    (example,) = schemas["Question"]["examples"]
    assert client.post("/predict", json=example).status_code == 200
    whole = from_schema(schemas["Question"] | {"components": described["components"]})
    # Few of those get past the cells, so these change one part of a sound request.
    number, seen = st.floats(-1e100, 1e100) | st.floats(0, 12), set()
    visits = st.lists(st.fixed_dictionaries({"t": number, "y": number}), max_size=3)
    patient = st.fixed_dictionaries(
        {
            "covariates": st.fixed_dictionaries({"age": number, "arm": st.just("old")}),
            "visits": visits,
        },
        optional={"landmark": number, "id": st.text(max_size=5)},
    )
    parts = st.lists(st.sampled_from(["risks", "times", "forecast", "changes"]), max_size=2)
    near = st.fixed_dictionaries({"patients": patient, "confirmed": st.just(True), "parts": parts})

    @settings(
        max_examples=80,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(whole | near)
    def never_fails(question):
        headers = {"content-type": "application/json"}
        seen.add(
            status := client.post(
                "/predict", content=json.dumps(question), headers=headers
            ).status_code
        )
        assert status < 500

    never_fails()
    assert seen == {200, 422}


def test_the_gate(client):
    assert client.get("/", headers={"host": "example.org"}).status_code == 400
    assert client.get("/", headers={"host": "localhost:1"}).headers["cache-control"] == "no-store"
    for content in (b" " * (MOST_BYTES + 1), iter([b" " * MOST_BYTES] * 2)):
        assert client.post("/predict", content=content).status_code == 413
    assert ask(client, [PATIENT] * (MOST_PATIENTS + 1)).status_code == 422
    assert (
        client.post(
            "/predict", content=b'{"patients": NaN}', headers={"content-type": "application/json"}
        ).status_code
        == 422
    )
    closed = client_of(Gate(client.app.app, TOKEN, ()))
    for headers, status in (
        ({}, 401),
        ({"authorization": "Bearer no"}, 401),
        ({"authorization": f"Bearer {TOKEN}"}, 200),
    ):
        assert closed.get("/model", headers=headers).status_code == status
    assert closed.get(f"/?token={TOKEN}").status_code == 303
    assert ask(closed).status_code == 200  # by its cookie


def test_without_a_token_a_proxy_is_refused(client):
    for headers in (
        {"x-forwarded-for": "127.0.0.9"},
        {"forwarded": "for=127.0.0.9"},
        {"via": "1.1 proxy"},
        {"origin": "https://risk.example"},
    ):
        assert client.get("/model", headers=headers).status_code == 403
    linked = {"referer": "https://mail.example/", "sec-fetch-site": "cross-site"}
    assert client.get("/", headers=linked).status_code == 200


def test_a_named_host_with_a_port_and_the_documents_security(path):
    client = client_of(build(path, TOKEN, ["Risk.example:8443"]))
    headers = {"host": "risk.example:8443", "authorization": f"Bearer {TOKEN}"}
    described = client.get("/openapi.json", headers=headers).json()
    assert described["components"]["securitySchemes"]["HTTPBearer"]["scheme"] == "bearer"
    assert described["paths"]["/predict"]["post"]["security"] == [{"HTTPBearer": []}]
    assert described["servers"] == [{"url": "."}]


def test_scripts_keep_their_type_whatever_the_system_says(client, monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    assert client.get("/page.js").headers["content-type"].startswith("text/javascript")
    assert client.get("/app.py").status_code == 404


def test_another_address_needs_a_token(path, capsys, monkeypatch):
    monkeypatch.delenv("JOINTFIT_TOKEN", raising=False)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it listened"))
    assert run(["serve", str(path), "--host", "0.0.0.0"]) == 2
    assert "JOINTFIT_TOKEN" in capsys.readouterr().err
    assert run(["serve", str(path), "--allow-host", "risk.example"]) == 2


def test_of_a_fit_it_opens_only_what_an_export_holds(monkeypatch, request):
    stored, read = request.config.rootpath / "tests/posterior/stored/format_3", []
    getitem = h5py.Dataset.__getitem__
    monkeypatch.setattr(
        h5py.Dataset,
        "__getitem__",
        lambda own, *a, **k: read.append(own.name) or getitem(own, *a, **k),
    )
    found = storage.load(stored / "fit.nc", None, jf.JointModel, as_exported=True)
    assert {name.split("/")[1] for name in read} == {"posterior", "diagnostics"}
    assert found.frozen.constants == jf.load(stored / "model.nc")._estimates.frozen.constants


def test_a_markers_covariate_that_changes_between_visits(tmp_path):
    visits, subjects = study()
    visits["dose"] = np.random.default_rng(0).choice([0.0, 10, 20], len(visits))
    model = model_of("value(m)", "log(y) ~ t + dose + (t | id)", "exponential")
    truth = {"m": MARKER_TRUTH | {"dose": -0.05}, "death": {"Intercept": -3, "value(m)": 1}}
    (fit := at_parameters(model, (visits, subjects), truth)).export(tmp_path / "model.nc")
    client = client_of(build(tmp_path / "model.nc"))
    rows = [{"t": 0, "y": 1.2, "dose": 0}, {"t": 1, "y": 2, "dose": 10}, {"t": 1.2, "dose": 20}]
    expected = fit.predict(pd.DataFrame(rows).assign(id=1), landmark=1.5, ahead=[1, 3])["risk"]
    assert risks(ask(client, {"visits": rows, "landmark": 1.5})) == pytest.approx(expected.tolist())
    assert ask(client, {}).json()["detail"][0]["msg"] == "Add a visit that gives dose."
