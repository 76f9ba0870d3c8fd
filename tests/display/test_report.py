"""The report, in a real browser."""

import re

import numpy as np
import pytest
from browsers import browser, emulate
from support import cohort, fitted, model_of, simulated

import jointfit as jf
from jointfit.cli.main import run

LEVEL = "<script>alert(1)</script>$\\"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    visits, subjects = cohort(150, 20, lambda t, m, s: -3.5 + m)
    subjects["arm"] = np.where(subjects["treated"], LEVEL, "0 mg")
    fitted(model_of("arm + value(m)", baseline="exponential"), (visits, subjects)).save(
        folder / "fit.nc"
    )
    assert (
        run(
            [
                "report",
                str(folder / "fit.nc"),
                "--out",
                str(folder / "r.html"),
                "--by",
                "arm",
                "--patients",
            ]
        )
        == 0
    )
    return folder / "r.html"


def test_it_has_every_part(report):
    page = report.read_text("utf-8")
    for part in (
        "measurements used",
        "m(t) = β0 + β1 · t + b0 + b1 · t",
        "half_normal(",
        "doubled quadrature",
        "Hazard ratio of death against y, current value",
        "<dt>seed</dt><dd>1</dd>",
        "<dt>jax</dt>",
        "<h2>Subjects</h2>",
    ):
        assert part in page
    assert "<script" not in page


def test_it_is_the_same_from_one_thread(report, monkeypatch):
    monkeypatch.setenv("JOINTFIT_THREADS", "1")
    again = report.with_name("again.html")
    jf.load(report.with_name("fit.nc")).report(again, by="arm", patients=True)
    assert again.read_bytes() == report.read_bytes()


def test_in_a_browser_at_phone_width(report):
    with browser("chromium") as driver:
        emulate(driver, 360, 740)
        driver.get(report.as_uri())
        assert f"arm[{LEVEL}]" in driver.execute_script("return document.body.innerText")
        assert driver.execute_script("return document.documentElement.scrollWidth") <= 360
        assert driver.execute_script("return [...document.images].every(i => i.naturalWidth > 0)")
        assert driver.execute_script("return performance.getEntriesByType('resource')") == []
        assert driver.get_log("browser") == []


@pytest.mark.parametrize(("window", "least"), [(1280, 10.5), (360, 10)])
def test_labels_in_its_figures_are_legible(report, window, least):
    """A label has 10 points, and a figure is saved with 130 dots to the inch."""
    with browser("chromium") as driver:
        emulate(driver, window, 740)
        driver.get(report.as_uri())
        shares = driver.execute_script(
            "return [...document.images].map(i => i.width / i.naturalWidth)"
        )
    assert round(min(shares) * 130 * 10 / 72, 1) >= least


def test_a_total_effect_stands_beside_a_direct_one_of_the_other_sign(tmp_path):
    model = model_of("treated + value(m)", "y ~ t + treated + (1 | id)", "exponential")
    marker = {"Intercept": 0, "t": 0.1, "treated": 2, "sigma": 0.3, "sd(Intercept)": 0.8}
    truth = {"m": marker, "death": {"Intercept": -3, "treated": -0.8, "value(m)": 1}}
    fit = fitted(model, simulated(model, truth, 300))
    fit.report(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    row = re.search(r"<td>treated: 1 against 0.*?</tr>", page, re.S)
    time, difference, lower, *_ = map(float, re.findall(r">(-?[\d.]+)<", row[0]))
    assert lower > 0
    assert fit.hazard_ratios().set_index("term").loc["treated", "hazard_ratio"] < 1
    arms = fit.population_survival(time, {"a": {"treated": 0}, "b": {"treated": 1}})
    own = arms.query("scenario == 'b - a' and quantity == 'incidence'")
    assert difference == pytest.approx(own["estimate"].item(), abs=0.002)
