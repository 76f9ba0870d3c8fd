"""One study gives the same design arrays from every format, however it is saved."""

import csv
import datetime as dt
import gzip
import io
import shutil
import struct
import sys
import traceback
import zipfile
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import Likelihood

import jointfit as jf
from jointfit.cli.main import run
from jointfit.data.assemble import assemble
from jointfit.data.cleaning.cells import read_ids
from jointfit.data.cleaning.codes import with_labels, without_missing_codes
from jointfit.data.readers.read import read_sheet
from jointfit.data.table import Table
from jointfit.data.wanted import Use
from jointfit.spec.text import read_toml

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
    numbers = jax.tree.leaves(case.target())
    return [case.study.ids, case.names, *numbers]


def sheet_of(source, *names):
    def reads(name):
        return name in names

    def never(_):
        return False

    wanted = SimpleNamespace(reads=reads, keeps=reads, may_be_numeric=never, takes_numbers=never)
    return read_sheet(source, "subjects", wanted)


def cells_of(source, name="x"):
    return [None if pd.isna(cell) else cell for cell in sheet_of(source, name).frame[name]]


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
    (tmp_path / name).write_bytes(b"unread")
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


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(CELLS, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.booleans())
@example(["≥65", "<65"], ",", False)
@example(["décédé", "vivant"], ";", False)
@example(["∅", "a"], ",", False)
@example(["Ã©", "a\r\nb", "a\\", '\\"'], ",", True)
def test_any_utf8_table_reads_back_as_written(tmp_path_factory, cells, separator, has_bom):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "any.csv"
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([("id", "x"), *enumerate(cells)])
    path.write_bytes(text.getvalue().encode("utf-8-sig" if has_bom else "utf-8"))
    assert cells_of(path) == cells


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
def test_one_accent_far_down_a_file(encoding, tmp_path):
    cells = ["a"] * 5000 + ["décédé – µ"]
    text = "\ufeff" * ("16" in encoding) + "".join(f"{cell},1\n" for cell in ["x", *cells])
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert cells_of(tmp_path / "a.csv") == cells


def test_other_encodings_are_not_guessed(tmp_path):
    (tmp_path / "a.csv").write_bytes("id,x\n1,死亡、\n".encode("shift-jis"))
    with pytest.raises(jf.InputError, match="Save it as UTF-8"):
        cells_of(tmp_path / "a.csv")


def test_a_nul_matters_only_in_a_used_column(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"x,note\na,b\nc,\0\n")
    assert cells_of(tmp_path / "a.csv") == ["a", "c"]
    with pytest.raises(jf.InputError, match="'note' .* NUL character in rows 3"):
        cells_of(tmp_path / "a.csv", "note")


def test_a_model_file_in_utf8(tmp_path):
    for level in ("∅", "≥65", "décédé"):
        text = (SAVED / "model.toml").read_text().replace("dead", level)
        (tmp_path / "a.toml").write_bytes(text.encode())
        assert f"== '{level}'" in read_toml(tmp_path / "a.toml")["events"]["death"]["formula"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    ("name", "version"), [("a.xpt", 5), ("a.xpt", 8), ("a.dta", 13), ("a.dta", 15)]
)
def test_text_in_a_file_that_states_no_encoding(name, version, encoding, tmp_path):
    unit, path = "µmol/L – é", tmp_path / name
    blank = "?" * len(unit.encode(encoding))
    table = pd.DataFrame({"x": [blank, "g"], "unused": blank, "y": 1})
    if name == "a.xpt":
        pyreadstat.write_xport(table, path, column_labels=[blank] * 3, file_format_version=version)
    else:
        pyreadstat.write_dta(table, path, version=version, variable_value_labels={"y": {1: blank}})
    path.write_bytes(path.read_bytes().replace(blank.encode(), unit.encode(encoding)))
    assert cells_of(path) == [unit, "g"]
    assert sheet_of(path, "y").labels == ({"y": {1: unit}} if name == "a.dta" else {})


