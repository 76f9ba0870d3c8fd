"""Under a square, a late event after one visit is explained by a rise or by a fall."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import MARKER_TRUTH, fitted, model_of, simulated

SQUARE = "I(value(m)**2)"
MODEL = model_of(SQUARE, baseline="exponential")
MARKER = MARKER_TRUTH | {"Intercept": 0, "t": 0.03, "sd(t)": 0.25, "cor(Intercept, t)": 0}
TRUTH = {"m": MARKER, "death": {"Intercept": -6, SQUARE: 0.8}}
A, B = np.meshgrid(np.linspace(-2, 2, 120), np.linspace(-1, 1, 500))
END = 9.0


def log_joint(p, y):
    """Of a subject's data and their own intercept and slope, on a dense grid."""

    def log_hazard(t):
        return p["death: Intercept"] + p[f"death: {SQUARE}"] * (A + B * t) ** 2

    nodes, weights = np.polynomial.legendre.leggauss(30)
    cumulative = END / 2 * weights @ np.exp([log_hazard(END * (u + 1) / 2).ravel() for u in nodes])
    sd, r = np.array([p["m: sd(Intercept)"], p["m: sd(t)"]]), p["m: cor(Intercept, t)"]
    effects = stats.multivariate_normal(
        [p["m: Intercept"], p["m: t"]], np.outer(sd, sd) * [[1, r], [r, 1]]
    )
    found = effects.logpdf(np.dstack([A, B])) + stats.norm.logpdf(y, A, p["m: sigma"])
    return found + log_hazard(END) - cumulative.reshape(A.shape)


def with_odd(values):
    visits, subjects = simulated(MODEL, TRUTH, 300)[:2]
    ids = [f"odd{k}" for k in range(len(values))]
    return (
        pd.concat([visits, pd.DataFrame({"id": ids, "t": 0.0, "y": values})]),
        pd.concat(
            [subjects[["id", "end", "died"]], pd.DataFrame({"id": ids, "end": END, "died": 1})]
        ),
    )


def test_a_likelihood_takes_in_both_modes():
    p = {f"{part}: {term}": v for part, terms in TRUTH.items() for term, v in terms.items()}
    values = np.linspace(-0.8, 0.8, 9)
    found = MODEL.log_likelihood(*with_odd(values), parameters=TRUTH).set_index("id")
    cell = (A[0, 1] - A[0, 0]) * (B[1, 0] - B[0, 0])
    exact = [special.logsumexp(log_joint(p, y), b=cell) for y in values]
    odd = found["log_likelihood"][[f"odd{k}" for k in range(9)]]
    assert odd.tolist() == pytest.approx(exact, abs=0.005)


def test_a_fit_visits_both_modes():
    fit = fitted(MODEL, with_odd([0.0]))
    found = fit.random_effects().query("id == 'odd0' and term == 't'")
    first, second = np.transpose(
        [
            [(w * (B - p["m: t"]) ** k).sum() for k in (1, 2)]
            for _, p in fit.draws()[:: len(fit.draws()) // 20].iterrows()
            for w in [special.softmax(log_joint(p, 0.0))]
        ]
    )
    sd = np.sqrt(second.mean() - first.mean() ** 2)
    # The chains have about 50 effective draws of this subject, and the grid 20 of theta.
    error = 3 * np.sqrt(sd**2 / 50 + first.var() / 20)
    assert found["mean"].item() == pytest.approx(first.mean(), abs=error)
    assert found["sd"].item() == pytest.approx(sd, abs=error)
