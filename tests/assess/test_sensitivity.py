"""Multiple imputation under a changed hazard after loss to follow-up."""

import numpy as np
import pandas as pd
import pytest
from support import MARKER_TRUTH, fitted, model_of, people

import jointfit as jf
from jointfit.assess.sensitivity import tipping_points
from jointfit.cli.main import run
from jointfit.data.nonparametric import kaplan_meier

DELTA, N, TIMES = 1.5, 400, [2.0, 4.0, 6.0]
LOST = "status == 'lost'"


@pytest.fixture(scope="module")
def trial():
    """Treated subjects who leave have exp(DELTA) times the hazard from then on."""
    subjects = people(N).assign(leaves=np.random.default_rng(1).exponential(4, N))
    surv = "end, status == 'dead'"
    truth = {"Intercept": -3, "treated": -0.9, "value(m)": 0.8, "treated:I(t > leaves)": DELTA}
    full = model_of("treated + value(m) + treated:I(t > leaves)", baseline="exponential", surv=surv)
    visits, whole = full.simulate(
        subjects, {"m": MARKER_TRUTH, "death": truth}, visits=range(6), follow_up=6, seed=1
    )[:2]
    lost = whole["leaves"] < whole["end"]
    seen = whole.assign(
        end=whole["end"].mask(lost, whole["leaves"]), status=whole["status"].mask(lost, "lost")
    )
    model = model_of("treated + value(m)", baseline="exponential", surv=surv, late_visits="drop")
    return fitted(model, (visits, seen)), whole


@pytest.fixture(scope="module")
def result(trial):
    return trial[0].sensitivity(
        [-1, 0, DELTA, 3],
        lost=LOST,
        end=6,
        by="treated",
        groups="treated",
        times=TIMES,
        imputations=12,
        progress=False,
    )


@pytest.mark.slow
def test_no_change_gives_back_the_base_fit(trial, result):
    base, zero = trial[0].summary(), result.coefficients.query("delta == 0").reset_index()
    # The error is estimated from 12 imputations, so the limit is Student's t at 1 in 1,000.
    assert ((zero["mean"] - base["mean"]).abs() < 4.4 * np.hypot(zero["mcse"], base["mcse"])).all()
    assert (
        np.abs(np.log(zero["sd"] / base["sd"]))
        < 3.5 * np.hypot(0.5 * np.sqrt(2 / 11) * 12 * (zero["mcse"] / zero["sd"]) ** 2, 0.035)
    ).all()


@pytest.mark.slow
def test_delta_in_one_arm_moves_its_coefficient_until_the_conclusion_tips(result):
    rows = result.coefficients.query("term == 'treated'")
    assert (np.diff(rows["mean"]) > 0).all()
    first = result.tipping_point("treated").iloc[0]
    assert (first["interval_before"], first["interval_after"]) == ("below 0", "includes 0")
    assert np.interp(first["delta"], rows["delta"], rows["upper"]) == pytest.approx(0, abs=1e-12)
    assert len(result.plot("treated").axes) == 3


@pytest.mark.slow
def test_the_true_delta_recovers_the_full_data_curve(trial, result):
    treated = trial[1].query("treated == 1")
    full = kaplan_meier(
        np.zeros(N // 2),
        treated["end"].to_numpy(),
        (treated["status"] == "dead").to_numpy(),
        np.array(TIMES),
    )[0]
    curves = result.survival.query("group == 'treated = 1'").set_index("delta")
    assert ((curves.loc[DELTA, "lower"] < full) & (full < curves.loc[DELTA, "upper"])).all()
    assert curves.loc[0, "lower"].iloc[-1] > full[-1]


def test_a_conclusion_that_holds_has_no_tipping_point():
    assert tipping_points(
        pd.DataFrame({"delta": [0, 1], "lower": [1, 0.5], "upper": [2, 3]}), 0
    ).empty


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end": 7}, "past the last follow-up"),
        ({"lost": "status != 'censored'"}, "had an event"),
        ({"lost": "status == 'Lost'"}, "matches nothing"),
    ],
)
def test_refusals(trial, options, message):
    with pytest.raises(jf.InputError, match=message):
        trial[0].sensitivity([0], **{"lost": LOST, "end": 6} | options)


@pytest.mark.slow
def test_the_command(trial, tmp_path, capsys):
    trial[0].save(tmp_path / "fit.nc")
    options = [
        "--delta",
        "-1",
        "3",
        "--lost",
        LOST,
        "--end",
        "6",
        "--by",
        "treated",
        "--imputations",
        "2",
        "--term",
        "treated",
    ]
    assert (
        run(["sensitivity", str(tmp_path / "fit.nc"), *options, "--plot", str(tmp_path / "p.png")])
        == 0
    )
    assert "Tipping point" in capsys.readouterr().err
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
