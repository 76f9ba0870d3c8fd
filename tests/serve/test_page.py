"""The calculator's page in Chromium and Firefox, used as a clinician would, against `predict`."""

import datetime as dt
import io
import re
import signal

import pandas as pd
import pytest
from browsers import PROGRAMS, browser, printed
from calculators import (
    TODAY,
    A,
    Page,
    dated_model,
    days_ago,
    exported,
    plain_model,
    recurrent_model,
)
from pypdf import PdfReader
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select

import jointfit as jf
from benchmarks.serving import served

pytestmark = pytest.mark.slow
HEADER = "Date", "Bilirubin", "Ascites"


@pytest.fixture(scope="module", params=PROGRAMS)
def driver(request):
    with browser(request.param) as opened:
        yield opened
        if request.param == "chromium":
            assert opened.get_log("browser") == []


def serving(model, tmp_path_factory):
    with served(exported(model, tmp_path_factory.mktemp("model"))) as (address, process):
        yield model, address
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""  # so no value was logged


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    yield from serving(plain_model(), tmp_path_factory)


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    yield from serving(dated_model(), tmp_path_factory)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    yield from serving(recurrent_model(), tmp_path_factory)


@pytest.fixture(scope="module")
def risks_of_a(plain):
    table = pd.DataFrame(A, columns=["year", "bilirubin"]).astype(float)
    risks = plain[0].predict(table.assign(id=1, treated=1, age=52), landmark=2, ahead=[1, 2, 5])
    return pytest.approx(risks["risk"].tolist(), abs=1e-6)


@pytest.fixture
def page(driver, plain):
    page = Page(driver, plain[1])
    page.fill(treated="1", age="52")
    return page


def test_a_patient_typed_by_keyboard_alone(driver, plain, risks_of_a):
    page = Page(driver, plain[1])
    page.cell("treated").send_keys("Y", Keys.TAB)
    for text in ("52", *(cell for row in A for cell in row)):
        driver.switch_to.active_element.send_keys(text, Keys.TAB)
    assert page.calculate() == risks_of_a
    assert page.text("#headline h2") == "Risk of death within 5 years"
    assert page.text("#headline strong") == f"{100 * risks_of_a.expected[-1]:.1f}%"
    assert "3 values of Bilirubin (mg/dL), from 0 to 2" in page.text("#basis")
    usual = map(float, re.search(r"usually (\S+) to (\S+)", page.text("#visits")).groups())
    middle = jf.datasets.pbc()[0]["bilirubin"].quantile([0.025, 0.975])
    assert list(usual) == pytest.approx(middle.tolist(), rel=0.1)  # to two digits
    assert page.cell("bilirubin").get_attribute("inputmode") == "decimal"
    assert "log scale" in page.text(".charts")
    loaded = driver.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert all(url.startswith(plain[1]) for url in loaded)
    page.type("age", "53")
    assert not page.all("[data-risk]")


@pytest.mark.parametrize(
    ("rows", "age", "name", "row", "said"),
    [
        ([*A[:2], ("2", "0.0035")], "52", "bilirubin", 2, "is expected"),
        ([("0", "24"), ("1", "36"), ("2", "60")], "52", "bilirubin", 2, "Nobody in the study"),
        (A, "5.2", "age", 0, "Nobody in the study"),
        ([*A, A[2]], "52", "year", 3, "copy"),
    ],
    ids=["too small", "another unit", "a child", "twice"],
)
def test_a_doubt_stands_beside_its_cell(page, rows, age, name, row, said):
    page.fill(age=age)
    page.paste(rows)
    assert page.calculate() is None
    assert said in page.beside(name, row)
    assert len(page.all("[aria-invalid]")) == 1
    assert page.is_in_view("[aria-invalid]")


def test_a_tick_confirms_only_what_it_stands_beside(page):
    page.fill(age="5.2")
    page.paste(A)
    assert page.calculate() is None
    page.click("[data-key]")
    page.type("bilirubin", "0.0035", 2)
    assert page.calculate() is None
    assert [cell.get_attribute("name") for cell in page.all("[aria-invalid]")] == ["bilirubin"]
    page.type("bilirubin", "3.5", 2)
    assert page.calculate()
    assert "Age at entry 5.2 was confirmed as right" in page.text("#basis")
    page.type("age", "5.3")
    assert page.calculate() is None


