"""Times to a risk across a hazard's breaks, forecasts at detection limits, and several curves."""

import numpy as np
import pandas as pd
import pytest
from support import LINE, MARKER_TRUTH, at_parameters, cohort, fitted, model_of, small_study

import jointfit as jf


def when(edges, rates, risks):
    """The times at which a hazard that is constant between the edges gives these risks."""
    totals = np.append(0, np.cumsum(np.diff(edges) * rates))
    return np.interp(-np.log1p(-np.array(risks)), totals, edges)


def without_markers(formula, subjects, given):
    event = jf.Event(f"Surv(end, died) ~ {formula}", "exponential")
    model = jf.JointModel({}, {"death": event}, "t")
    return at_parameters(model, (None, subjects), {"death": {"Intercept": np.log(0.01)} | given})


def test_the_time_to_a_risk_around_a_step_in_time():
    model = without_markers("I(t > 3)", small_study()[1], {"I(t > 3)": np.log(30)})
    risks = [0.01, 0.0197, 0.02, 0.05, 0.5]
    table = model.time_to_risk(pd.DataFrame({"id": [1]}), landmark=1, risk=risks)
    assert table["time"].to_numpy() == pytest.approx(when([1, 3, 8], [0.01, 0.3], risks), rel=1e-4)


def test_each_subject_has_their_own_breaks():
    subjects = small_study()[1].assign(start=np.linspace(0.5, 4, 40))
    terms = {"I(t > start)": np.log(30), "I(t > start + 1)": -np.log(6)}
    model = without_markers(" + ".join(terms), subjects, terms)
    patients, risks = pd.DataFrame({"id": [1, 2, 3], "start": [0.5, 3.3, 1.6]}), [0.03, 0.28]
    table = model.time_to_risk(patients, landmark=1, risk=risks)
    expected = [
        when([1, 1.5, 8], [0.3, 0.05], risks),
        when([1, 3.3, 4.3, 8], [0.01, 0.3, 0.05], risks),
        when([1, 1.6, 2.6, 8], [0.01, 0.3, 0.05], risks),
    ]
    assert table["time"].to_numpy() == pytest.approx(np.ravel(expected), rel=1e-4)


@pytest.mark.parametrize(
    ("response", "limits", "back"),
    [("y", {"lower": -1, "upper": 2}, float), ("log(size)", {"upper": "log(most)"}, np.exp)],
)
def test_a_forecast_of_measurements_stays_within_the_detection_limits(response, limits, back):
    visits = small_study()[0].assign(size=lambda rows: np.exp(rows["y"]), most=np.exp(2))
    model = jf.JointModel({"m": jf.Marker(LINE.replace("y", response), **limits)}, {}, "t")
    model = at_parameters(model, (visits, None), {"m": MARKER_TRUTH})
    y = np.array([0.2, 1, 1.7, 2])
    patient = pd.DataFrame({"id": 1, "t": [0, 1, 2, 3], "y": y, "size": np.exp(y)})
    table = model.forecast(patient.assign(most=np.exp(2)), landmark=3, times=[0.5, 7])
    early, late = (row for _, row in table.iterrows())
    assert late["lower"] > 2
    assert late[["measured", "measured_lower", "measured_upper"]].tolist() == pytest.approx(
        [back(2)] * 3
    )
    assert "detection limit" in late["note"]
    assert early["measured_upper"] == pytest.approx(back(early["upper"]))
    assert "detection limit" not in early["note"]


@pytest.mark.slow
def test_an_association_curve_for_each_listed_value():
    tables = cohort(150, 1, lambda t, m, s: -3.5 + m)
    fit = fitted(model_of("value(m) + value(m):t + value(m):treated"), tables)
    options = {"reference": 0, "values": [1, 2]}
    curve = fit.association_curve(at={"t": [1, 5], "treated": np.array([0, 1])}, **options)
    draws = fit.draws()
    assert len(curve.table) == 8
    for row in curve.table.itertuples():
        slope = draws["death: value(m)"] + row.t * draws["death: value(m):t"]
        slope += row.treated * draws["death: value(m):treated"]
        assert row.hazard_ratio == pytest.approx(np.exp(row.value * slope.median()), rel=1e-4)
    assert "t = 5, treated = 0" in [line.get_label() for line in curve.plot().axes[0].lines]
    kept = fit.association_curve(at={"t": (1, 5), "treated": 0}, keep_draws=True, **options).table
    assert kept.groupby(["t", "value"]).size().tolist() == [len(draws)] * 4
    assert "t" not in fit.association_curve(at={"t": 1, "treated": 0}).table
    for bad in ([], "late", [1, None], [[1, 2]], np.nan):
        with pytest.raises(jf.InputError, match="In 'at'"):
            fit.association_curve(at={"t": bad, "treated": 0})
