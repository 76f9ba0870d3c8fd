"""A damaged checkpoint is never resumed from."""

import numpy as np
import pytest
from support import cohort, model_of

import jointfit as jf
from jointfit.sampling import checkpoint, running

pytestmark = pytest.mark.filterwarnings("ignore::jointfit.errors.ConvergenceWarning")


@pytest.mark.slow
def test_any_block_zeroed_is_refused_or_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "CHECKPOINT_SECONDS", 0)
    path, again = tmp_path / "checkpoint", tmp_path / "again"
    model_of("value(m)", baseline="exponential").fit(
        *cohort(30, 1, lambda t, m, s: -3 + m),
        checkpoint=path,
        chains=2,
        draws=32,
        seed=1,
        progress=False,
    )

    def resumed():
        checkpoint.save(*checkpoint.load(path, {}, None), {}, again)
        with np.load(again) as arrays:
            return dict(arrays)

    whole, expected, size = path.read_bytes(), resumed(), 64
    for start in range(0, len(whole), size):
        zeros = bytes(len(whole[start : start + size]))
        path.write_bytes(whole[:start] + zeros + whole[start + size :])
        try:
            arrays = resumed()
        except jf.InputError:
            continue
        np.testing.assert_equal(arrays, expected, f"with zeros from byte {start}")