def test_statas_long_strings(tmp_path):
    cells = ["≥65", "décédé"]
    pd.DataFrame({"x": cells}).to_stata(tmp_path / "a.dta", version=118, convert_strl=["x"])
    assert cells_of(tmp_path / "a.dta") == cells


def hours(*counts):
    return [None if count is None else pd.Timedelta(hours=count) for count in counts]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("countdown", [3, 2, 1]),
        ("digits", ["7", None, "9"]),
        ("sorted", [1, 2, 3]),
        ("flag", [1, None, 0]),
        ("weeks", hours(168, None, 420)),
        ("mins", [pd.Timedelta(minutes=1), *hours(None, 1.5)]),
        ("hms", hours(1, None, 30)),
        ("duration", hours(24, None, 60)),
        ("far", [dt.datetime(2020, 1, 1), None, dt.datetime(9999, 12, 31)]),
        ("sex", ["f", "m", None]),
        ("smokes", ["yes", "<NA>", "no"]),
        ("big", [2**60 + 1, None, 1]),
        ("unmarked", ["µmol/L", "décédé", None]),
        ("latin1", ["µmol/L", "60–69", None]),
        ("utf8", ["≥65", "∅", None]),
    ],
)
def test_each_of_rs_columns_is_read_whatever_lies_beside_it(name, expected):
    assert cells_of(SAVED / "odd.rds", name) == expected


def test_labelled_text_from_r():
    assert sheet_of(SAVED / "odd.rds", "sex").labels == {"sex": {"f": "female", "m": "male"}}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("never", "infinite .* in rows 2"),
        ("period", "as.duration"),
        ("bytes", "raw"),
        ("complex", "complex"),
        ("outcome", "matrix"),
        ("parts", "list"),
    ],
)
def test_an_r_column_that_cannot_be_read_is_named(name, message):
    with pytest.raises(jf.InputError, match=f"column '{name}'.*{message}"):
        cells_of(SAVED / "odd.rds", name)


def test_rs_native_encoding(tmp_path):
    content = gzip.decompress((SAVED / "odd.rds").read_bytes())
    content = content.replace(b"\x05UTF-8", b"\x06CP1251", 1)
    (tmp_path / "a.rds").write_bytes(content.replace(b"d\xe9c\xe9d\xe9", "смерть".encode("cp1251")))
    assert cells_of(tmp_path / "a.rds", "unmarked")[1] == "смерть"
    assert cells_of(tmp_path / "a.rds", "utf8")[0] == "≥65"


def test_the_data_frames_of_an_r_workspace(tables):
    path, expected = SAVED / "study.RData", arrays(*tables)
    np.testing.assert_equal(arrays(f"{path}#visits", f"{path}#Subjects"), expected)
    np.testing.assert_equal(arrays(f"{path}#grouped", SAVED / "subjects.rda"), expected)
    for visits, message in [(path, "visits, subjects, grouped"), (f"{path}#visit", "'visits'")]:
        with pytest.raises(jf.InputError, match=message):
            model_of().audit(visits, tables[1])


@pytest.mark.parametrize("name", ["odd.rds", "a.xpt", "a.dta", "a.parquet"])
def test_two_columns_of_one_name(name, tmp_path):
    path, table = tmp_path / name, pd.DataFrame({"age": [1.0], "agX": [2.0]})
    if name == "odd.rds":
        path = SAVED / name
    elif name == "a.parquet":
        pq.write_table(pa.table([[1], [2]], names=["age", "age"]), path)
    else:
        WRITERS[name.replace("dta", "DTA")](table, path)
        path.write_bytes(path.read_bytes().replace(b"agX", b"age"))
    with pytest.raises(jf.InputError, match="2 columns named 'age'"):
        Table(sheet_of(path, "age").frame, name, (), ()).values("age")


def test_rs_write_table(tables):
    found = arrays(tables[0], SAVED / "subjects_write_table.txt")
    np.testing.assert_equal(found, arrays(*tables))


