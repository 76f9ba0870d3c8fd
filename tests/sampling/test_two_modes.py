"""A posterior with two modes, whose weights are known by symmetry."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jointfit as jf
from jointfit.sampling import running, stopping
from jointfit.sampling.convergence import effective_size

LEAN, WIDTH = 1.0, 1.5  # of the association's prior
PINNED = {
    "Intercept": "normal(0, 0.01)",
    "sigma": "lognormal(1.1, 0.05)",
    "sd(Intercept)": "lognormal(0, 0.05)",
}
MODEL = jf.JointModel(
    {"m": jf.Marker("y ~ 1 + (1 | id)", priors=PINNED)},
    {
        "death": jf.Event(
            "Surv(end, died) ~ value(m)",
            "exponential",
            priors={"value(m)": f"normal({LEAN}, {WIDTH})", "Intercept": "normal(0, 3)"},
        )
    },
    "t",
)


def mirrored(n=150):
    """Each subject has a twin with the opposite marker, so the likelihood is even in the sign."""
    rng = np.random.default_rng(0)
    end = rng.exponential(size=n) / np.exp(-1 + 1.6 * rng.normal(size=n))
    y, ids = 3.2 * rng.normal(size=n), np.arange(2 * n)
    subjects = pd.DataFrame({"id": ids, "end": np.tile(np.minimum(end, 20), 2)})
    visits = pd.DataFrame({"id": ids, "t": 0.0, "y": np.r_[y, -y]})
    return visits, subjects.assign(died=subjects["end"] < 20)


def fitted(**settings):
    return MODEL.fit(*mirrored(), seed=1, progress=False, **settings)


@pytest.fixture(scope="module")
def fit():
    return fitted()


def test_each_mode_has_the_weight_that_the_prior_gives_it(fit):
    draws = fit.to_arviz()["posterior"]["death"].sel({"death[term]": "value(m)"}).values
    assert np.mean(abs(draws) < 0.3) == 0  # no path crosses
    surprise = (draws > 0) - expit(2 * abs(draws) * LEAN / WIDTH**2)
    error = surprise.std() / np.sqrt(effective_size(surprise[None])[0])
    assert abs(surprise.mean()) < 3 * error < 0.06
    found = fit.check().set_index("check").loc["second mode: death: value(m)"]
    assert found["verdict"] == "warning"


def test_it_resumes_to_the_same_draws(fit, tmp_path, monkeypatch):
    def failing(group, kernel, tuning, until, tick):
        if until > 200:
            raise MemoryError
        return draw(group, kernel, tuning, until, tick)

    draw = stopping.draw
    monkeypatch.setattr(running, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(stopping, "draw", failing)
    with pytest.raises(MemoryError):
        fitted(checkpoint=tmp_path / "checkpoint")
    monkeypatch.undo()
    assert (tmp_path / "checkpoint").exists()
    resumed = fitted(checkpoint=tmp_path / "checkpoint")
    assert np.array_equal(resumed._posterior.values, fit._posterior.values)
