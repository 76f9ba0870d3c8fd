"""Whatever is pasted, each cell is either used or has a message."""

import csv
import io

import pytest
from calculators import client_of, dated_model, exported, plain_model
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jointfit.serve.form import PatientForm
from jointfit.serve.pasting import read_pasted


@pytest.fixture(scope="module")
def model():
    return plain_model()


@pytest.fixture(scope="module")
def form(model):
    return PatientForm(model._estimates.frozen)


def matched(pasted):
    return [(column.field, column.by) for column in pasted.columns]


@pytest.mark.parametrize(
    "text",
    [
        "0\t1.4\r\n1\t2.1\r\n",
        "0;1.4\n\n1;2.1",
        "0,1.4\n1,2.1",
        "0 1.4\n1   2.1",
        "year, bilirubin\n0, 1.4\n1, 2.1",
        "\n\nYEARS\tBili\t\n0\t1.4\t\n1\t2.1\t\n",
        "Years since entry\tBilirubin (mg/dL)\n0\t1.4\n1\t2.1",
        "Results\nTime\tSerum bilirubin\nyears\tmg/dL\n0\t1.4\n1\t2.1",
    ],
)
def test_ordinary_tables(form, text):
    pasted = read_pasted(form, text)
    assert [column.field for column in pasted.columns] == ["year", "bilirubin"]
    assert (pasted.rows, pasted.doubts) == ([["0", "1.4"], ["1", "2.1"]], [])


def test_a_column_of_decimal_commas_goes_where_it_was_pasted(form):
    pasted = read_pasted(form, "1,4\n2,1\n", 1)
    assert (matched(pasted), pasted.rows) == ([("bilirubin", "position")], [["1,4"], ["2,1"]])
    assert read_pasted(form, "\n1.4\n\n3.5\n\n", 1).rows == [[""], ["1.4"], [""], ["3.5"]]


def test_a_row_for_each_test(form):
    text = "Year\tTest\tResult\tUnits\n0\tBilirubin\t1.4\tmg/dL\n0\tAlbumin\t35\tg/L\n"
    pasted = read_pasted(form, text)
    assert [column.field for column in pasted.columns] == ["year", "bilirubin", None, None]
    assert (pasted.rows, pasted.doubts) == ([["0", "1.4", "", "mg/dL"], ["0", "", "35", "g/L"]], [])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("year\talbumin\n0\t3.4", "position"),
        ("7\t0\t1.4\n7\t1\t2.1", "position"),
        ("year\tbilirubin direct\tbilirubin indirect\n0\t0.4\t1.4", "no match"),
        ("Months\tBilirubin\n6\t1.4", "another unit"),
        ("Year\tBilirubin (µmol/L)\n0\t24", "another unit"),
        ("Year\tBilirubin\nyears\tµmol/L\n0\t24", "another unit"),
        ("Year\tBilirubin umol/L\n0\t9", "another unit"),
        ("Year\tBilirubin\tUnits\n0\t9\tumol/L", "another unit"),
        ("Time (mo)\tBilirubin\n2\t1.4", "another unit"),
        ("Year\tTBil\tDirect bilirubin\n0\t1.4\t0.4", "the same as"),
        ("Date of birth\tTaken\tBilirubin\n0\t1\t1.4", "the same as"),
        ("Printed\t2026-01-04\nYear\tBilirubin\n0\t1.4", "above the header"),
        ("Hospital number\tyear\tbilirubin\nA1\t0\t1.4\nA2\t0\t2.1", "one patient"),
        ("id\tyear\tbilirubin\n1\t0\t1.4\n2\t0\t2.1", "one patient"),
    ],
)
def test_a_guess_is_put_to_the_user(form, text, said):
    assert said in " ".join(read_pasted(form, text).doubts)


def test_dates_with_spaces_and_commas_stay_whole():
    form = PatientForm(dated_model()._estimates.frozen)
    assert read_pasted(form, "Mar 3, 2020\n4 May 2021").rows == [["Mar 3, 2020"], ["4 May 2021"]]
    pasted = read_pasted(form, "Ascites\tDate\tBili\nNo\t3 Mar 2020\t1,4")
    assert [column.field for column in pasted.columns] == ["ascites", "seen", "bilirubin"]
    assert "position" in read_pasted(form, "3 Mar 2020\t1\t0").doubts[0]  # either could be either


def test_a_stray_quotation_mark_loses_no_row(form):
    rows = read_pasted(form, '0\t1.4\t"well\n1\t2.1\t"fasting" sample\n').rows
    assert rows == [["0", "1.4", '"well'], ["1", "2.1", '"fasting" sample']]


NUMBERS = st.sampled_from(["0", "0.5", "1", "2,5", "3", "1.4", "2.1", "3.5", "20", "1,250", "-1"])
HEADINGS = st.sampled_from(
    ["year", "Years", "Date", "Bili", "bilirubin", "id", "Note", "albumin", ""]
)
CELLS = NUMBERS | NUMBERS | st.sampled_from(["", "NA", "<0.1", "2020-01-31"]) | st.text(max_size=6)


@st.composite
def tables(draw):
    width = draw(st.sampled_from([1, 2, 2, 2, 3, 4]))
    cells = draw(st.sampled_from([NUMBERS, CELLS]))
    above = draw(st.lists(st.lists(HEADINGS, min_size=width, max_size=width), max_size=2))
    return above + draw(st.lists(st.lists(cells, min_size=width, max_size=width), max_size=4))


def test_each_cell_of_any_table_is_used_or_has_a_message(model, tmp_path):
    """The table takes the page's own route: to /paste, into the form, and on to /predict."""
    client, fates = client_of(exported(model, tmp_path)), set()

    @settings(
        max_examples=300,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(tables())
    def holds(table):
        csv.writer(text := io.StringIO(), delimiter="\t").writerows([*row, ""] for row in table)
        pasted = client.post("/paste", json={"text": text.getvalue()}).json()
        if "detail" in pasted:
            return fates.add("refused whole")
        columns = pasted["columns"]
        shown = [[c["heading"] for c in columns], *pasted["skipped"], *pasted["rows"]]
        assert sorted(filter(None, (cell for row in shown for cell in row))) == sorted(
            filter(None, (cell.strip() for row in table for cell in row))
        )
        assert all(bool(column["field"]) != bool(column["remark"]) for column in columns)
        fates.update(["unused column"] * any(column["remark"] for column in columns))
        visits = [
            {"year": ""} | {c["field"]: x for c, x in zip(columns, row, strict=True) if c["field"]}
            for row in pasted["rows"]
        ]
        patient = {"covariates": {"treated": 1, "age": 52}, "visits": visits, "landmark": 3}
        answer = client.post("/predict", json={"patients": patient, "later": "doubt"}).json()
        said = answer.get("detail", []) + answer["notices"]
        assert all(message["loc"][2] == "visits" for message in said)
        if "detail" in answer:  # then no risk is given
            return fates.add("refused cell")
        left_out = {message["loc"][3] for message in said}
        used = [
            {name: float(text.replace(",", ".")) for name, text in visit.items()}
            for k, visit in enumerate(visits)
            if k not in left_out and set(visit.values()) - {"", "NA"}
        ]
        assert answer["used"][0]["visits"] == sorted(used, key=lambda visit: visit["year"])
        fates.update(["used"] * bool(used) + ["unused row"] * bool(left_out))

    holds()
    assert fates == {"refused whole", "unused column", "refused cell", "unused row", "used"}
