"""The smooth curves of pictures, and the symbols of a report's equations."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import PchipInterpolator

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.display.figures import smooth
from jointfit.display.report import equations
from jointfit.learning.learn import learn


@pytest.mark.parametrize("count", [3, 4, 12])
def test_a_smooth_curve_is_scipys_pchip(count):
    rng = np.random.default_rng(0)
    columns = [*"abcdefghijklmnopqrst", "lower", "upper"]
    values = rng.normal(size=(count, len(columns))).round(1)  # with some level stretches
    x = rng.exponential(size=count).cumsum()
    curves = smooth(pd.DataFrame(values, columns=columns).assign(x=x), "x", *columns[:-2])
    expected = PchipInterpolator(x, values)(curves["x"])
    np.testing.assert_allclose(curves[columns], expected, atol=1e-12)


def test_no_two_random_effects_have_one_symbol():
    visits, subjects = jf.datasets.pbc()
    model = jf.JointModel(
        markers={
            "bili": jf.Marker("log(bilirubin) ~ year + (year | id) + (1 | site)"),
            "albumin": jf.Marker("albumin ~ year + (1 | id)"),
        },
        events={"death": jf.Event("Surv(years, status == 'dead') ~ value(bili) + (1 | site)")},
        time="year",
    )
    study, _ = assemble(model, visits, subjects.assign(site=subjects["id"] % 12))
    frozen, _ = learn(model, study)
    text = " ".join(line for _, lines in equations(frozen, False) for line in lines)
    assert re.findall(r"\b[bu]\d", text) == ["b0", "b1", "u0", "b2", "u1"]
