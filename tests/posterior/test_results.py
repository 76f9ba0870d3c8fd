"""A fit's tables, its file, and the command line around them."""

import io
import json

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import LINE, cohort

import jointfit as jf
from jointfit.cli.main import run
from jointfit.cli.output import as_csv
from jointfit.posterior.storage import FORMAT_VERSION

MODEL = f"""time = "t"
[markers.m]
formula = "{LINE}"
[events.death]
formula = "Surv(end, died) ~ arm + value(m)"
baseline = "weibull"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    visits, subjects = cohort(200, 7, lambda t, m, s: -3.5 + m)
    visits.to_csv(folder / "v.csv", index=False)
    subjects.assign(arm=np.where(subjects["treated"], "new/é", "control")).to_csv(
        folder / "s.csv", index=False
    )
    (folder / "m.toml").write_text(MODEL)
    return folder


@pytest.fixture(scope="module")
def fit(folder):
    fit = jf.JointModel.from_toml(folder / "m.toml").fit(
        folder / "v.csv", folder / "s.csv", seed=1, progress=False
    )
    fit.save(folder / "fit.nc")
    return fit


def fit_command(folder, *options):
    return run(
        [
            str(a)
            for a in (
                "fit",
                folder / "m.toml",
                "--visits",
                folder / "v.csv",
                "--subjects",
                folder / "s.csv",
                *options,
            )
        ]
    )


def test_tables_describe_the_draws(fit):
    draws, summary = fit.to_arviz()["posterior"]["death"], fit.summary()
    assert list(summary) == [
        "submodel",
        "term",
        "mean",
        "sd",
        "lower",
        "upper",
        "ess_bulk",
        "ess_tail",
        "r_hat",
        "mcse",
    ]
    alpha, level, shape = (
        draws.sel({"death[term]": term}).values for term in ("value(m)", "Intercept", "shape")
    )
    row = summary.set_index("term").loc["value(m)"]
    assert row[["mean", "lower", "upper"]].tolist() == pytest.approx(
        [alpha.mean(), *np.quantile(alpha, [0.025, 0.975])]
    )
    ratios = fit.hazard_ratios().set_index("term")
    assert list(ratios.index) == ["arm[new/é]", "value(m)"]
    assert ratios.loc["value(m)", "hazard_ratio"] == pytest.approx(np.exp(np.median(alpha)))
    assert fit.baseline_hazard([3.0])["hazard"].item() == pytest.approx(
        np.median(shape * 3 ** (shape - 1) * np.exp(level))
    )
    with pytest.raises(jf.InputError, match="up to"):
        fit.baseline_hazard([100.0])


def test_random_effects_belong_to_their_ids(fit, folder):
    first = pd.read_csv(folder / "v.csv", dtype={"id": str}).query("t == 0")
    both = fit.random_effects().query("term == 'Intercept'").merge(first, on="id")
    assert len(both) == 200
    assert both["mean"].corr(both["y"]) > 0.9
    assert both["sd"].between(0.1, 0.35).all()  # one measurement alone gives 0.33


def test_a_saved_fit_comes_back_whole(fit, folder):
    loaded = jf.load(folder / "fit.nc")
    for table in ("summary", "hazard_ratios", "baseline_hazard", "random_effects", "priors"):
        pd.testing.assert_frame_equal(getattr(loaded, table)(), getattr(fit, table)())
    assert (loaded.model, loaded.audit, loaded.sampling) == (fit.model, fit.audit, fit.sampling)
    before, after = fit._posterior.study, loaded._posterior.study
    np.testing.assert_equal(vars(after), vars(before))
    with xr.open_datatree(folder / "fit.nc") as tree:
        assert tree.attrs["jointfit_format"] == FORMAT_VERSION
        assert tree["posterior"]["m"].dims[:2] == ("chain", "draw")


def test_cut_foreign_newer_and_tampered_files(fit, folder, tmp_path):
    whole, path = (folder / "fit.nc").read_bytes(), tmp_path / "other.nc"
    for content in (whole[: len(whole) // 2], b"id,t\n"):
        path.write_bytes(content)
        with pytest.raises(jf.InputError, match="not a complete jointfit fit"):
            jf.load(path)
    for key, change, message in [
        ("jointfit_format", lambda _: 99, "newer jointfit"),
        ("model", lambda text: text.replace("arm +", "exec('1') +"), "changed after it was"),
    ]:
        path.write_bytes(whole)
        with h5py.File(path, "r+") as file:
            file.attrs[key] = change(file.attrs[key])
        with pytest.raises(jf.InputError, match=message):
            jf.load(path)


def test_the_command_line_gives_pythons_numbers(fit, folder, tmp_path, capsys):
    assert fit_command(folder, "--out", tmp_path / "fit.nc", "--seed", 1, "--format", "csv") == 0
    printed = capsys.readouterr()
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(printed.out)), fit.summary())
    assert "events tied" in printed.err
    assert run(["summary", str(tmp_path / "fit.nc"), "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out) == fit.summary().to_dict("records")


def test_a_fit_that_failed_is_saved_and_says_so(folder, tmp_path, capsys):
    assert fit_command(folder, "--out", tmp_path / "fit.nc", "--seed", 1, "--draws", 20) == 1
    assert "NOT CONVERGED" in capsys.readouterr().out
    assert run(["summary", str(tmp_path / "fit.nc"), "--format", "csv"]) == 1
    assert "NOT CONVERGED" in capsys.readouterr().err
    with xr.open_datatree(tmp_path / "fit.nc") as tree:
        assert tree.attrs["converged"] == 0


@pytest.mark.parametrize(
    ("out", "message"),
    [("v.csv", "one of the inputs"), ("none/fit.nc", "Cannot write"), (".", "not a file")],
)
def test_a_bad_output_path_fails_before_sampling(folder, out, message, capsys):
    assert fit_command(folder, "--out", folder / out) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "measurements" not in printed


def test_nothing_but_a_fit_replaces_a_fit(fit, folder, tmp_path, capsys):
    fit.save(other := tmp_path / "other.nc")
    for command in ("export", "report"):
        assert run([command, str(folder / "fit.nc"), "--out", str(other)]) == 2
        assert "is a saved fit" in capsys.readouterr().err
    assert jf.load(other).audit == fit.audit
    for _ in range(2):
        fit.export(tmp_path / "model.nc")
    assert fit_command(folder, "--out", ".") == 2


def test_the_baseline_with_every_term_at_its_mean(fit):
    draws = fit.to_arviz()["posterior"]["death"].to_dataset("death[term]")
    centres = fit.constants["events"]["death"]["scaling"]
    level = draws["Intercept"] + sum(own[0] * draws[term] for term, own in centres.items())
    expected = np.median(np.exp(level) * draws["shape"] * 3 ** (draws["shape"] - 1))
    assert fit.baseline_hazard([3], centred=True)["hazard"].item() == pytest.approx(expected)
    assert centres["arm[new/é]"][0] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("baseline", "basline", "Did you mean 'baseline'"),
        ("[events", "[event", "Did you mean 'events'"),
        ('"t"', "t", "not valid TOML"),
        ('time = "t"', "", "needs 'time'"),
    ],
)
def test_a_bad_model_file(tmp_path, old, new, message, capsys):
    (tmp_path / "m.toml").write_text(MODEL.replace(old, new))
    assert fit_command(tmp_path, "--out", tmp_path / "fit.nc") == 2
    assert message in capsys.readouterr().err


def test_text_in_csv_cannot_become_a_spreadsheet_formula():
    risky = ["=1+1", "@SUM(1)", "+cmd", "-1+2", " =1", "a;=1+1"]
    table = pd.DataFrame({"=id": [*risky, "-", "-1.5"], "x": -1.0}).astype({"=id": "category"})
    found = pd.read_csv(io.StringIO(as_csv(table)))
    assert found["'=id"].tolist() == [*(f"'{text}" for text in risky[:-1]), "a;'=1+1", "-", "-1.5"]
    assert (found["x"] == -1).all()


@pytest.mark.slow
def test_demo(capsys):
    assert run(["demo", "--quiet"]) == 0
    assert "I(value(bili)**2)" in capsys.readouterr().out


def test_draws_are_a_table(fit):
    draws, summary = fit.draws(), fit.summary()
    assert not draws.duplicated(["chain", "draw"]).any()
    means = draws[summary["submodel"] + ": " + summary["term"]].mean()
    assert means.to_numpy() == pytest.approx(summary["mean"].to_numpy())
