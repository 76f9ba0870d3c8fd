"""The calculator in a real browser, against `jointfit predict`."""

import io
import os
import re
import signal

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from support import BROWSER, MODELS

import jointfit as jf
from benchmarks.serving import served
from jointfit.cli.main import run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="needs Chromium")]
LEVEL = "<script>"
PBC = "year\tbilirubin\n0\t1,4\n0,5\t2,1\n1,25\t3,x\n", "3,4", {"treated": "1", "age": "52.5"}
OAK = "0\t61,5\n0,12\t48\n0,25\t4O,5\n", "40,5", {"atezolizumab": "1", "ecog": "0"}


def exported(case, folder):
    model = jf.JointModel.from_toml(MODELS / f"{case}.toml")
    visits, subjects = getattr(jf.datasets, case[:3])()
    labels = {"bilirubin": "Bilirubin (mg/dL)", "sld": "Tumour size (mm)", "year": "Years"}
    if case == "pbc_value":
        subjects["sex"] = subjects["sex"].where(subjects["sex"] == "female", LEVEL)
        model = model.update(events={"death": f"{model.events['death'].formula} + sex"})
    model.update(labels=labels).fit(visits, subjects, seed=1, progress=False).export(
        folder / "model.nc"
    )
    return folder / "model.nc"


@pytest.mark.parametrize("case", ["pbc_value", "pbc_competing", "oak_states", "oak_growth"])
def test_a_patient_is_typed_pasted_and_mended(case, tmp_path, capsys):
    (pasted, mended, covariates), path = (
        PBC if case.startswith("pbc") else OAK,
        exported(case, tmp_path),
    )
    covariates, noise, requests = covariates | {"sex": LEVEL}, [], []
    with served(path) as (address, process), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: noise.append(str(what)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        page.wait_for_selector("#covariates [name]")
        for control in page.locator("#covariates [name]").all():  # by keyboard alone
            page.keyboard.press("Tab")
            page.keyboard.type(covariates[control.get_attribute("name")])
        page.keyboard.press("Tab")
        page.evaluate("text => navigator.clipboard.writeText(text)", pasted)
        page.keyboard.press("Control+V")
        page.keyboard.press("Enter")
        slip = page.wait_for_selector("#visits [aria-invalid=true]")
        assert "one number" in slip.evaluate("input => input.parentElement.innerText")
        assert slip.input_value() == pasted.split()[-1]
        screens = os.environ.get("SCREENS", tmp_path)
        page.screenshot(path=f"{screens}/{case}_slip.png")
        page.keyboard.press("Control+A")
        page.keyboard.type(mended)
        if case == "oak_states":
            page.select_option("#events select", index=1)
            page.locator("#events input").first.fill("0,25")
        page.keyboard.press("Enter")
        page.wait_for_selector("#answer[data-done]", timeout=60_000)
        shown = [float(own.get_attribute("data-risk")) for own in page.locator("[data-risk]").all()]
        assert f"{100 * shown[-1]:.1f}%" in page.inner_text("#answer")
        assert page.locator("#answer svg").count() == 3
        assert ("each state" in page.inner_text("#answer")) == (case == "oak_states")
        assert ("Progression: no risk" in page.inner_text("#answer")) == (case == "oak_states")
        assert (LEVEL in page.inner_text("form")) == (case == "pbc_value")
        aheads = [own.input_value() for own in page.locator("[name=ahead]").all()]
        page.screenshot(path=f"{screens}/{case}.png", full_page=True)
        assert len(re.findall(rb"/Type /Page\b", page.pdf(path=f"{screens}/{case}.pdf"))) == 1
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.screenshot(path=f"{screens}/{case}_phone.png", full_page=True)
        page.locator("#visits input").nth(1).press("1")
        assert page.inner_text("#answer") == ""
        browser.close()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""  # so no value was logged
    assert noise == []
    assert all(url.startswith((address, "data:")) for url in requests)

    cells = [*pasted.split()[-6:-1], mended]
    times, values = ([float(cell.replace(",", ".")) for cell in cells[k::2]] for k in (0, 1))
    pd.DataFrame({"id": 1, "year": times, "bilirubin": values, "sld": values}).to_csv(
        tmp_path / "v.csv"
    )
    past = {"progression_years": 0.25, "progressed": 1, "years": 0.3, "died": 0}
    pd.DataFrame([{"id": 1} | covariates | (past if case == "oak_states" else {})]).to_csv(
        tmp_path / "s.csv"
    )
    tables = [
        "--visits",
        tmp_path / "v.csv",
        "--subjects",
        tmp_path / "s.csv",
        "--landmark",
        "last",
    ]
    capsys.readouterr()
    assert (
        run(list(map(str, ["predict", path, *tables, "--ahead", *aheads, "--format", "csv"]))) == 0
    )
    risks = pd.read_csv(io.StringIO(capsys.readouterr().out))["risk"]
    assert shown == pytest.approx(risks[risks > 0].tolist(), abs=1e-6)
