"""What the program writes: nothing is lost, and no patient's data leak."""

import os
import stat
import subprocess
import sys
import zlib

import numpy as np
import pytest
from support import LINE, cohort

import jointfit as jf
from jointfit.arrays import cache
from jointfit.cli.main import run

MODEL = f"""time = "t"
[markers.m]
formula = "{LINE} + I(lab == 'main')"
sigma = "~ I(kit %in% c('old'))"
[events.death]
formula = "Surv(end, status == 'dead') ~ stage + I(id == 'P7') + I(town != 'Ur') + value(m)"
baseline = "exponential"
"""
DATA = ["--visits", "v.csv", "--subjects", "s.csv"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs file modes and limits")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A fit whose every text column holds planted text that the formulas do not name."""
    folder, rng = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    visits, subjects = cohort(90, 5, lambda t, m, s: -3 + m)
    for table in (visits, subjects):
        table["id"] = np.where(table["id"] == 7, "P7", "SECRET" + table["id"].astype(str))
    visits["lab"] = rng.choice(["main", "SECRETlab"], len(visits))
    visits["kit"] = rng.choice(["old", "SECRETkit"], len(visits))
    subjects["status"] = np.where(subjects["died"], "dead", "SECRETstatus")
    subjects["town"] = rng.choice(["Ur", "SECRETtown", "SECRETvillage"], 90)
    subjects["stage"], subjects["name"] = rng.choice(["age <65", "age ≥65"], 90), "SECRETname"
    visits.to_csv(folder / "v.csv", index=False)
    subjects.to_csv(folder / "s.csv", index=False)
    (folder / "m.toml").write_text(MODEL)
    model = jf.JointModel.from_toml(folder / "m.toml")
    model.fit(visits, subjects, seed=1, progress=False).save(folder / "fit.nc")
    return folder


def command(folder, *arguments, before=None, **variables):
    return subprocess.run(
        [sys.executable, "-m", "jointfit", *arguments],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        preexec_fn=before,
    )


def test_no_planted_text_is_in_the_export_the_report_or_the_cache(home):
    fit = jf.load(home / "fit.nc")
    fit.export(home / "model.nc")
    fit.report(home / "report.html")
    assert (home / "fit.nc").read_bytes().count(b"SECRET") > 90
    shared = [(home / name).read_bytes() for name in ("model.nc", "report.html")]
    programs = [zlib.decompress(path.read_bytes()) for path in cache.folder().glob("[!.]*")]
    assert programs
    assert not any(b"SECRET" in content for content in shared + programs)


@posix
def test_files_with_patient_data_are_the_owners_alone(home, tmp_path):
    outputs = ["--out-visits", tmp_path / "v.csv", "--out-subjects", tmp_path / "s.csv"]
    plan = ["--subjects", home / "s.csv", "--schedule", home / "v.csv", "--follow-up", 5]
    assert run(list(map(str, ["simulate", home / "fit.nc", *plan, *outputs]))) == 0
    for path in (home / "fit.nc", tmp_path / "v.csv", tmp_path / "s.csv"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_simulation_does_not_replace_a_fit(home, tmp_path, capsys):
    jf.load(home / "fit.nc").save(other := tmp_path / "other.nc")
    outputs = ["--out-visits", other, "--out-subjects", tmp_path / "s.csv"]
    plan = ["--subjects", home / "s.csv", "--schedule", home / "v.csv", "--follow-up", 5]
    assert run(list(map(str, ["simulate", home / "fit.nc", *plan, *outputs]))) == 2
    assert "is a saved fit" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [other]


@posix
@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_full_disk_loses_neither_the_old_file_nor_the_run(home, tmp_path):
    def limit():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    (out := tmp_path / "fit.nc").write_bytes(b"old")
    done = command(home, "fit", "m.toml", *DATA, "--seed=1", f"--out={out}", before=limit)
    assert done.returncode == 2
    assert b"value(m)" in done.stdout
    assert b"--seed 1 and another --out" in done.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_level_prints_where_the_output_is_cp1252(home):
    done = command(home, "summary", "fit.nc", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0
    assert b"stage[age \\u226565]" in done.stdout


@posix
def test_the_cache_is_private_and_bounded(home, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 1_000_000)
    before = os.umask(0o002)
    try:
        (stale := cache.folder() / "stale").write_bytes(bytes(1_000_000))
        jf.load(home / "fit.nc").population_trajectory(np.arange(7), {"main": {"lab": "main"}})
    finally:
        os.umask(before)
    assert stat.S_IMODE(cache.folder().stat().st_mode) == 0o700
    assert not stale.exists()
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache.folder().iterdir()} == {0o600}
