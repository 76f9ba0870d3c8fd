"""One study gives the same design arrays from every format, however it is saved."""

import gzip
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from support import Likelihood

import jointfit as jf
from jointfit.cli.main import run
from jointfit.data.assemble import assemble
from jointfit.data.codes import with_labels, without_missing_codes
from jointfit.data.wanted import Use
from jointfit.density.build import build_target

SAVED = Path(__file__).parent / "formats"
DATES = {"origin": "entered", "unit": "years"}
LABELS = {"status": {0: "alive", 1: "dead"}, "arm": {1: "drug", 2: "placebo", 3: "surgery"}}


def model_of(hazard="arm + age + value(m)", status="status == 'dead'", **options):
    marker = jf.Marker(options.pop("marker", "log(y) ~ seen + (seen | id)"))
    event = jf.Event(f"Surv(left, {status}) ~ {hazard}", "weibull")
    return jf.JointModel({"m": marker}, {"death": event}, "seen", **{"dates": DATES} | options)


@pytest.fixture
def tables():
    return (
        pd.read_csv(SAVED / "visits.csv", dtype={"id": str}, parse_dates=["seen"]),
        pd.read_csv(SAVED / "subjects.csv", dtype={"id": str}, parse_dates=["entered", "left"]),
    )


def arrays(visits, subjects, model=None):
    case = Likelihood(model or model_of(), visits, subjects)
    numbers = jax.tree.leaves(build_target(case.layout, case.pilot, case.rule))
    return [case.study.ids, case.names, *numbers]


def coded(table):
    codes = {name: {text: code for code, text in own.items()} for name, own in LABELS.items()}
    return table.assign(**{name: table[name].map(codes[name]) for name in codes if name in table})


def labelled(write):
    def save(table, path, **more):
        labels = {name: own for name, own in LABELS.items() if name in table}
        write(coded(table), path, **{"variable_value_labels": labels} | more)

    return save


