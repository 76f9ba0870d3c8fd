"""A population's average says when its integral is too rough."""

import pytest
from support import MARKER_TRUTH, at_truth, model_of

import jointfit as jf
from jointfit.predict import populations


def test_too_few_people_are_warned_of_and_then_refused(monkeypatch):
    truth = {"m": MARKER_TRUTH, "death": {"Intercept": -3, "value(m)": 3}}
    model = at_truth(model_of("value(m)", baseline="exponential"), truth)
    accurate = model.population_survival([1, 2])["estimate"]
    monkeypatch.setattr(populations, "_MOST_PEOPLE", 16)
    monkeypatch.setattr(populations, "_USELESS", 1.0)
    with pytest.warns(UserWarning, match="integrated only to about"):
        rough = model.population_survival([1, 2])["estimate"]
    assert abs(rough - accurate).max() > 0.002
    monkeypatch.setattr(populations, "_USELESS", populations.ROUGH)
    with pytest.raises(jf.InputError, match="integrated only to about"):
        model.population_survival([1, 2])
