"""Large studies: shared nodes, ragged visits, batched chains, several processes, and resuming."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from support import (
    LINE,
    MARKER_TRUTH,
    Likelihood,
    assert_recovers,
    cohort,
    fitted,
    model_of,
    simulated,
    value_and_gradient,
)

import jointfit as jf
from jointfit.arrays import blocks, layout
from jointfit.arrays.compiling import compiled
from jointfit.arrays.devices import Placement
from jointfit.catalog.backend import float64
from jointfit.cli.main import run as command
from jointfit.sampling import resources, stopping
from jointfit.sampling.target import Program

MODEL = model_of("treated + value(m)")
TRUTH = {
    "m": MARKER_TRUTH,
    "death": {"Intercept": -3.5, "shape": 0.8, "treated": -0.4, "value(m)": 1},
}


@pytest.fixture(scope="module")
def small():
    return cohort(120, 21, lambda t, m, s: -3 + m)


@pytest.fixture(scope="module")
def plain(small):
    return fitted(MODEL, small)


def assert_same_posterior(a, b):
    a, b = a.summary(), b.summary()
    assert ((a["mean"] - b["mean"]).abs() < 4 * np.hypot(a["mcse"], b["mcse"])).all()
    assert (
        np.abs(np.log(a["sd"] / b["sd"])) < 4 * np.sqrt(0.5 / a["ess_tail"] + 0.5 / b["ess_tail"])
    ).all()


@pytest.mark.slow
def test_a_cohort_with_shared_nodes_recovers_its_truth_and_each_subjects_effects():
    study = simulated(MODEL, TRUTH, 4200)
    fit = fitted(MODEL, study)
    assert fit.sampling["rule"]["shared"]
    assert_recovers(fit, TRUTH)
    effects = fit.random_effects().query("term == 'Intercept'")
    errors = (
        effects["mean"] - study.random_effects.loc[effects["id"], "m:Intercept"].to_numpy()
    ) / effects["sd"]
    assert errors.std() == pytest.approx(1, abs=0.06)
    assert "fail" not in set(fit.check()["verdict"])


def test_a_cohorts_moves_keep_the_posterior_and_resume(small, plain, tmp_path, monkeypatch):
    """So small a study is the hard case: theta moves far from where the subjects were centred."""

    def interrupted(group, kernel, tuning, until, tick):
        if until > 200:
            raise KeyboardInterrupt
        return draw(group, kernel, tuning, until, tick)

    monkeypatch.setattr(layout, "LARGE_FROM", 100)
    fit, draw = fitted(MODEL, small, seed=2), stopping.draw
    assert_same_posterior(plain, fit)
    a, b = plain.random_effects(), fit.random_effects()
    # Each mean has an error of at most sd / sqrt(400), in either fit.
    assert ((a["mean"] - b["mean"]).abs() < 4.5 * a["sd"] * (2 / 400) ** 0.5).all()
    monkeypatch.setattr(stopping, "draw", interrupted)
    with pytest.warns(jf.ConvergenceWarning, match="interrupted"):
        fitted(MODEL, small, seed=2, checkpoint=tmp_path / "c")
    monkeypatch.setattr(stopping, "draw", draw)
    resumed = fitted(MODEL, small, seed=2, checkpoint=tmp_path / "c")
    assert np.array_equal(resumed._posterior.values, fit._posterior.values)


@pytest.mark.parametrize("baseline", ["weibull", "piecewise", "pspline"])
def test_shared_nodes_converge_to_each_subjects_own(baseline, small, monkeypatch):
    monkeypatch.setattr(layout, "LARGE_FROM", 100)
    case = Likelihood(model_of("value(m)", baseline=baseline), *small)
    case.layout = layout.Layout.for_fitting(case.frozen, case.study)
    rule, b = case.layout.initial_rule(), np.random.default_rng(0).normal(0, 0.15, (2, 120))
    values = case.values({"m:t": 0.2, "death:value(m)": 1}) + 0.1
    assert rule.shared
    exact = case.cumulative(values, b, replace(rule.own_nodes(), panels=16))
    assert case.cumulative(values, b, replace(rule, panels=16)) == pytest.approx(exact, rel=1e-6)


def test_one_subject_with_many_visits_does_not_pad_the_rest(small):
    visits, subjects = small
    many = pd.DataFrame(
        {"id": 0, "t": np.linspace(0, subjects["end"][0], 2000), "y": np.sin(np.arange(2000))}
    )
    model = model_of("value(m)", jf.Marker("y ~ t + dose + (t | id)", "student_t"))
    case = Likelihood(
        model, pd.concat([visits.assign(dose=0.0), many.assign(dose=many["y"])]), subjects
    )
    block = case.target().blocks
    assert block.visits["m"].live.size < 2 * (len(visits) + 2000)
    assert block.risks[0].span.weights.size < 2 * case.rule.nodes * (120 + 2000)


@pytest.mark.slow
def test_batched_chains_and_blocks_give_the_same_posterior(small, plain, monkeypatch):
    monkeypatch.setattr(Placement, "available", lambda _: Placement(batched=True))
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 64)
    assert_same_posterior(plain, fitted(MODEL, small, seed=2, chains=2))


def python(folder, code, **variables):
    path = os.pathsep.join(
        [*map(str, Path(__file__).parents[:2]), os.environ.get("PYTHONPATH", "")]
    )
    environment = os.environ | {"PYTHONPATH": path} | variables
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)], cwd=folder, env=environment
    )


@pytest.fixture(scope="module")
def folder(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    for name, table in zip("vs", small, strict=True):
        table.to_csv(folder / f"{name}.csv", index=False)
    hazard = MODEL.events["death"].formula
    (folder / "m.toml").write_text(
        f'time = "t"\n[markers.m]\nformula = "{LINE}"\n[events.death]\nformula = '
        f'"{hazard}"\nbaseline = "weibull"'
    )
    return folder


FIT = ["fit", "m.toml", "--visits", "v.csv", "--subjects", "s.csv", "--seed", "1", "--quiet"]


def density_and_gradient(placement):
    case = Likelihood(MODEL, *cohort(120, 21, lambda t, m, s: -3 + m))
    own, rng = blocks.Blocks(120, placement=placement), np.random.default_rng(0)
    target = case.target(replace(case.layout, blocks=own))
    with float64():
        target = target._replace(
            blocks=placement.put(target.blocks), site=placement.put(target.site)
        )
        point = 0.2 * rng.normal(size=case.form.size), own.pack(rng.normal(size=(2, 120)))
        program = Program(case.form, placement)
        value, in_theta, in_z = compiled(value_and_gradient)(program, target, *point)
    held = sum(shard.data.sum() for shard in target.blocks.real.addressable_shards)
    return np.hstack([held, value, in_theta, own.unpack(in_z).ravel()])


def marginal_means():
    """Of the parameters, and of every subject's effects."""
    fit = fitted(MODEL, simulated(MODEL, TRUTH, 8000))
    assert fit.sampling["sampler"] == "marginal"
    return np.append(fit.summary()["mean"], fit.random_effects()["mean"])


