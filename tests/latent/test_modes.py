"""Under a Student-t marker, a subject whose measurements disagree has two modes."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import LINE, MARKER_TRUTH, at_parameters, fitted, model_of, simulated

import jointfit as jf

MODEL = model_of("value(m)", jf.Marker(LINE, "student_t"), "exponential")
TRUTH = {"m": MARKER_TRUTH | {"sigma": 0.2, "nu": 3}, "death": {"Intercept": -4, "value(m)": 1}}
T, Y = np.array([0, 0.5, 1, 2]), np.log([15, 14, 0.8, 0.7])
A, B = np.meshgrid(np.linspace(-4, 6, 400), np.linspace(-3, 1.5, 400))


def cumulative(p, t):
    rate = p["death: value(m)"] * B
    return np.exp(p["death: Intercept"] + p["death: value(m)"] * A) * t * special.exprel(rate * t)


def weights(p, alive_at):
    """Of the subject's own intercept and slope, on a dense grid."""
    u, v = (A - p["m: Intercept"]) / p["m: sd(Intercept)"], (B - p["m: t"]) / p["m: sd(t)"]
    r, nu = p["m: cor(Intercept, t)"], p["m: nu"]
    log = -(u**2 - 2 * r * u * v + v**2) / (2 - 2 * r**2) - cumulative(p, alive_at)
    for t, y in zip(T, Y, strict=True):
        log += stats.t.logpdf(y, nu, A + B * t, p["m: sigma"])
    return special.softmax(log)


@pytest.fixture(scope="module")
def study():
    visits, subjects = simulated(MODEL, TRUTH, 150)[:2]
    odd = pd.DataFrame({"id": "odd", "t": T, "y": Y})
    alive = pd.DataFrame({"id": ["odd"], "end": 2.0, "died": 0})
    return pd.concat([visits, odd]), pd.concat([subjects[["id", "end", "died"]], alive])


def test_a_risk_takes_in_both_modes(study):
    p = {f"{part}: {term}": v for part, terms in TRUTH.items() for term, v in terms.items()}
    w = weights(p, 2)
    assert 0.05 < w[A > 1.3].sum() < 0.95
    exact = (w * -np.expm1(cumulative(p, 2) - cumulative(p, 5))).sum()
    odd = (table[table["id"] == "odd"] for table in study)
    found = at_parameters(MODEL, study, TRUTH).predict(*odd, landmark=2, horizon=5)
    assert found["risk"].item() == pytest.approx(exact, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_a_fit_visits_both_modes(study, seed):
    fit = fitted(MODEL, study, seed=seed)
    found = fit.random_effects().query("id == 'odd' and term == 'Intercept'")
    first, second = np.transpose(
        [
            [(w * (A - p["m: Intercept"]) ** k).sum() for k in (1, 2)]
            for _, p in fit.draws()[:: len(fit.draws()) // 50].iterrows()
            for w in [weights(p, 2)]
        ]
    )
    sd = np.sqrt(second.mean() - first.mean() ** 2)
    # The chains have about 200 effective draws of this subject, and the grid 50 of theta.
    error = 4 * np.sqrt(sd**2 / 200 + first.var() / 50)
    assert found["mean"].item() == pytest.approx(first.mean(), abs=error)
    assert found["sd"].item() == pytest.approx(sd, abs=error)
