"""The report, in a real browser."""

import re

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import BROWSER, cohort, fitted, model_of, simulated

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


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH, or in CHROMIUM")
def test_in_a_browser_at_phone_width(report):
    noise, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: noise.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert f"arm[{LEVEL}]" in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        browser.close()
    assert noise == []
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]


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