@pytest.mark.slow
def test_two_processes_each_hold_half_of_the_subjects(folder, plain):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*FIT[:6], "--quiet", "--seed=2", "--chains=2", "--out=two.nc", "--distributed"]
    code = f"""
        import jax, numpy, test_scale
        from jointfit.cli.main import run
        test_scale.layout.LARGE_FROM, usual = 100, test_scale.layout.LARGE_FROM
        assert run({command}) == 0
        test_scale.layout.LARGE_FROM = usual
        found = test_scale.density_and_gradient(test_scale.Placement.available(120))
        numpy.save(f"part{{jax.process_index()}}", found)
        numpy.save(f"cohort{{jax.process_index()}}", test_scale.marginal_means())
    """
    processes = [
        python(
            folder,
            code,
            JAX_COORDINATOR_ADDRESS=address,
            JOINTFIT_PROCESSES="2",
            JOINTFIT_RANK=str(k),
        )
        for k in (0, 1)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    alone, parts = (
        density_and_gradient(Placement()),
        [np.load(folder / f"part{k}.npy") for k in (0, 1)],
    )
    assert [part[0] for part in parts] == [64, 56]
    for part in parts:
        assert part[1:] == pytest.approx(alone[1:], rel=1e-11, abs=1e-11)
    assert_same_posterior(plain, jf.load(folder / "two.nc"))
    # The marginal sampler takes the same random numbers, and only its sums are in another order.
    first, second = (np.load(folder / f"cohort{k}.npy") for k in (0, 1))
    assert np.array_equal(first, second)
    assert first == pytest.approx(marginal_means(), abs=0.002)


KILLS = {
    "in warm-up": "warm_up.adapt = after(10, warm_up.adapt)",
    "in sampling": "stopping.draw = after(14, stopping.draw)",
    "during a write": "numpy.savez = after(6, numpy.savez, lambda f, **_: f.write(bytes(10**5)))",
}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("when", KILLS)
def test_a_killed_fit_resumes_to_the_same_draws(when, folder, plain, monkeypatch, capsys):
    code = f"""
        import itertools, os, signal, numpy
        from jointfit.cli import main
        from jointfit.sampling import running, stopping, warm_up

        def after(count, function, last=lambda *_, **__: None):
            calls = itertools.count(1)
            def counted(*args, **keywords):
                if next(calls) == count:
                    last(*args, **keywords)
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **keywords)
            return counted

        running.CHECKPOINT_SECONDS = 0
        {KILLS[when]}
        main.run({[*FIT, "--out", "killed.nc"]})
    """
    assert python(folder, code).wait(300) == -signal.SIGKILL
    monkeypatch.chdir(folder)
    assert command([*FIT[:-1], "--out", "killed.nc"]) == 0
    assert "Resuming" in capsys.readouterr().err
    resumed = jf.load("killed.nc")
    assert np.array_equal(resumed._posterior.values, plain._posterior.values)
    assert resumed.random_effects().equals(plain.random_effects())
    assert not (folder / "killed.nc.checkpoint").exists()


def test_ctrl_c_keeps_the_draws_and_a_checkpoint_that_refuses_anything_else(
    small, plain, tmp_path, monkeypatch
):
    def interrupted(group, kernel, tuning, until, tick):
        if until > 200 and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))
        return draw(group, kernel, tuning, until, tick)

    draw, sent, path = stopping.draw, [], tmp_path / "checkpoint"
    monkeypatch.setattr(stopping, "draw", interrupted)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.warns(jf.ConvergenceWarning, match="interrupted"):
        partial = fitted(MODEL, small, checkpoint=path, threads=1)._posterior.values
    monkeypatch.undo()
    assert 125 <= partial.shape[1] <= 250
    assert np.allclose(partial, plain._posterior.values[:, : partial.shape[1]], rtol=1e-12)
    for model, study, settings, message in [
        (MODEL, (small[0][1:], small[1]), {}, "other data"),
        (model_of("value(m)"), small, {}, "another model"),
        (MODEL, small, {"draws": 50}, "other settings"),
        (MODEL, small, {"seed": 5}, "another seed"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            fitted(model, study, checkpoint=path, **settings)
    assert np.array_equal(
        fitted(MODEL, small, checkpoint=path)._posterior.values, plain._posterior.values
    )
    path.write_text("notes")
    with pytest.raises(jf.InputError, match="not a jointfit checkpoint"):
        fitted(MODEL, small, checkpoint=path)


def test_the_thread_bound_holds_and_changes_no_draw(small, plain, monkeypatch):
    names, draw = set(), stopping.draw
    monkeypatch.setattr(
        stopping, "draw", lambda *args: (names.add(threading.get_ident()), draw(*args))
    )
    monkeypatch.setenv("JOINTFIT_THREADS", "1")
    assert np.array_equal(fitted(MODEL, small)._posterior.values, plain._posterior.values)
    assert len(names) == 1


def test_a_job_too_large_for_memory_is_refused_with_the_estimate(small, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda _: 2e9)
    with pytest.raises(
        jf.InputError, match=r"needs about 3\.2 GB more memory, and 2\.0 GB is free"
    ):
        fitted(MODEL, small, draws=1_000_000)


def test_compiled_code_holds_no_data(small):
    programs = []
    for shift in (0, 0.123):
        case = Likelihood(
            MODEL,
            small[0].assign(y=small[0]["y"] + shift),
            small[1].assign(end=small[1]["end"] + shift),
        )
        with float64():
            point = np.zeros(case.form.size), np.zeros((1, 2, 120))
            programs.append(
                jax.jit(value_and_gradient, static_argnums=0)
                .lower(Program(case.form, Placement()), case.target(), *point)
                .as_text()
            )
    assert programs[0] == programs[1]
