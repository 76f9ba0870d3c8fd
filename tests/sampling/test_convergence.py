"""The diagnostics against ArviZ's, and a subject who is stuck."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import signal
from support import cohort, fitted, model_of

import jointfit as jf
from jointfit.sampling.chain import Kept
from jointfit.sampling.convergence import Diagnostics


@pytest.mark.parametrize("memory", [-0.4, 0, 0.9])
def test_they_are_arvizs(memory):
    noise = np.random.default_rng(0).normal(size=(3, 4, 501))
    series = signal.lfilter([1], [1, -memory], noise)
    series[1], series[2, 0] = np.exp(series[1]), series[2, 0] + 0.5
    found = Diagnostics.of(np.moveaxis(series, 0, -1))
    assert found.r_hat == pytest.approx(array_stats.rhat(series), rel=1e-3)
    assert found.ess_bulk == pytest.approx(array_stats.ess(series), rel=0.01)
    tail = array_stats.ess(series, method="tail", prob=(0.05, 0.95))
    assert found.ess_tail == pytest.approx(tail, rel=0.01)
    assert found.mcse == pytest.approx(array_stats.mcse(series), rel=0.01)


def test_one_stuck_subject_fails_the_fit(monkeypatch):
    def stuck(kept, draws, effects):
        effects = np.array(effects)
        effects[..., 0, 7] = places.setdefault(id(kept), len(places)) + 1e-3 * effects[..., 0, 7]
        return add(kept, draws, effects)

    add, places = Kept.add, {}
    monkeypatch.setattr(Kept, "add", stuck)
    with pytest.warns(jf.ConvergenceWarning, match=r"random effects of 1 subject"):
        fit = fitted(model_of("value(m)"), cohort(200, 2, lambda t, m, s: -3.5 + m), max_draws=750)
    assert len(fit.problems) == 1
    assert fit.check().query("verdict == 'fail'")["check"].tolist() == [
        "R-hat of the random effects"
    ]
