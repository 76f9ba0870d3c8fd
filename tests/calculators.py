"""Models for the calculator's tests, and its page as a clinician would use it."""

import datetime as dt
from contextlib import suppress

import numpy as np
import pandas as pd
from selenium.common import NoAlertPresentException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait
from starlette.testclient import TestClient
from support import at_parameters, pbc_model, pbc_parameters

import jointfit as jf
from jointfit.serve.app import build

LABELS = {"bilirubin": "Bilirubin (mg/dL)", "year": "Years since entry", "age": "Age at entry"}
A = [("0", "1.4"), ("1", "2.1"), ("2", "3.5")]  # a patient's years and bilirubin
TODAY = dt.date.today()


def days_ago(days):
    return (TODAY - dt.timedelta(days)).isoformat()


def plain_model():
    model = pbc_model("value(bili)").update(labels=LABELS)
    return at_parameters(model, jf.datasets.pbc(), pbc_parameters("value(bili)", 1.35, 1.1))


def dated_tables():
    visits, subjects = jf.datasets.pbc()
    start = pd.Timestamp("1980-03-01")

    def dates(years):
        return start + pd.to_timedelta((years * 365.25).round(), "D")

    subjects = subjects.assign(end=dates(subjects["years"]), entered=start)
    return visits.assign(seen=dates(visits["year"])), subjects


def dated_description():
    """With two ways for follow-up to end, and a binary marker."""
    events = {
        name: jf.Event(f"Surv(end, status == '{status}') ~ age + value(bili)", "weibull")
        for name, status in (("death", "dead"), ("transplant", "transplant"))
    }
    markers = {
        "bili": jf.Marker("log(bilirubin) ~ seen + (seen | id)"),
        "ascites": jf.Marker("ascites ~ seen + (1 | id)", family="bernoulli"),
    }
    labels = LABELS | {"seen": "Date of visit", "entered": "Date of entry", "ascites": "Ascites"}
    dates = {"origin": "entered", "unit": "years"}
    return jf.JointModel(markers, events, "seen", dates=dates, labels=labels, correlated=False)


def dated_model():
    line = pbc_parameters("value(bili)", 1.35, 1.1)["bili"]
    hazard = {"Intercept": -7.9, "age": 0.062, "value(bili)": 1.35, "shape": 1.1}
    truth = {
        "bili": {term.replace("year", "seen"): value for term, value in line.items()},
        "ascites": {"Intercept": -4, "seen": 0.3, "sd(Intercept)": 2.5},
        "death": hazard,
        "transplant": hazard | {"Intercept": -4.5, "age": 0},
    }
    return at_parameters(dated_description(), dated_tables(), truth)


def recurrent_model():
    """Start-stop rows, with a dose that changes and a level that looks like markup."""
    model = jf.JointModel(
        {},
        {
            "flare": jf.Event(
                "Surv(start, stop, flare) ~ dose + arm + (1 | id)", "exponential", recurrent=True
            )
        },
        "t",
        labels={"flare": "Flare of arthritis", "t": "Years"},
    )
    rng = np.random.default_rng(0)
    edges = np.column_stack([np.zeros(60), np.sort(rng.uniform(0, 6, (60, 3)))])
    rows = {"id": np.arange(60).repeat(3), "start": edges[:, :-1].ravel()}
    rows |= {"stop": edges[:, 1:].ravel(), "dose": rng.uniform(0, 10, 180).round(1)}
    rows |= {"flare": np.tile([1, 1, 0], 60) * (rng.uniform(size=180) < 0.7)}
    table = pd.DataFrame(rows).assign(arm=np.tile(["<b>new", "old"], 30).repeat(3))
    truth = {"Intercept": -1, "dose": -0.1, "arm[old]": 0.3, "sd(Intercept)": 0.7}
    return at_parameters(model, (table, None), {"flare": truth})


def exported(model, folder):
    model.export(path := folder / "model.nc")
    return path


def client_of(path):
    return TestClient(build(path), "http://127.0.0.1:8000", follow_redirects=False)


class Page:
    def __init__(self, driver, address=None):
        self.driver = driver
        if address:
            self.go(address)
        self.wait_for("#question input")

    def go(self, address):
        self.driver.get(address)
        with suppress(NoAlertPresentException):
            self.driver.switch_to.alert.accept()

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def wait_for(self, selector):
        return WebDriverWait(self.driver, 120, 0.05).until(lambda _: self.all(selector))[0]

    def text(self, selector):
        return "\n".join(element.text for element in self.all(selector))

    def _reached(self, element):
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        return element

    def click(self, selector, position=0):
        self._reached(self.all(selector)[position]).click()

    def cell(self, name, row=0, part="form"):
        return self.all(f"{part} [name='{name}']")[row]

    def type(self, name, text, row=0, part="form"):
        cell = self._reached(self.cell(name, row, part))
        if cell.tag_name == "select":
            Select(cell).select_by_value(text)
        else:
            cell.send_keys(Keys.CONTROL, "a")
            cell.send_keys(text or Keys.DELETE)

    def fill(self, **cells):
        for name, text in cells.items():
            self.type(name, text, part="#covariates" if name != "landmark" else "#question")

    def column(self, name):
        return [cell.get_property("value") for cell in self.all(f"#visits [name='{name}']")][:-1]

    def paste(self, rows, row=0, column=0):
        """Through the browser's own clipboard."""
        text = rows if isinstance(rows, str) else "".join("\t".join(r) + "\n" for r in rows)
        source = self.driver.execute_script(
            "const box = document.body.appendChild(document.createElement('textarea'));"
            "box.value = arguments[0]; box.select(); box.focus();"
            "document.querySelector('#pasted').append(document.createElement('hr')); return box;",
            text,
        )
        self._press("c")
        self.driver.execute_script("arguments[0].remove()", source)
        self.click(f"#visits .rows tbody:nth-of-type({row + 1}) [name]", column)
        self._press("v")
        self.wait_for("#pasted:not(:has(hr)), #pasted .failure")

    def _press(self, letter):
        keys = ActionChains(self.driver)
        keys.key_down(Keys.CONTROL).send_keys(letter).key_up(Keys.CONTROL).perform()

    def calculate(self):
        """The risks on the page, or None if it asks for something first."""
        self.click("button[type=submit]")
        self.wait_for("#answer[data-done], #message:not(:empty)")
        risks = [float(cell.get_attribute("data-risk")) for cell in self.all("[data-risk]")]
        return None if self.text("#message") else risks

    def beside(self, name, row=0, part="form"):
        """The messages of one cell."""
        return self.text("#" + self.cell(name, row, part).get_attribute("aria-describedby"))

    def is_in_view(self, selector):
        return self.driver.execute_script(
            "const box = arguments[0].getBoundingClientRect();"
            "return box.top >= 0 && box.bottom <= innerHeight",
            self.all(selector)[0],
        )
