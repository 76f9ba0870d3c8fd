"""A saved fit is not lost to a worse one, and is never read with other numbers."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import jointfit as jf
from jointfit.cli.main import run
from jointfit.errors import INTERRUPTED
from jointfit.sampling.convergence import Diagnostics

pytestmark = pytest.mark.filterwarnings("ignore::jointfit.errors.ConvergenceWarning")
STORED = Path(__file__).parent / "stored" / "format_4" / "fit.nc"


@pytest.fixture(scope="module")
def fits():
    """The same draws, as a fit that converged, one that did not, and one that was interrupted."""
    posterior = jf.load(STORED)._posterior
    fine = Diagnostics(*np.array([[1000], [1000], [1], [0]]).repeat(len(posterior.names), 1))
    faults = {"good": [], "diverged": ["3 transition(s) diverged"], "partial": [INTERRUPTED]}
    return {
        name: jf.Fit(replace(posterior, diagnostics=fine, record=posterior.record | {"faults": f}))
        for name, f in faults.items()
    }


@pytest.mark.parametrize(
    ("worse", "beside"), [("partial", "keep.interrupted.nc"), ("diverged", "keep.unconverged.nc")]
)
def test_the_command_keeps_a_good_fit(fits, worse, beside, tmp_path, monkeypatch, capsys):
    fits["good"].save(out := tmp_path / "keep.nc")
    before = out.read_bytes()
    (model := tmp_path / "m.toml").write_text('[events.death]\nformula = "Surv(end, died) ~ x"')
    monkeypatch.setattr(jf.JointModel, "fit", lambda *_, **__: fits[worse])
    assert run(["fit", str(model), "--out", str(out)]) == 1
    assert out.read_bytes() == before
    assert beside in capsys.readouterr().err
    assert jf.load(tmp_path / beside).problems == fits[worse].problems


def test_python_replaces_only_what_got_no_further(fits, tmp_path):
    path = tmp_path / "model.nc"
    for name in ("partial", "partial", "diverged"):
        fits[name].export(path)
    with pytest.raises(jf.InputError, match=r"saved as .*model\.interrupted\.nc"):
        fits["partial"].export(path)
    assert jf.load(path).problems == fits["diverged"].problems
    for _ in range(2):
        fits["good"].export(path)
    assert jf.load(path).converged
    assert len(list(tmp_path.iterdir())) == 2


def contents(path):
    found = jf.load(path)._estimates
    parts = vars(found) | {
        "frozen": [found.frozen.spec.to_dict(), found.frozen.constants.to_dict()]
    }
    return json.dumps(parts, default=lambda x: x.tolist() if hasattr(x, "tolist") else vars(x))


def blocks_that_mislead(path, size):
    """Where zeros give a file that loads, but not as it was saved."""
    whole, expected, misleading = path.read_bytes(), contents(path), []
    for start in range(0, len(whole), size):
        block = whole[start : start + size]
        if any(block):
            path.write_bytes(whole[:start] + bytes(len(block)) + whole[start + size :])
            try:
                misleading += [start] * (contents(path) != expected)
            except jf.InputError:
                continue
    return misleading


def test_an_export_with_any_block_zeroed_is_refused(fits, tmp_path):
    fits["good"].export(path := tmp_path / "model.nc")
    assert blocks_that_mislead(path, 2048) == []


@pytest.mark.parametrize("size", [512, 4096])
def test_a_fit_with_any_block_zeroed_is_refused(fits, size, tmp_path):
    fits["good"].save(path := tmp_path / "fit.nc")
    assert blocks_that_mislead(path, size) == []


@pytest.mark.parametrize("text", [b"Bilirubin (mg/dL)", b"female", b"measurements used"])
def test_one_changed_letter_is_refused(fits, text, tmp_path):
    fits["good"].save(path := tmp_path / "fit.nc")
    path.write_bytes(path.read_bytes().replace(text, b"x" + text[1:], 1))
    with pytest.raises(jf.InputError, match="damaged"):
        jf.load(path)


def test_a_damaged_fit_can_be_replaced(fits, tmp_path):
    fits["good"].save(path := tmp_path / "fit.nc")
    whole = path.read_bytes()
    start = whole.index(b"GCOL") + 16  # the first text, over which HDF5 would loop for ever
    path.write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
    fits["diverged"].save(path)
    assert jf.load(path).problems == fits["diverged"].problems


def test_other_programs_get_hdf5s_checksums(fits, tmp_path):
    fits["good"].save(path := tmp_path / "fit.nc")
    with h5py.File(path) as file:
        names = ("posterior/death", "random_effects/draws", "data/records/exit")
        assert all(file[name].fletcher32 for name in names)
