"""Tables and figures for a paper. They are made from known parameters."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from docx import Document
from support import MARKER_TRUTH, at_parameters, cohort, model_of

import jointfit as jf

LEVEL = "a_b & <c> | 5% β"
LABELS = {"y": "Bilirubin (mg/dL)", "age": "Age", "t": "Years", "death": "Death"}


@pytest.fixture(scope="module")
def tables():
    visits, subjects = cohort(80, 1, lambda t, m, s: -3.5 + m)
    return visits.assign(y=np.exp(visits["y"])), subjects.assign(
        arm=np.where(subjects["treated"], LEVEL, "A")
    )


def known(tables, terms):
    hazard = " + ".join(term.partition("[")[0] for term in terms)
    model = model_of(hazard, "log(y) ~ t + (t | id)", "exponential", labels=LABELS)
    return at_parameters(model, tables, {"m": MARKER_TRUTH, "death": {"Intercept": -6} | terms})


@pytest.fixture(scope="module")
def fit(tables):
    return known(tables, {"age": 0.05, f"arm[{LEVEL}]": -0.5, "value(m)": 1})


@pytest.fixture(scope="module")
def table(fit, tables):
    return jf.table(crude=known(tables, {"age": 0.03}), adjusted=fit, per={"age": 10})


def test_models_stand_side_by_side(table, fit, tables):
    cells = table.frame.set_index("Term")
    assert cells.index[0] == "Death: HR (95% CrI)"
    assert cells.loc["Age, per 10"].tolist() == ["1.35 (1.35 to 1.35)", "1.65 (1.65 to 1.65)"]
    assert cells.loc["log(Bilirubin (mg/dL)), current value"].tolist() == [
        "",
        "2.72 (2.72 to 2.72)",
    ]
    assert "SD of Years" in cells.index
    rows = jf.table(fit, per="sd").frame.set_index("Term")["Estimate"]
    sd = tables[1]["age"].std(ddof=0)
    assert rows[f"Age, per SD ({sd:.3g})"].startswith(f"{np.exp(0.05 * sd):.2f}")
    assert rows[f"arm: {LEVEL} (vs A)"].startswith("0.61")
    with pytest.raises(jf.InputError, match="Did you mean 'age'"):
        jf.table(fit, per={"ages": 10})


def test_per_sd_an_interaction_fits_its_main_effects(tables):
    visits, subjects = tables
    terms = {"age": 0.05, "coded": 0.3, "age:coded": 0.01}
    fit = known((visits, subjects.assign(coded=1 + subjects["treated"])), terms)
    rows, sd = (
        jf.table(fit, per="sd").frame.set_index("Term")["Estimate"],
        subjects["age"].std(ddof=0),
    )
    assert rows["coded"].startswith("1.35")
    assert rows[f"Age × coded, per SD ({sd:.3g})"].startswith(f"{np.exp(0.01 * sd):.2f}")


def test_a_patients_later_visits_stay_in_the_picture(fit):
    visits = pd.DataFrame(
        {"id": 1, "t": [0, 0.2, 0.4, 2], "y": [1, 1, 1, 9], "age": 50, "arm": "A"}
    )
    axes = fit.plot.patient(visits, landmark=[0.5, 2], horizon=2.2).axes
    assert axes[0].get_ylim() == axes[2].get_ylim()
    assert axes[2].get_ylim()[1] > 9


def test_a_level_stays_text(table, tmp_path):
    from markdown import markdown

    table.save(tmp_path / "t.docx")
    assert f"arm: {LEVEL} (vs A)" in [
        row.cells[0].text for row in Document(tmp_path / "t.docx").tables[0].rows
    ]
    assert f"arm: {LEVEL} (vs A)" in [
        td.text for td in BeautifulSoup(table.to_html(), "html.parser")("td")
    ]
    assert r"a\_b \& \<c\> \| 5%" in table.to_markdown()
    assert "<c>" not in markdown(table.to_markdown().replace("\\<", "&lt;"), extensions=["tables"])


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ("soffice", "pdflatex", "pdftotext"))),
    reason="needs LibreOffice and LaTeX",
)
def test_word_opens_and_latex_compiles(table, tmp_path):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    table.save(tmp_path / "word.docx")
    run(
        "soffice",
        f"-env:UserInstallation={tmp_path.as_uri()}",
        "--headless",
        "--convert-to",
        "pdf",
        "word.docx",
    )
    assert LEVEL in " ".join(run("pdftotext", "word.pdf", "-").split())
    table.save(tmp_path / "table.tex")
    page = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(page)
    run("pdflatex", "-halt-on-error", "paper.tex")
    assert "b & <c> | 5% β" in run("pdftotext", "paper.pdf", "-")


def test_curves_start_at_the_origin_and_a_difference_stands_apart(fit):
    young, old = ({"age": age, "arm": "A"} for age in (50, 70))
    figure = fit.plot.population(fit.population_survival([2, 4, 6], {"young": young, "old": old}))
    curves, difference = figure.axes[:2]
    assert [tuple(line.get_xydata()[0]) for line in curves.lines] == [(0, 1), (0, 1)]
    assert [line.get_label() for line in difference.lines][:1] == ["old - young"]
    figure.canvas.draw()
    assert curves.get_legend().get_window_extent().y1 < curves.get_window_extent().y0
    (axes,) = fit.plot.population(fit.population_trajectory(scenarios={"young": young})).axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Years", "Bilirubin (mg/dL)")
    assert axes.lines[0].get_xydata()[0] == pytest.approx([0, np.exp(0.5)])


def test_a_forest_plot_has_a_tick_at_one(fit, tables):
    for own in (fit, known(tables, {"age": 0.05})):
        (axes,) = own.plot.forest().axes
        assert np.isclose(axes.get_xticks(), 1).any()


def test_exploring_draws_few_subjects_and_counts_all(fit):
    visits, subjects = cohort(1500, 1, lambda t, m, s: -3.5 + m)
    figure = model_of("value(m)").explore(visits, subjects, by="treated")
    texts = [text.get_text() for axes in figure.axes for text in axes.texts]
    assert texts.count("750") == 2
    assert str((subjects.query("treated == 1")["end"] >= 4).sum()) in texts
    assert max(len(line.get_xdata()) for axes in figure.axes for line in axes.lines) < 1000
