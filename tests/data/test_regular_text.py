"""The quick way through delimited text gives what reading it row by row does."""

import numpy as np
import pandas as pd
import pytest

import jointfit as jf
from jointfit.data.opening import open_table
from jointfit.data.readers import delimited
from jointfit.data.wanted import Wanted

MODEL = jf.JointModel(markers={"m": jf.Marker("y ~ t + (1 | id)")}, time="t")
NUMBERS = ["1", "007", "-2.5", "0.1234567890123456789", "1e-3", "+.5", "3.", " 4", "", "NA", '"6"']
ODD_CELLS = [
    *("nan", "-nan", "nan(1)", "Inf", "-infinity", "1e999", "1_0", "0x10", "1d2", "1e", "1 000"),
    *("TRUE", "na", " NA", ".", "5 ", " ", "\xa0", "−1", "1,5", "1.250", "<5", "'+1", "é", "#1"),
    *('""', '"', '"1"2', '1"2"', '"1""2"', '"1,2"', '"1\n2"', ' "1"', '"NA"', "\0", "\r", "\n"),
    *("-2147483648", "9007199254740993", "99999999999999999999", "\t", ";"),
]


def outcome(path):
    try:
        table, ids = open_table(path, "visits", Wanted.of(MODEL)).identified("id")
        return list(table.frame.index), list(ids), list(table.values("t")), list(table.values("y"))
    except jf.InputError as error:
        return str(error)


def awkward_texts(rng):
    for odd in ODD_CELLS:
        for separator, column in ((",", 0), (",", 1), (",", 3), ("\t", 3), (";", 3)):
            cells = rng.choice(NUMBERS, (3, 4)).astype(object)
            cells[:, 0] = ["1", "01", '"a"']
            cells[rng.integers(3), column] = odd
            ending = ("\n", "\r\n")[rng.integers(2)]
            lines = [separator.join(row) for row in (["id", "note", "t", "y"], *cells)]
            title = ("", "A title\n\n")[rng.integers(2)]
            yield title + ending.join(lines) + ending * int(rng.integers(3))
    for line in ("", "2", ",,,", ",a,NA,NA", ",a,,", "2,,1", "2,,1,1,1", "2,,1,1,", " , , , "):
        yield f"id,note,t,y\n1,a,1,1\n{line}\n"
        yield f"id,note,t,y\n{line}\n1,a,1,1\n"


def test_awkward_text_is_read_alike_in_both_ways(tmp_path, monkeypatch):
    path, quick, were_regular = tmp_path / "visits.csv", delimited.regular_cells, []

    def noted(*arguments):
        frame = quick(*arguments)
        were_regular.append(frame is not None)
        return frame

    for text in awkward_texts(np.random.default_rng(0)):
        path.write_bytes(text.encode())
        monkeypatch.setattr(delimited, "regular_cells", noted)
        found = outcome(path)
        if were_regular[-1]:
            monkeypatch.setattr(delimited, "regular_cells", lambda *_: None)
            np.testing.assert_equal(found, outcome(path), repr(text))
    assert 0.5 < np.mean(were_regular) < 0.9


def test_every_digit_of_a_number_is_read(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=2000) * 10.0 ** rng.integers(-20, 20, 2000)
    pd.DataFrame({"id": 1, "t": 0, "y": y}).to_csv(tmp_path / "visits.csv")
    table = open_table(tmp_path / "visits.csv", "visits", Wanted.of(MODEL))
    assert table.cells("y").dtype == float
    np.testing.assert_array_equal(table.values("y"), y)


@pytest.mark.parametrize("word", ["<5", "TRUE"])
def test_words_after_many_numbers_are_named(word, tmp_path):
    """The parser takes 2¹⁸ such rows at a time, and gives each lot a type of its own."""
    (tmp_path / "visits.csv").write_text("id,t,y\n" + "1,0,2.5\n" * 2**18 + f"1,0,{word}\n")
    assert f"'{word}' (row {2**18 + 2})" in outcome(tmp_path / "visits.csv")
