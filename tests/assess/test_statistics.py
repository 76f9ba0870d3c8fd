"""The predictive check's statistics, against pandas."""

import numpy as np
import pandas as pd
import pytest

from jointfit.assess.statistics import Windows, of_marker
from jointfit.catalog.families import FAMILIES
from jointfit.data.study import RESPONSE, Rows

WINDOWS = Windows(np.array([1.0, 2.0, 9.0]), np.array([0.5, 1.5, 3, 10]))


def statistics_of(visits, members):
    rows = Rows(visits["id"].values, visits["t"].values, {RESPONSE: visits["y"].values})
    with np.errstate(all="ignore"):
        return {
            s.name: s.values for s in of_marker("m", FAMILIES["gaussian"], rows, members, WINDOWS)
        }


@pytest.fixture
def visits():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat(np.arange(30), 4), "t": np.tile([0.0, 1, 2, 3], 30)})
    return table.assign(y=1e6 + rng.normal(size=120)).sample(90, random_state=0).sort_index()


def test_of_a_group_with_an_empty_window(visits):
    statistics = statistics_of(visits, np.arange(30) < 20)
    group = visits[visits["id"] < 20]
    by_window = group.groupby(pd.cut(group["t"], [-1, 1, 2, 9, 99]), observed=False)["y"]
    assert statistics["mean"] == pytest.approx(by_window.mean().values, rel=1e-12, nan_ok=True)
    assert statistics["SD"] == pytest.approx(by_window.std().values, nan_ok=True)
    previous = group.groupby("id")["y"].shift()
    correlation = group["y"].corr(previous)
    assert statistics["correlation of successive values"] == pytest.approx(correlation)
    steps = (group["y"] - previous).abs().groupby(group["id"]).mean()
    spread = steps.std(ddof=0) / steps.mean()
    assert statistics["CV of subjects' variability"] == pytest.approx(spread)


def test_a_group_that_was_never_measured_has_no_values_and_raises_no_warning(visits):
    statistics = statistics_of(visits, np.arange(31) == 30)
    assert statistics.pop("visits per subject") == statistics.pop("SD of visits per subject") == 0
    assert np.isnan(np.hstack(list(statistics.values()))).all()
