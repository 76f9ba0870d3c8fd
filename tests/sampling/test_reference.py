"""Posteriors against those of an independent program, through the command line."""

import io
from importlib.resources import files

import pandas as pd
import pytest
from support import MODELS, assert_meets_reference

from jointfit.cli.main import run


@pytest.mark.parametrize(
    ("case", "sampler", "draws"),
    [
        ("pbc_value", "hmc", 1000),
        pytest.param("pbc_square", "hmc", 1000, marks=pytest.mark.slow),
        pytest.param("pbc_centred", "hmc", 1000, marks=pytest.mark.slow),
        pytest.param("pbc_competing", "hmc", 1000, marks=pytest.mark.slow),
        pytest.param("pbc_three", "hmc", 1000, marks=pytest.mark.slow),
        pytest.param("pbc_value", "nuts", 1000, marks=pytest.mark.slow),
        pytest.param("pbc_square", "nuts", 1000, marks=pytest.mark.slow),
        pytest.param("pbc_square", "metropolis", 4000, marks=pytest.mark.slow),
        ("cgd_frailties", "hmc", 1500),
        pytest.param("oak_states", "hmc", 1000, marks=pytest.mark.slow),
        pytest.param("oak_growth", "hmc", 2000, marks=pytest.mark.slow),
        pytest.param("pbc_knee", "hmc", 2000, marks=pytest.mark.slow),
        pytest.param("centres_value", "hmc", 1000, marks=pytest.mark.slow),
        pytest.param("centres_value", "nuts", 1000, marks=pytest.mark.slow),
    ],
)
def test_reference_posterior(case, sampler, draws, tmp_path, capsys):
    folder = files("jointfit.data") / case.partition("_")[0]
    paths = [f"--{table.stem}={table}" for table in folder.glob("*.csv")]
    paths += ["--out", tmp_path / "fit.nc"]
    options = ["--sampler", sampler, "--draws", draws, "--seed", 1, "--format", "csv", "--quiet"]
    assert run(list(map(str, ["fit", MODELS / f"{case}.toml", *paths, *options]))) == 0
    assert_meets_reference(pd.read_csv(io.StringIO(capsys.readouterr().out)), case)
    if sampler == "hmc":
        assert run(["check", str(tmp_path / "fit.nc")]) == 0
