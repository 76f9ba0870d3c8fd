"""Event times against the closed-form inverse of the cumulative hazard."""

import numpy as np
import pytest
from support import MARKER_TRUTH, model_of, simulated

from jointfit.simulate import histories
from jointfit.simulate.event_times import event_times


def simulated_with_its_exponentials(monkeypatch, model, hazard):
    exponentials = []

    def spy(batch, start, end, exponential, *rest):
        exponentials.append(exponential[0])
        return event_times(batch, start, end, exponential, *rest)

    monkeypatch.setattr(histories, "event_times", spy)
    return simulated(model, {"death": hazard}, 2000, follow_up=8), exponentials[0]


def assert_times_are(study, exact):
    assert (study.subjects["died"].to_numpy() == (exact <= 8)).all()
    assert study.subjects["end"].to_numpy() == pytest.approx(np.minimum(exact, 8), rel=1e-4)


@pytest.mark.parametrize("shape", [0.3, 1, 3])
def test_a_power_of_time(monkeypatch, shape):
    intercept = -shape * np.log(6)
    study, exponential = simulated_with_its_exponentials(
        monkeypatch, model_of("1"), {"Intercept": intercept, "shape": shape}
    )
    assert_times_are(study, (exponential / np.exp(intercept)) ** (1 / shape))


def test_a_hazard_that_rises_or_falls_with_each_subjects_line(monkeypatch):
    model = model_of("value(m)", baseline="exponential")
    study, exponential = simulated_with_its_exponentials(
        monkeypatch, model, {"Intercept": -3, "value(m)": 2}
    )
    start = MARKER_TRUTH["Intercept"] + study.random_effects.to_numpy()[:, 0]
    slope = MARKER_TRUTH["t"] + study.random_effects.to_numpy()[:, 1]
    growth = 1 + 2 * slope * exponential / np.exp(-3 + 2 * start)
    exact = np.where(growth > 0, np.log(np.abs(growth)) / (2 * slope), np.inf)
    assert_times_are(study, exact)
