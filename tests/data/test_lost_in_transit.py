"""Tables that came through R, through our own CSV, or through a copy that stopped early."""

import sys
import types

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from support import model_of, small_study

import jointfit as jf
from jointfit.cli.main import run
from jointfit.cli.output import as_csv
from jointfit.data.assemble import assemble

R_NA = -(2**31)


@pytest.mark.parametrize("kind", ["int32", "int64", "float64", "object", "category", "csv"])
@pytest.mark.parametrize("column", ["died", "stage"])
def test_rs_integer_na_is_missing(column, kind, tmp_path):
    visits, subjects = small_study()
    subjects["stage"] = subjects["id"] % 3 + 1
    subjects.loc[[2, 3], column] = R_NA
    if kind == "csv":
        subjects.to_csv(table := tmp_path / "subjects.csv", index=False)
    else:
        table = subjects.astype({column: kind})
    model = model_of("factor(stage) + value(m)", surv="end, died != 0")
    with pytest.raises(jf.InputError, match=rf"'{column}' is missing for 2 subject\(s\): 3, 4"):
        model.audit(visits, table)


def test_rs_integer_na_is_no_measurement_and_no_id():
    visits, subjects = small_study()
    visits["y"] = (10 * visits["y"]).round().astype("int32").mask(visits.index < 3, R_NA)
    assert len(assemble(model_of(), visits, subjects)[0].markers["m"].visits.time) == 197
    with pytest.raises(jf.InputError, match="'id' is empty"):
        model_of().audit(visits.assign(id=visits["id"].mask(visits.index == 9, R_NA)), subjects)


def test_a_logical_column_from_reticulate_is_refused(monkeypatch):
    visits, subjects = small_study()
    subjects["unused"] = True
    logical = subjects.astype({"died": bool})
    model_of().audit(visits, logical)
    monkeypatch.setitem(sys.modules, "rpycall", types.ModuleType("rpycall"))
    with pytest.raises(jf.InputError, match=r"'died' .* as\.integer"):
        model_of().audit(visits, logical)
    for table in (subjects, subjects.astype({"died": "boolean"})):
        model_of().audit(visits, table)


def test_a_simulated_study_with_signs_in_its_levels_reads_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.toml").write_text(
        "[events.death]\nbaseline = 'exponential'\nformula = \"Surv(end, died) ~ I(er == '+ve')\""
    )
    (tmp_path / "p.toml").write_text("[death]\nIntercept = -1\n\"I(er == '+ve')\" = 0.5")
    pd.DataFrame({"er": ["+ve", "-ve"] * 30}).to_csv("people.csv", index=False)
    options = "--parameters p.toml --subjects people.csv --follow-up 3 --seed 1"
    assert run(f"simulate m.toml {options} --out-subjects s.csv".split()) == 0
    assert set(pd.read_csv("s.csv")["er"]) == {"'+ve", "'-ve"}  # text, to a spreadsheet
    study = assemble(jf.JointModel.from_toml("m.toml"), None, "s.csv")[0]
    assert study.covariates.fixed["er"].tolist() == ["+ve", "-ve"] * 30


def test_any_text_comes_back_from_our_csv(tmp_path):
    levels = ["+ve", "'+ve", "=1+1", "a;-b", "@x", "'tis", "d'-or", "-1+2", "'-5", "-"]
    subjects = small_study()[1].assign(**{"+arm": levels * 4})
    (path := tmp_path / "s.csv").write_text(as_csv(subjects), "utf-8")
    model = jf.JointModel(events={"death": jf.Event("Surv(end, died) ~ factor(`+arm`)")})
    study = assemble(model.update(confirmed=["misspelt_level"]), None, path)[0]
    assert study.covariates.fixed["+arm"].tolist() == levels * 4


def test_a_text_file_that_has_lost_only_its_last_few_subjects(tmp_path):
    visits, subjects = small_study(200)
    subjects.loc[197:, "end"] = 8
    lines = visits.to_csv(index=False).splitlines(keepends=True)
    (path := tmp_path / "v.csv").write_text("".join(lines[:-12]))
    with pytest.raises(jf.InputError, match=r"last 2 subjects .*\(subjects 199, 200\).* cut short"):
        model_of().audit(path, subjects)
    subjects.loc[198:, "end"] = 0.1  # who are too recent to have a result
    assert model_of().audit(path, subjects)["m"]["subjects with none"] == 2


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_cut_at_a_records_end(version, tmp_path):
    subjects = small_study(200)[1].assign(arm="seven c")  # rows of 39 bytes
    pyreadstat.write_xport(subjects, path := tmp_path / "s.xpt", file_format_version=version)
    model, whole = jf.JointModel(events={"d": jf.Event("Surv(end, died) ~ x")}), path.read_bytes()
    np.testing.assert_allclose(assemble(model, None, path)[0].records.exit, subjects["end"])
    for records in range(1, 20):
        path.write_bytes(whole[: -80 * records])
        with pytest.raises(jf.InputError, match="cut short"):
            model.audit(subjects=path)
