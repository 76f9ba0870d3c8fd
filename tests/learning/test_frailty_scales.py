"""The scale of a term in a frailty, which counts as standard normal."""

import numpy as np
import pytest

import jointfit as jf


def test_the_only_frailty_may_be_squared():
    rows = jf.datasets.cgd()
    is_last = rows["id"] != rows["id"].shift(-1)
    rows["died"] = is_last & (rows["infection"] == 0) & (rows["id"] % 4 == 0)
    frailty = "random(infection, 'Intercept')"
    events = {
        "infection": jf.Event("Surv(start, stop, infection) ~ (1 | id)", "weibull", recurrent=True),
        "death": jf.Event(f"Surv(start, stop, died) ~ {frailty} + I({frailty}^2)", "weibull"),
    }
    scaling = jf.JointModel(events=events).constants(rows)["events"]["death"]["scaling"]
    (centre, scale, *_), (mean_square, *_) = scaling.values()
    np.testing.assert_allclose([centre, scale], [0, 1], atol=1e-9)
    assert mean_square == pytest.approx(1)
