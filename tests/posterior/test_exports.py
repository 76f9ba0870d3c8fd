"""An export holds no subject's own value."""

import json

import h5py
import numpy as np
import pytest
from support import cohort

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.learning.learn import learn
from jointfit.posterior.estimates import Estimates
from jointfit.sampling.convergence import Diagnostics

pytestmark = pytest.mark.filterwarnings("ignore::jointfit.errors.ConvergenceWarning")


def on_the_scale_of_age():
    visits, subjects = cohort(120, 3, lambda t, m, s: -3 + m)
    rng = np.random.default_rng(0)
    entry = rng.uniform(65.3, 85, len(subjects))
    subjects = subjects.assign(
        entry=entry, end=subjects["end"] + entry, weight=rng.normal(75, 9, len(subjects))
    )
    return visits.assign(t=visits["t"] + entry[visits["id"]]), subjects


def numbers_in(part):
    if isinstance(part, dict | list):
        for member in part.values() if isinstance(part, dict) else part:
            yield from numbers_in(member)
    elif isinstance(part, float):
        yield part


def model_with(hazard, **event):
    death = jf.Event(f"Surv(entry, end, died) ~ {hazard}", **event)
    return jf.JointModel({"m": jf.Marker("y ~ ns(t, 2) + (1 | id)")}, {"death": death}, "t")


@pytest.mark.parametrize("baseline", ["pspline", "piecewise", "weibull"])
def test_no_number_is_a_subjects(baseline, tmp_path):
    model = model_with(
        "bs(age, 4) + cut(weight, 3) + treated:ns(t, 2) + value(m)", baseline=baseline
    )
    visits, subjects = on_the_scale_of_age()
    frozen = learn(model, assemble(model, visits, subjects)[0])[0]
    size = frozen.form.size
    estimates = Estimates(
        frozen, np.ones((2, 4, size)), Diagnostics(*np.ones((4, size))), {"faults": []}
    )
    jf.Predictor(estimates).export(tmp_path / "model.nc")
    with h5py.File(tmp_path / "model.nc") as file:
        stored = np.array(list(numbers_in(json.loads(file.attrs["constants"]))))
    theirs = [subjects[["entry", "end", "age", "weight"]], visits[["t", "y"]]]
    theirs = np.concatenate([table.to_numpy().ravel() for table in theirs])
    assert not np.isclose(stored[:, None], theirs, rtol=1e-8, atol=0).any()


def test_equal_intervals_do_not_give_away_the_lightest_subject():
    visits, subjects = on_the_scale_of_age()
    constants = model_with("cut(weight, 3)").constants(visits, subjects)
    factors = constants["events"]["death"]["factors"].values()
    _, first, second, _ = next(factor["breaks"] for factor in factors if "breaks" in factor)
    weight = subjects["weight"]
    assert abs(2 * first - second - weight.min()) > 1e-3
    exact = np.linspace(weight.min(), weight.max(), 4)[1:3]
    assert (np.digitize(weight, [first, second]) == np.digitize(weight, exact)).all()


@pytest.mark.parametrize(
    ("first_entries", "origin"),
    [([65.27], 65), ([65.2, 65.2], 65), ([65.25] * 5, 65.25), ([0.0317], 0.03), ([0], 0)],
)
def test_the_origin_is_round_unless_many_share_it(first_entries, origin):
    subjects = on_the_scale_of_age()[1]
    subjects.loc[: len(first_entries) - 1, "entry"] = first_entries
    model = jf.JointModel(events={"death": jf.Event("Surv(entry, end, died) ~ treated", "weibull")})
    assert model.update(confirmed=["outlier"]).constants(subjects)["origin"] == origin
