"""A large study's whole draws of the random effects are held in single precision."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jointfit as jf

STORED = Path(__file__).parent / "stored"
pytestmark = pytest.mark.filterwarnings("ignore::jointfit.errors.ConvergenceWarning")


def with_draws_as(fit, dtype):
    """They are rounded to single precision in either case."""
    effects = fit._posterior.effects
    whole = effects.whole.astype("float32").astype(dtype)
    return jf.Fit(replace(fit._posterior, effects=effects._replace(whole=whole)))


def test_they_are_saved_and_loaded_as_they_are(tmp_path):
    fit = with_draws_as(jf.load(STORED / "format_5" / "fit.nc"), "float32")
    fit.save(tmp_path / "fit.nc")
    loaded = jf.load(tmp_path / "fit.nc")._posterior.effects.whole
    np.testing.assert_array_equal(loaded, fit._posterior.effects.whole, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["format_5", "format_4_curves", "format_3_histories"])
def test_whatever_reads_them_gives_what_it_does_in_double_precision(folder):
    stored = jf.load(STORED / folder / "fit.nc")
    single, double = (with_draws_as(stored, dtype) for dtype in ("float32", "float64"))
    for table in (lambda fit: fit.residuals().markers, lambda fit: fit.residuals().events):
        pd.testing.assert_frame_equal(table(single), table(double), rtol=1e-9)
    pd.testing.assert_frame_equal(single.check(), double.check(), rtol=1e-9)
