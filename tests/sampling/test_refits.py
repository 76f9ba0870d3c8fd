"""Refits, which start from an earlier fit or warm up briefly, against fits made from nothing."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import LINE, MARKER_TRUTH

import jointfit as jf
from jointfit.learning.learn import learn, pilot_for
from jointfit.posterior.drawing import Earlier, draw_again
from jointfit.sampling import warm_up
from jointfit.sampling.accuracy import TOLERANCE
from jointfit.sampling.refit import Refit
from jointfit.sampling.run import sample
from jointfit.sampling.settings import Settings
from jointfit.sampling.stopping import SLOW

pytestmark = pytest.mark.slow

EVENT = jf.Event("Surv(end, died) ~ treated + value(m)", "weibull")
MODEL = jf.JointModel({"m": jf.Marker(LINE)}, {"death": EVENT}, "t")
HAZARD = {"Intercept": -2.5, "shape": 1.2, "treated": -0.3, "value(m)": 0.7}
TRUTH = {"m": MARKER_TRUTH, "death": HAZARD}
PLAN = {"visits": [0, 1, 2, 4], "follow_up": 5}


def posterior_of(count):
    people = pd.DataFrame({"treated": np.arange(count) % 2})
    study = MODEL.simulate(people, TRUTH, seed=1, **PLAN)
    return MODEL.fit(study.visits, study.subjects, seed=1, progress=False)._posterior


def assert_same_posterior(first, second, allowed=0.0):
    """To 4 Monte Carlo errors, and what each sampler is `allowed` in posterior SDs."""
    sd = second.values.std((0, 1))
    error = np.hypot(first.diagnostics.least_ess**-0.5, second.diagnostics.least_ess**-0.5)
    gap = abs(first.values.mean((0, 1)) - second.values.mean((0, 1))) / sd
    assert (gap < 4 * error + 2 * allowed).all()
    assert (abs(np.log(first.values.std((0, 1)) / sd)) < 4 * error / 2**0.5 + 2 * allowed).all()


def test_a_fold_keeps_nothing_of_its_start():
    first = posterior_of(8000)
    training = first.study.of(np.arange(6000))
    frozen, pilot = learn(first.frozen.spec, training)
    settings = Settings(seed=2, draws=2000, progress=False)
    cold = sample(frozen, training, pilot, settings)
    earlier = Earlier.of(first)
    misleading = earlier._replace(refit=Refit(earlier.refit.means + 5 * first.pooled.std(0)))
    for start in (earlier, misleading):
        warm = draw_again(frozen, training, pilot, replace(settings, seed=3), start)
        assert max(warm.record["marginal_error"].values()) < TOLERANCE
        assert_same_posterior(warm, cold, TOLERANCE)


def test_a_hasty_warm_up_gives_the_same_posterior_or_adapts_again(monkeypatch):
    full = posterior_of(400)
    arguments = full.frozen, full.study, pilot_for(full.frozen, full.study)
    settings = Settings(seed=2, chains=2, draws=1000, progress=False)
    assert_same_posterior(sample(*arguments, settings, refit=Refit()), full)

    settled = warm_up.settled

    def with_a_narrow_direction(*given):
        kernel, metric = settled(*given)
        scales = np.append(np.ones(len(metric.cholesky) - 1), 0.1)
        return kernel, metric._replace(cholesky=metric.cholesky * scales)

    monkeypatch.setattr(warm_up, "settled", with_a_narrow_direction)
    mended = sample(*arguments, settings, refit=Refit())
    assert mended.record["adaptations"] == [SLOW]
    assert_same_posterior(mended, full)


def test_power_is_the_same_however_its_trials_are_run():
    plan = PLAN | {"of": "treated", "replicates": 4, "keep_draws": True, "progress": False}
    with ThreadPoolExecutor(1) as in_turn:
        expected = MODEL.power(400, TRUTH, executor=in_turn, **plan)
    pd.testing.assert_frame_equal(MODEL.power(400, TRUTH, **plan), expected, check_exact=True)