@pytest.mark.parametrize(
    "text",
    [
        '"id" "x"\n"1" 1 "a"\n"2" 2 "b"\n',
        '"id" "x"\n1 "a"\n2 "b"\n',
        '"id" "note" "x"\n"1" 1  "a"\n"2" 2  "b"\n',
        '"id","x"\n"Ann",1,"a"\n"Bo",2,"b"\n',
        '"id"\t"x"\t"note"\n"9"\t1\t"a"\t\n"4"\t2\t"b"\t"c"\n',
        "id\tx\n9\t1\ta\n4\t2\tb\n",
        "id x\n9 1 a\n4 2 b\n",
        "  id   x\n   1   a \n   2   b \n",
        "id,x\n1,a,\n2,b,\n",
        "A table of id and x\nid,x\n1,a\n2,b\n",
    ],
)
def test_spaces_and_row_names(text, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    found = sheet_of(tmp_path / "a.txt", "id", "x").frame
    assert found.to_dict("list") == {"id": ["1", "2"], "x": ["a", "b"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"id"\t"x"\n"1"\t7\t\n"2"\t8\t\n', "an id or R's row name"),
        ("id\tx\n1\t7\t\n2\t8\t\n", "an id or R's row name"),
        ("id,x\n1,2,5\n2,3,5\n", "Line 2 "),
        ('"id" "x"\n1 2020-01-01 10:00:00\n2 2020-01-02 10:00:00\n', "Line 2 "),
        ('"id" "x"\n"1" 1 5\n"2" 2 5\n"3" 3\n', "Line 4 "),
    ],
)
def test_columns_are_never_shifted(text, message, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(jf.InputError, match=message):
        sheet_of(tmp_path / "a.txt", "id", "x")


def test_ids_that_r_writes_with_an_exponent(tables, tmp_path):
    visits, subjects = (t.replace({"id": {"11": "100000", "12": "12000000"}}) for t in tables)
    written = subjects.replace({"id": {"100000": "1e+05", "12000000": "1.2e+07"}})
    written.to_csv(tmp_path / "s.csv")
    np.testing.assert_equal(arrays(visits, tmp_path / "s.csv"), arrays(visits, subjects))
    text = ["007", "1E5", "12e3", "1e5", "1.23457E+11", "1.00e+07", "1.25e+01"]
    assert list(read_ids(pd.Series([*text, "1,2e+07"]))) == [*text, "12000000"]


DAY = pd.Timestamp("2020-04-01")
DAYS = (DAY - pd.Timestamp("1960-01-01")).days
SPSS_SECONDS = (DAY.date() - dt.date(1582, 10, 14)).total_seconds()


@pytest.mark.parametrize(
    ("name", "display", "number", "expected"),
    [
        *[("a.dta", f, DAYS, DAY) for f in ("%tdDD/NN/CCYY", "%-td", "%dD_m_Y", "%tdMon_CCYY")],
        *[("a.dta", f, DAYS * 864e5, DAY) for f in ("%tcDDmonCCYY_HH:MM", "%tcHH:MM")],
        ("a.dta", "%tcHH:MM:SS", 108e6, pd.Timedelta(hours=30)),
        ("a.dta", "%tm", 723, DAY),
        ("a.dta", "%tq", 241, DAY),
        ("a.dta", "%th", 121, pd.Timestamp("2020-07-01")),
        ("a.dta", "%tw", 3133, DAY),
        ("a.dta", "%ty", 2020, 2020),
        *[("a.xpt", f, DAYS, DAY) for f in ("MONYY7.", "WORDDATE18.", "YYMMDDC10.", "E8601DA.")],
        *[("a.xpt", f, DAYS * 86400, DAY) for f in ("DTDATE9.", "E8601DZ20.", "DATETIME22.3")],
        *[("a.xpt", f, 108_000, pd.Timedelta(hours=30)) for f in ("TIME8.", "HHMM5.", "TOD8.")],
        ("a.xpt", "DATEF.", 3, 3),
        *[("a.sav", f, SPSS_SECONDS, DAY) for f in ("MOYR8", "QYR8", "EDATE10")],
        *[("a.sav", f, 108_000, pd.Timedelta(hours=30)) for f in ("TIME8", "DTIME11")],
    ],
)
def test_a_display_format_makes_a_date_or_a_duration(name, display, number, expected, tmp_path):
    write = {"a.dta": pyreadstat.write_dta, "a.xpt": pyreadstat.write_xport}
    table = pd.DataFrame({"x": [number, np.nan], "unused": 1e18})
    write.get(name, pyreadstat.write_sav)(
        table, tmp_path / name, variable_format=dict.fromkeys(table, display)
    )
    assert cells_of(tmp_path / name) == [expected, None]


def test_durations_from_other_formats(tmp_path):
    book = openpyxl.Workbook()
    for cell in ("x", dt.time(2, 30), dt.timedelta(hours=30), "NA"):
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    table = pd.DataFrame({"x": hours(2.5, 30, None)})
    table.to_parquet(tmp_path / "a.parquet")
    files = [tmp_path / "a.xlsx", tmp_path / "a.parquet", SAVED / "hours.xls"]
    for source in (*files, table.astype(object), pl.from_pandas(table)):
        found = sheet_of(source, "x").frame["x"]
        assert found.dtype.kind == "m"
        assert found.dropna().tolist() == hours(2.5, 30)


def test_an_unused_polars_column_that_arrow_lacks():
    table = pl.DataFrame({"x": [1], "huge": pl.Series([1], dtype=pl.Int128)})
    assert cells_of(table) == [1]


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_with_two_data_sets(version, tables, tmp_path):
    path = tmp_path / "a.xpt"
    pyreadstat.write_xport(tables[1], path, file_format_version=version)
    path.write_bytes(path.read_bytes() + path.read_bytes()[240:])  # less the library's header
    with pytest.raises(jf.InputError, match="holds 2 data sets"):
        model_of().audit(tables[0], path)


def test_rows_that_sas_has_marked_deleted(tables, tmp_path):
    """No free program marks rows, so the test sets the marks itself."""
    content = bytearray((SAVED / "subjects.sas7bdat").read_bytes())
    page = len(content) - struct.unpack_from("<I", content, 200)[0]
    sizes = content.rindex(b"\xf7" * 4 + b"\0" * 4)
    length, rows = struct.unpack_from("<QQ", content, sizes + 40)
    struct.pack_into("<Q", content, sizes + 56, 1)  # the count of deleted rows
    content[page + 32] |= 0x80  # this page has some
    content[page + 40 + length * rows] = 0b0100_0000  # its second
    (tmp_path / "a.sas7bdat").write_bytes(content)
    assert cells_of(tmp_path / "a.sas7bdat", "id") == tables[1]["id"].drop(1).tolist()


def damaged_workbook():
    book, saved, damaged = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    book.active.append(["id", 12345])
    book.save(saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(damaged, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b">12345<", b">Smith<"))
    return damaged.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,name,age\n1,Jones,50\n2,Smith\n", "Line 3 .* 2 cell"),
        ("a.csv", b"id,name,age\n1,Jones,50\nSmith,60\n", "Line 3 .* 2 cell"),
        ("a.csv", b"id,name,age\n1,Jones,50\n2,Ann,Smith,60\n", "Line 3 .* 4 cell"),
        ("a.csv", b'id,name,age\n1,"Smith" Ann,50\n', "line 2 .* quotes"),
        ("a.csv", b"1,Smith,50\n2,Jones,60\n", "no header row"),
        ("a.xlsx", b"", "is empty"),
        ("a.xls", b"Smith,1,50\n", "another format"),
        ("a.xlsx", damaged_workbook(), "another format"),
    ],
    ids=["short", "shifted", "long", "quotes", "no header", "empty", "misnamed", "damaged"],
)
def test_an_error_shows_no_unused_cell(name, content, message, tables, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jf.InputError, match=message) as caught:
        model_of().audit(tables[0], tmp_path / name)
    assert "Smith" not in "".join(traceback.format_exception(caught.value))