@pytest.mark.parametrize(
    "text",
    [
        "Year\tBilirub.\n0\t1.4\n1\t2.1\n2\t3.5",
        "Liver tests\n\nTotal bilirubin;Years\n1,4;0\n2,1;1\n3,5;2\n",
        'Date\tNote\tBilirubin\n0\t"Well.\nSeen by Dr B"\t1.4\n1\t\t2.1\n2\tItching\t3.5\n',
    ],
    ids=["a near name", "a title", "a note with a line break"],
)
def test_columns_are_matched_by_name_and_the_user_sees_how(page, risks_of_a, text):
    page.paste(text)
    assert "by a similar name" in page.text("#pasted")
    assert page.calculate() == risks_of_a
    assert ("not used" in page.text("#pasted .unused")) == ("Note" in text)
    assert ("not used: Note" in page.text("#basis")) == ("Note" in text)


def test_columns_matched_by_position_wait_to_be_checked_or_changed(page, risks_of_a):
    page.paste([("4", year, value) for year, value in A])
    assert page.calculate() is None
    assert page.is_in_view("#pasted .doubt")
    for column, name in ((2, "bilirubin"), (1, "year")):
        Select(page.all("#pasted select")[column]).select_by_value(name)
    page.click("#pasted [type=checkbox]")
    assert page.calculate() == risks_of_a


def test_a_paste_replaces_the_rows_and_their_messages(page, risks_of_a):
    page.paste([(str(year), "9x") for year in range(5)])
    assert page.calculate() is None
    page.paste(A)
    assert "in place of the 5" in page.text("#pasted")
    assert page.text("#visits p.slip") == ""
    assert page.calculate() == risks_of_a
    page.paste([("3", "4.0")], row=3)
    assert page.column("year") == ["0", "1", "2", "3"]
    page.click(".remove", 3)
    assert page.calculate() == risks_of_a
    page.click("#new")
    assert (page.column("year"), page.cell("age").get_property("value")) == ([], "")
    assert not page.all("[data-risk]")


def test_a_column_goes_beside_the_times_from_where_it_is_pasted(page):
    page.paste([*A, ("3", "9"), ("4", "9"), ("5", "9")])
    page.paste("4.0\n\n4.6\n", row=3, column=1)
    assert page.column("bilirubin") == ["1.4", "2.1", "3.5", "4.0", "", "4.6"]
    page.paste("1.1\n1.2\n", column=1)
    assert page.column("bilirubin") == ["1.1", "1.2", "", "", "", ""]


def test_a_doubt_goes_with_its_cause(page):
    page.paste([*A, A[2]])
    assert page.calculate() is None
    page.click(".remove", 2)
    assert not page.all("#visits p.doubt")


def test_a_visit_after_now_and_a_slip_in_a_year(page):
    page.paste(A)
    page.fill(landmark="1")
    assert page.calculate() is None
    assert "after 'Now'" in page.beside("year", 2)
    page.click("[data-key]")
    assert page.calculate()
    assert "2 values of Bilirubin" in page.text("#basis")
    page.fill(landmark="")
    page.type("year", "20", 2)
    assert page.calculate() is None
    assert "followed nobody past" in page.beside("year", 2)
    assert len(page.all("[aria-invalid]")) == 1


def test_the_threshold_and_the_horizons_stop_nothing_and_count_from_now(page, plain, risks_of_a):
    page.paste(A)
    page.type("risk", "")
    page.type("ahead", "40", 2)
    assert page.calculate() == pytest.approx(risks_of_a.expected[:2], abs=1e-6)
    assert "not used" in page.beside("ahead", 2)
    page.type("risk", f"{100 * risks_of_a.expected[1]:.2f}%")
    page.calculate()
    assert "Death: in 2 years" in page.text("#threshold")
    assert page.text(".charts").count("Years from now") == 3


def test_a_long_history_is_in_view_and_prints_on_one_sheet(page, driver):
    page.paste([(f"{k / 4}", f"{1 + k / 10:.1f}") for k in range(16)])
    page.calculate()
    assert page.is_in_view("#headline")
    assert len(page.all("#sheet tbody tr")) == 16
    (sheet,) = PdfReader(io.BytesIO(printed(driver))).pages
    assert all(part in sheet.extract_text() for part in ("Name", "Visits used", "3.75"))
    leaving = "const e = new Event('beforeunload', {cancelable: true}); return dispatchEvent(e)"
    assert not driver.execute_script(leaving)
    page.click("#new")
    assert driver.execute_script(leaving)


