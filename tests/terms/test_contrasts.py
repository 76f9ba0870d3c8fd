"""Treatment contrasts, against the matrices written out."""

import numpy as np
import pytest

import jointfit as jf
from jointfit.spec.formula import parse_formula
from jointfit.terms.coding import Coding

STUDY = {
    "arm": np.array(["low", "high", "none", "low"], object),
    "grade": np.array([10.0, 2, 2, 1]),
    "x": np.array([1.0, 2, 3, 4]),
}
ONES = {"Intercept": [1, 1, 1, 1]}


def columns(right, declared=None, table=STUDY):
    """Of `table`, under the levels that are learned from the study."""
    terms = parse_formula(f"~ {right}").terms
    coding = Coding({}, {})
    for factor in {factor for term in terms for factor in term}:
        coding.learn(factor, STUDY.__getitem__, declared or {})
    coded = coding.columns(terms)
    matrix = coding.matrix([c.pieces for c in coded], table.__getitem__, len(table["arm"]))
    return {column.name: row.tolist() for column, row in zip(coded, matrix, strict=True)}


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("arm", ONES | {"arm[low]": [1, 0, 0, 1], "arm[none]": [0, 0, 1, 0]}),
        (
            "0 + arm",
            {"arm[high]": [0, 1, 0, 0], "arm[low]": [1, 0, 0, 1], "arm[none]": [0, 0, 1, 0]},
        ),
        (
            "factor(grade)",
            ONES | {"factor(grade)[2]": [0, 1, 1, 0], "factor(grade)[10]": [1, 0, 0, 0]},
        ),
        (
            "x + x:arm",
            ONES | {"x": [1, 2, 3, 4], "x:arm[low]": [1, 0, 0, 4], "x:arm[none]": [0, 0, 3, 0]},
        ),
        (
            "0 + x:arm",
            {"x:arm[high]": [0, 2, 0, 0], "x:arm[low]": [1, 0, 0, 4], "x:arm[none]": [0, 0, 3, 0]},
        ),
    ],
)
def test_a_level_is_dropped_only_where_the_rest_of_its_term_is_in_the_model(right, expected):
    assert list(columns(right).items()) == list(expected.items())


def test_a_declared_order_sets_the_reference_and_an_absent_level_has_no_column():
    coded = columns("arm", {"arm": ["placebo", "none", "low", "high"]})
    assert coded == ONES | {"arm[low]": [1, 0, 0, 1], "arm[high]": [0, 1, 0, 0]}


def test_a_new_row_gets_the_studys_columns():
    coded = columns("arm", table={"arm": np.array(["none"], object)})
    assert coded == {"Intercept": [1], "arm[low]": [0], "arm[none]": [1]}
    with pytest.raises(jf.InputError, match="level.* medium.*high, low, none"):
        columns("arm", table={"arm": np.array(["medium"], object)})