def with_title(table, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Nothing here is data"]}).to_excel(book, sheet_name="Notes")
        table.rename(columns=str.upper).to_excel(book, startrow=3, startcol=1, index=False)
        book.sheets["Sheet1"]["A1"] = "The study, as exported"


def as_text(encoding="utf-8", before="", **options):
    return lambda t, path: path.write_bytes((before + t.to_csv(**options)).encode(encoding))


WRITERS = {
    "a.csv": as_text(index=False),
    "a.tsv.gz": lambda t, path: t.to_csv(path, sep="\t", index=False),
    "german.csv": as_text("cp1252", "Étude\n\n", sep=";", decimal=",", date_format="%d.%m.%Y"),
    "american.txt": as_text("utf-16", sep="\t", date_format="%m/%d/%y", lineterminator="\r\n"),
    "from_sas.csv": as_text("utf-8-sig", date_format="%d%b%Y", na_rep=".", lineterminator="\r"),
    "a.xlsx": with_title,
    "a.parquet": lambda t, path: t.set_index("id").to_parquet(path),
    "a.sav": labelled(pyreadstat.write_sav),
    "a.zsav": lambda t, path: labelled(pyreadstat.write_sav)(t, path, compress=True),
    "a.DTA": labelled(pyreadstat.write_dta),
    "a.xpt": pyreadstat.write_xport,
    "a.por": lambda t, path: pyreadstat.write_por(t.rename(columns=str.upper), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_gives_the_same_design(name, tables, tmp_path):
    paths = [tmp_path / f"{kind}_{name}" for kind in "vs"]
    for table, path in zip(tables, paths, strict=True):
        WRITERS[name](table, path)
    found, expected = arrays(*paths), arrays(*tables)
    np.testing.assert_equal(found[:2], expected[:2])
    for a, b in zip(found[2:], expected[2:], strict=True):  # .por keeps numbers in base 30
        np.testing.assert_allclose(a, b, rtol=1e-10 if name == "a.por" else 0)


@pytest.mark.parametrize("ending", [".rds", "_labelled.rds", ".sas7bdat", ".xls"])
def test_files_from_other_programs(ending, tables):
    found = arrays(SAVED / f"visits{ending}", SAVED / f"subjects{ending}")
    np.testing.assert_equal(found, arrays(*tables))


def test_polars_and_arrow_tables(tables):
    np.testing.assert_equal(arrays(*map(pa.table, tables)), arrays(*tables))
    visits, subjects = map(pl.from_pandas, tables)
    shuffled = subjects.reverse().with_columns(pl.col("arm").cast(pl.Categorical))
    np.testing.assert_equal(arrays(visits, shuffled), arrays(*tables))
    ranked = subjects.with_columns(pl.col("arm").cast(pl.Enum(["surgery", "drug", "placebo"])))
    assert arrays(visits, ranked)[1][3:5] == ["death:arm[drug]", "death:arm[placebo]"]


def test_long_ids_stay_exact_beside_an_empty_row(tables):
    def large(table):
        numbered = pl.from_pandas(table).with_columns(pl.col("id").rank("dense").cast(int) + 2**60)
        return pl.concat([numbered, numbered.clear(1)])

    assert len(assemble(model_of(), *map(large, tables))[0]) == len(tables[1])


def test_single_precision_means_the_number_that_the_user_sees(tables, tmp_path):
    subjects = tables[1].assign(age=np.resize(np.float32([0.1, 0.2]), len(tables[1])))
    subjects.to_stata(tmp_path / "s.dta", write_index=False)
    for source in (subjects, tmp_path / "s.dta"):
        assert set(assemble(model_of(), tables[0], source)[0].covariates.fixed["age"]) == {0.1, 0.2}


def test_labels_are_categories_and_codes_are_numbers(tables, tmp_path):
    path = tmp_path / "s.sav"
    labelled(pyreadstat.write_sav)(tables[1], path)
    expected = arrays(*tables)
    for status in ("status", "status == 1"):
        np.testing.assert_equal(arrays(tables[0], path, model_of(status=status)), expected)
    linear = arrays(tables[0], coded(tables[1]), model_of(status="status"))
    plain = model_of(missing={"arm": []})
    np.testing.assert_equal(arrays(tables[0], path, plain), linear)
    with pytest.raises(jf.InputError, match="1 is 'drug'.*both as categories and as numbers"):
        model_of("arm + I(arm == 1):age").audit(tables[0], path)


def test_a_missing_code_is_honoured_or_named(tables, tmp_path):
    visits, subjects = tables
    expected, path = arrays(visits, subjects), tmp_path / "v.sav"
    visits, labels = visits.fillna({"y": 99}), {"y": {99: "not done"}}
    pyreadstat.write_sav(visits, path, variable_value_labels=labels, missing_ranges={"y": [99]})
    np.testing.assert_equal(arrays(path, subjects), expected)
    pyreadstat.write_sav(visits, path, variable_value_labels=labels)
    with pytest.raises(jf.InputError, match=r"99 is 'not done'.*missing = { \"y\" = \[99\] }"):
        model_of().audit(path, subjects)
    np.testing.assert_equal(arrays(path, subjects, model_of(missing={"y": [99]})), expected)
    stata = visits.astype({"y": object}).replace({"y": {99: "a"}})
    pyreadstat.write_dta(stata, tmp_path / "v.dta", missing_user_values={"y": ["a"]})
    np.testing.assert_equal(arrays(tmp_path / "v.dta", subjects), expected)


def test_a_labelled_scale_is_numbers_but_its_unknown_is_not(tables, tmp_path):
    visits, path = tables[0].assign(y=np.resize([1, 2, 3], len(tables[0]))), tmp_path / "v.dta"
    labels = {"y": {1: "mild", 2: "moderate", 3: "severe", 9: "unknown"}}
    pyreadstat.write_dta(visits, path, variable_value_labels=labels)
    np.testing.assert_equal(arrays(path, tables[1]), arrays(visits, tables[1]))
    pyreadstat.write_dta(visits.replace({"y": {3: 9}}), path, variable_value_labels=labels)
    with pytest.raises(jf.InputError, match="9 is 'unknown'"):
        model_of().audit(path, tables[1])


def test_sas_labels_come_from_the_catalog_beside_the_data(tables, tmp_path, monkeypatch):
    """No free program writes a catalog, so only its reading is replaced."""
    catalog = SimpleNamespace(value_labels={"ARMF": LABELS["arm"], "STATUSF": LABELS["status"]})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda _: (None, catalog))
    (tmp_path / "formats.sas7bcat").touch()
    formats = {"arm": "ARMF8.", "status": "STATUSF."}
    pyreadstat.write_xport(coded(tables[1]), tmp_path / "s.xpt", variable_format=formats)
    np.testing.assert_equal(arrays(tables[0], tmp_path / "s.xpt"), arrays(*tables))


@pytest.mark.parametrize("cell", ["#DIV/0!", "=1+1", "<0.5", pd.Timestamp("2020-05-01")])
def test_a_spreadsheets_stray_cell_is_named(cell, tables, tmp_path):
    tables[0].to_excel(tmp_path / "v.xlsx", index=False)
    book = openpyxl.load_workbook(tmp_path / "v.xlsx")
    book.active["C5"] = cell
    book.save(tmp_path / "v.xlsx")
    with pytest.raises(jf.InputError, match=r"'y'.*1 cell.*\(row 5\)"):
        model_of().audit(tmp_path / "v.xlsx", tables[1])


def test_two_sheets_of_one_workbook(tables, tmp_path, capsys):
    path = tmp_path / "study.xlsx"
    with pd.ExcelWriter(path) as book:
        for name, table in zip(("Visits", "People"), tables, strict=True):
            table.to_excel(book, sheet_name=name, index=False)
    np.testing.assert_equal(arrays(f"{path}#visits", f"{path}#People"), arrays(*tables))
    for visits, message in [(path, "reads: Visits, People"), (f"{path}#Visit", "mean 'Visits'")]:
        with pytest.raises(jf.InputError, match=message):
            model_of().audit(visits, tables[1])
    files = ["--visits", f"{path}#Visits", "--subjects", f"{path}#People"]
    assert run(["audit", str(SAVED / "model.toml"), *files]) == 0
    assert "years since 'entered'" in capsys.readouterr().out
    assert run(["fit", str(SAVED / "model.toml"), *files, "--out", str(path)]) == 2
    assert zipfile.is_zipfile(path)


@pytest.mark.parametrize("name", [*list(WRITERS)[5:], "a.tsv.gz", ".rds", ".sas7bdat", ".xls"])
def test_a_damaged_file_is_a_clear_error(name, tables, tmp_path):
    path = tmp_path / f"v{name}"
    if name in WRITERS:
        WRITERS[name](tables[0], path)
    else:
        shutil.copyfile(SAVED / f"visits{name}", path)
    whole = path.read_bytes()
    for content in (whole[: len(whole) // 120 * 80 + 7], b"id,y\n1,2\n", b""):
        path.write_bytes(content)
        with pytest.raises(jf.InputError, match=path.name):
            model_of().audit(path, tables[1])


def test_a_file_under_another_formats_name(tables, tmp_path):
    (tmp_path / "v.csv").write_bytes(gzip.compress(b"id,y\n"))
    for name, message in [("v.csv", "not a text file"), ("none.csv", "No such file")]:
        with pytest.raises(jf.InputError, match=message):
            model_of().audit(tmp_path / name, tables[1])


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [("pyreadstat", "a.sav", "stats"), ("pyarrow.parquet", "a.parquet", "arrow")],
)
def test_a_missing_reader_names_its_extra(module, name, extra, tables, tmp_path, monkeypatch):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(jf.InputError, match=rf"\[{extra}\].*pip install"):
        model_of().audit(tmp_path / name, tables[1])


def test_a_point_that_could_mark_thousands(tmp_path, tables):
    subjects = tables[1].assign(age=np.resize(["987", "1.234"], len(tables[1])))
    subjects.to_csv(tmp_path / "s.csv", sep=";", index=False)
    with pytest.raises(jf.InputError, match="'1.234' could mark decimals or thousands"):
        model_of().audit(tables[0], tmp_path / "s.csv")


@pytest.mark.parametrize(
    ("values", "labels", "uses", "message"),
    [
        ([1, 2, 3], {1: "0.7", 2: "12.5", 3: "<0.5"}, Use.NUMBER, "other numbers"),
        ([1, 2], {1: "0", 2: "1"}, Use.CODE, "other numbers"),
        ([1, 2, 9], {1: "mild", 2: "severe", 9: "not done"}, Use.RANK, "9 is 'not done'"),
        ([0, 3, 999], {0: "baseline", 999: "unknown"}, Use.TIME, "values: 999 is 'unknown'"),
        ([99], {99: "not done"}, Use.NUMBER, "99 is 'not done'"),
    ],
)
def test_codes_that_would_be_taken_for_values(values, labels, uses, message):
    with pytest.raises(jf.InputError, match=message):
        with_labels(pd.Series(values), labels, {uses}, "y", "It")


def test_ids_that_each_file_has_numbered_for_itself(tables, tmp_path):
    for step, table, name in zip((1, -1), tables, "vs", strict=True):
        names = dict(enumerate(tables[1]["id"][::step]))
        numbered = table.assign(id=table["id"].map({text: k for k, text in names.items()}))
        pyreadstat.write_dta(
            numbered, tmp_path / f"{name}.dta", variable_value_labels={"id": names}
        )
    np.testing.assert_equal(arrays(tmp_path / "v.dta", tmp_path / "s.dta"), arrays(*tables))


def test_a_missing_code_by_its_label_or_with_a_decimal_comma():
    found = without_missing_codes(pd.Series([1, 9, 999.9]), ["Not done", "999,9"], {9: "not done"})
    assert found.isna().tolist() == [False, True, True]


def test_categories_are_not_compared_with_a_number(tables):
    with pytest.raises(jf.InputError, match="compares categories with a number"):
        model_of(status="status == 1").audit(*tables)