def test_too_many_rows_are_refused_in_plain_words(page):
    page.paste(A)
    page.paste([(f"{k / 20}", "1.5") for k in range(120)])
    assert page.calculate() is None
    assert "At most 100 visits" in page.text("#pasted")


def in_words(date):
    return f"{date.day} {date:%b %Y}"


@pytest.fixture
def dated_page(driver, dated):
    page = Page(driver, dated[1])
    page.fill(age="52", entered=days_ago(900))
    return page


def test_dates_count_from_today_and_the_total_comes_first(dated_page, dated):
    rows = [(days_ago(900), "1.4", "0.0"), (days_ago(500), "2.1", "0.0")]
    rows.append((f"{days_ago(0)} 09:15", "3.5", "1.0"))
    dated_page.paste([HEADER, *rows])
    shown = dated_page.calculate()
    table = pd.DataFrame(rows, columns=["seen", "bilirubin", "ascites"])
    table = table.assign(id=1, age=52, entered=days_ago(900))
    risks = dated[0].predict(table, landmark="last", ahead=[1, 2, 5])["risk"].to_numpy()
    assert shown == pytest.approx([*(risks[:3] + risks[3:]), *risks], abs=1e-6)
    assert "Risk of death or transplant within 5 years, by" in dated_page.text("#headline")
    assert f"Now is today, {in_words(TODAY)}" in dated_page.text("#basis")
    assert re.search(r"Death or transplant: on \d+ \w+ 20\d\d \(", dated_page.text("#threshold"))
    charts = dated_page.text(".charts")
    assert "Probability of Ascites" in charts
    assert str(TODAY.year + 2) in charts or str(TODAY.year + 3) in charts
    assert "from now\n" not in charts.replace("Risk from now", "")

    dated_page.click(".remove", 2)
    later = dated_page.calculate()
    assert f"Now is today, {in_words(TODAY)}" in dated_page.text("#basis")
    dated_page.fill(landmark=days_ago(500))
    assert dated_page.calculate()[0] < later[0]


@pytest.mark.parametrize(("days", "said"), [(1200, "before follow-up"), (-200, "in the future")])
def test_a_date_from_a_wrong_year(dated_page, days, said):
    dated_page.paste([HEADER, (days_ago(900), "1.4", "0"), (days_ago(days), "2.1", "0")])
    assert dated_page.calculate() is None
    assert said in dated_page.beside("seen", 1)
    assert len(dated_page.all("[aria-invalid]")) == 1


def test_dates_as_people_write_them(dated_page):
    year = TODAY.year - 1
    dated_page.fill(entered=f"03/02/{year % 100}", landmark="Today")
    dated_page.paste([HEADER, (f"03/02/{year % 100}", "1.4", "no")])
    assert dated_page.calculate() is None
    assert f"3 February {year} or 2 March {year}" in dated_page.beside("entered")
    dated_page.type("date_order", "day-first")
    assert dated_page.calculate()
    dated_page.type("date_order", "")
    dated_page.paste([HEADER, (f"15/03/{year % 100}", "1.4", "no")])
    assert dated_page.calculate()
    assert f"on {in_words(dt.date(year, 3, 15))}" in dated_page.text("#basis")


def test_events_and_a_covariate_that_changes(driver, recurrent):
    page = Page(driver, recurrent[1])
    assert not page.all("[name=start]")
    assert "Flare of arthritis" in page.text("#events")
    assert "<b>new" in page.text("#covariates")
    page.fill(dose="2", arm="<b>new", landmark="3")
    page.paste([("1.5", "8")])
    for row in (0, 1):
        page.type("event", "flare", row)
        page.type("time", "1", row)
    assert page.calculate() is None
    assert "same time" in page.beside("time", 1)
    page.type("time", "3.5", 1)
    assert page.calculate() is None
    assert "after 'Now'" in page.beside("time", 1)
    page.type("time", "2", 1)
    rows = {"start": [0, 1, 1.5, 2], "stop": [1, 1.5, 2, 3], "flare": [1, 0, 1, 0]}
    table = pd.DataFrame(rows).assign(id=1, dose=[2, 2, 8, 8], arm="<b>new")
    risks = recurrent[0].predict(None, table, landmark=3, ahead=[0.5, 1, 2])["risk"]
    assert page.calculate() == pytest.approx(risks.tolist(), abs=1e-6)
    assert "Flare of arthritis at 1 (Years); Flare of arthritis at 2" in page.text("#basis")
    assert "expected number" in page.text("#answer")
