"""Each kind of fitted model on a desktop, on a phone and on paper. SCREENS names a folder to keep
the pictures in, so that they can be looked at."""

import io
import os
from pathlib import Path

import pandas as pd
import pytest
from browsers import browser, printed, save_whole_page
from calculators import A, Page, dated_description, dated_tables, days_ago, exported
from pypdf import PdfReader
from support import MODELS

import jointfit as jf
from benchmarks.serving import served
from jointfit.cli.fitting import DEMO

pytestmark = pytest.mark.slow
PBC = {"treated": "1", "age": "52"}
OAK = {"sld": "Tumour size (mm)", "year": "Years", "atezolizumab": "Atezolizumab", "ecog": "ECOG"}
OAK |= {"early_death": "Death before progression", "late_death": "Death after progression"}
CGD = {"day": "Days", "interferon": "Interferon", "centre": "Hospital"}


def stored(name, study, labels):
    model = jf.JointModel.from_toml(MODELS / f"{name}.toml")
    return model.update(labels=labels), getattr(jf.datasets, study)()


CASES = {
    "one_marker": (lambda: (jf.JointModel.from_dict(DEMO), jf.datasets.pbc()), PBC, A),
    "dates": (
        lambda: (dated_description(), dated_tables()),
        {"age": "52", "entered": days_ago(900)},
        [
            ("Date", "Bilirubin", "Ascites"),
            (days_ago(900), "1.4", "0"),
            (days_ago(500), "2.1", "0"),
            (days_ago(40), "3.5", "1"),
        ],
    ),
    "competing": (
        lambda: stored("pbc_competing", "pbc", DEMO["labels"]),
        PBC,
        [("Year", "Bili", "Note"), *((*row, "Well") for row in A)],
    ),
    "states": (
        lambda: stored("oak_states", "oak", OAK),
        {"atezolizumab": "1"},
        [("0", "61.5"), ("0.12", "48"), ("0.25", "40.5")],
    ),
    "counts": (
        lambda: stored("cgd_frailties", "cgd", CGD),
        {"interferon": "0", "landmark": "120"},
        [],
    ),
    "tumour": (
        lambda: stored("oak_growth", "oak", OAK),
        {"atezolizumab": "0", "ecog": "1"},
        [("0", "40"), ("0.12", "62"), ("0.25", "110")],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_fits_a_phone_and_one_sheet(case, tmp_path):
    described, covariates, rows = CASES[case]
    model, tables = described()
    tables = tables if isinstance(tables, tuple) else (tables,)
    path = exported(model.fit(*tables, seed=1, progress=False), tmp_path)
    folder = Path(os.environ.get("SCREENS", tmp_path))
    with served(path) as (address, _), browser("chromium") as driver:
        page = Page(driver, address)
        page.fill(**covariates)
        if rows:
            page.paste(rows)
        else:
            page.type("event", "infection")
            page.type("time", "45")
        assert page.calculate()
        (folder / f"{case}.pdf").write_bytes(pdf := printed(driver))
        assert len(PdfReader(io.BytesIO(pdf)).pages) == 1
        for width in (1280, 360):
            save_whole_page(driver, width, folder / f"{case}_{width}.png")
            assert driver.execute_script("return document.documentElement.scrollWidth") <= width
        assert driver.get_log("browser") == []
        if case in ("competing", "states"):
            assert "When the risk from now reaches 50%" in page.text("#answer")
            assert page.text("#headline h2").startswith(("Risk of death or", "Risk of death, by"))
        if case == "counts":
            assert "leaves out the spread between them" in page.text("#basis")
        if case == "tumour":
            assert page.all(".cut")
            assert "goes beyond the chart" in page.text(".charts")


def test_the_demos_risk_rises_with_bilirubin():
    fit = jf.JointModel.from_dict(DEMO).fit(*jf.datasets.pbc(), seed=1, progress=False)
    steady = pd.DataFrame({"bilirubin": [0.3, 0.6, 1.5, 4, 10]}).reset_index(names="id")
    visits = steady.merge(pd.DataFrame({"year": [0, 1, 2]}), how="cross").assign(treated=1, age=52)
    assert fit.predict(visits, landmark=2, ahead=5)["risk"].diff().iloc[1:].gt(0).all()
