"""Every example in the manual runs, page by page, in an empty folder."""

import re
import shlex
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

import jointfit as jf
from jointfit.cli.main import run

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(python|toml|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "toml":
            assert tomllib.loads(text)
            if named := re.match(r"# (\S+\.toml)\n", text):
                Path(named[1]).write_text(text, encoding="utf-8")
        else:
            for line in re.findall(r"^jointfit (.*)", text, re.MULTILINE):
                assert run(shlex.split(line)) == 0, line
    if page.stem == "tutorial":  # the figures that its text quotes
        assert names["fit"].audit["bili"]["measurements used"] == 1945
        estimates = names["fit"].estimate("`value(bili)`")
        assert estimates["mean"].item() == pytest.approx(1.35, abs=0.025)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: jointfit\.(\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(jf.__all__) <= {part for path in listed for part in path.split(".")}


def test_one_version_everywhere():
    current = version("jointfit")
    assert f"\nversion: {current}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {current}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
