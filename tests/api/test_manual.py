"""Every example in the manual runs, page by page, in an empty folder.

`make test-manual` runs them, but for the tutorials, which `make docs` runs.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import jointfit as jf
from manual.examples import TUTORIALS, with_output

ROOT = Path(__file__).parents[2]
HAS_R = shutil.which("Rscript") is not None
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in TUTORIALS], ids=lambda p: p.stem
)
def test_the_examples_run(page):
    text = page.read_text(encoding="utf-8")
    assert len(with_output(text)) > len(text)


def test_a_broken_example_stops_the_build():
    assert "<pre" in with_output("```python\n1 + 1\n```")
    with pytest.raises(AssertionError, match="no.nc"):
        with_output("```sh\njointfit summary no.nc\n```")


@pytest.mark.slow
@pytest.mark.skipif(not HAS_R, reason="needs R, with reticulate and posterior")
def test_the_page_for_r(tmp_path):
    page = (ROOT / "docs" / "in-r.md").read_text(encoding="utf-8")
    checks = """
    stopifnot(is.data.frame(estimates), is.data.frame(risks), is.character(risks$id))
    stopifnot(abs(estimates$mean[estimates$term == "value(bili)"] - 1.35) < 0.05)
    ours <- estimates$mean[estimates$term == "age"]
    stopifnot(abs(mean(extract_variable(draws, "death: age")) - ours) < 1e-10, nchains(draws) == 4)
    stopifnot(all(risks$risk > 0 & risks$risk < 1), file.exists("table.docx"))

    refusal <- function(call) tryCatch(call, error = conditionMessage)
    dated <- data.frame(id = 1:30, start = as.Date("2020-01-01"), dead = c(NA, NA, 3:30 %% 2 == 0))
    dated$end <- dated$start + 10 * dated$id
    dated$stage <- c(1L, 2L, NA, rep(1:3, 9))
    survival <- function(formula, ...) jf$JointModel(
      events = list(death = jf$Event(formula)), incomplete = "drop", ...
    )
    by_date <- survival("Surv(end, dead) ~ 1", dates = list(origin = "start", unit = "days"))
    audit <- by_date$audit(as_file(dated))
    stopifnot(py_get_item(audit, "death")$events == 14)
    plain <- transform(dated, end = 10 * id, status = as.integer(dead), start = NULL)
    stopifnot(grepl("is logical", refusal(survival("Surv(end, dead) ~ 1")$audit(plain))))
    audit <- survival("Surv(end, status) ~ factor(stage)")$audit(plain)
    stopifnot(py_get_item(audit, "death")$events == 14, !grepl("2147483648", py_str(audit)))
    made <- py_run_string("import pandas as pd\\ndef table(): return pd.DataFrame({
      'id': ['007', None], 'x': [0.1 + 0.2, None], 'ok': [True, False],
      'day': pd.to_datetime([None, '2020-01-31'])})")
    back <- made$table()
    stopifnot(identical(back$id, c("007", NA)), identical(back$x, c(0.1 + 0.2, NaN)))
    stopifnot(identical(back$ok, c(TRUE, FALSE)), identical(back$day, as.Date(c(NA, "2020-01-31"))))
    """
    script = "".join(re.findall(r"^```r\n(.*?)^```", page, re.MULTILINE | re.DOTALL)) + checks
    (tmp_path / "page.R").write_text(script, encoding="utf-8")
    environment = os.environ | {
        "RETICULATE_PYTHON": os.environ.get("RETICULATE_PYTHON", sys.executable)
    }
    subprocess.run(["Rscript", "page.R"], cwd=tmp_path, env=environment, check=True)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: jointfit\.(\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(jf.__all__) <= {part for path in listed for part in path.split(".")}


def test_one_version_everywhere():
    current = version("jointfit")
    assert f"\nversion: {current}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {current}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
