"""Compiled code is reused only for what it was compiled from."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from support import MARKER_TRUTH, at_parameters, cohort, model_of

import jointfit as jf
from jointfit.arrays import cache
from jointfit.arrays.compiling import compiled
from jointfit.structure.form import Form

EMPTY = Form((), (), (), (), (), (), (), (), 0, (), 0, 0)
X = np.array([1.0, 500.0])
FACTOR = 1.0


@pytest.fixture(autouse=True)
def _an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))


def times_a_global(x):
    return FACTOR * x


def applying(function):
    """The function in compiled code, as each new fit calls it, and a list of its traces."""
    traces, functions = [], (("f", function),)
    program = compiled(lambda form, x: traces.append(1) or dict(form.functions)["f"](x))
    return lambda: program(replace(EMPTY, functions=functions), X).tolist(), traces


def test_a_function_that_reads_a_global(monkeypatch):
    run, traces = applying(times_a_global)
    assert run() == run() == [1, 500]
    assert len(traces) == 1
    monkeypatch.setitem(globals(), "FACTOR", 1 + 1e-12)
    assert run() == (X * (1 + 1e-12)).tolist()


def test_a_function_that_reads_a_threshold_an_array_or_another_function():
    given = {"cap": 100.0, "weights": np.ones(2), "inner": jnp.abs}
    run, _ = applying(lambda x: given["inner"](jnp.minimum(x, given["cap"])) * given["weights"])
    assert run() == [1, 100]
    given["cap"] = 200.0
    assert run() == [1, 200]
    given["weights"][0] = 3
    assert run() == [3, 200]
    given["inner"] = jnp.negative
    assert run() == [-3, -200]


@pytest.mark.slow
def test_a_second_fit_follows_the_changed_global(monkeypatch):
    tables = cohort(150, 1, lambda t, m, s: -3.5 + m)
    model = model_of("f(value(m))", baseline="exponential", functions={"f": times_a_global})

    def association():
        fit = model.fit(*tables, seed=1, progress=False)
        return fit.summary().set_index("term").loc["f(value(m))"]

    first = association()
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    assert 2 * association()["mean"] == pytest.approx(first["mean"], abs=6 * first["mcse"])


def test_a_fit_refuses_a_function_that_has_changed_since(monkeypatch, tmp_path):
    tables = cohort(40, 1, lambda t, m, s: -3.5 + m)
    model = model_of("f(value(m))", baseline="exponential", functions={"f": times_a_global})
    truth = {"m": MARKER_TRUTH, "death": {"Intercept": -3.5, "f(value(m))": 1}}
    fit = at_parameters(model, tables, truth)
    fit.export(path := tmp_path / "model.nc")
    assert len(jf.load(path, {"f": lambda x: x}).population_trajectory([1])) == 1
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    for changed in (fit, jf.load(path, {"f": jnp.tanh})):
        assert len(changed.hazard_ratios()) == 1
        with pytest.raises(jf.InputError, match=r"'f\(value\(m\)\)' does not compute what it did"):
            changed.predict(*tables, landmark=1, horizon=2)


def count_of_programs(*statics):
    for static in statics:
        compiled(lambda static, x: x + 1)(static, X)
    return len(list(cache.folder().iterdir()))


def test_addresses_in_capitals_do_not_miss():
    class AsOnWindows:
        def __init__(self, address):
            self.address = address

        def __repr__(self):
            return f"<function density at 0x{self.address:016X}>"

    assert count_of_programs((EMPTY, AsOnWindows(0x1AB0)), (EMPTY, AsOnWindows(0x2FE0))) == 1


def test_another_jaxlib_compiles_again(monkeypatch):
    assert count_of_programs(EMPTY, EMPTY) == 1
    monkeypatch.setattr(jaxlib, "__version__", "99.0")
    assert count_of_programs(EMPTY) == 2


def test_two_programs_compile_at_once_and_leave_the_users_setting(tmp_path):
    both_tracing = threading.Barrier(2, timeout=20)
    thresholds = []

    @compiled
    def doubled(form, x):
        both_tracing.wait()
        thresholds.append(jax.config.jax_persistent_cache_min_compile_time_secs)
        return 2 * x

    before = jax.config.jax_persistent_cache_min_compile_time_secs
    folder = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "jaxs"))
    try:
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda x: doubled(EMPTY, x).tolist(), [X, X[:1]]))
    finally:
        jax.config.update("jax_compilation_cache_dir", folder)
    assert results == [[2, 1000], [2]]
    assert min(thresholds) > before == jax.config.jax_persistent_cache_min_compile_time_secs


def test_an_address_is_not_made_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "user_cache_path", lambda name: tmp_path / "usual")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "gs://bucket/cache")
    assert cache.folder() == tmp_path / "usual" / "compiled"
    assert os.listdir(tmp_path) == ["usual"]


UPGRADED_WHILE_RUNNING = """
import pathlib
from jointfit import upgraded
from jointfit.arrays.compiling import compiled

class Form:
    functions = ()

pathlib.Path(upgraded.__file__).write_text("def scaled(form, x): return 0.25 * x")
print(compiled(upgraded.scaled)(Form(), 1.0))
"""


@pytest.mark.slow
def test_an_upgrade_after_the_import_leaves_no_old_code_under_the_new_key(tmp_path):
    package = tmp_path / "jointfit"
    shutil.copytree(Path(jf.__file__).parent, package, ignore=shutil.ignore_patterns("*.pyc"))
    (package / "upgraded.py").write_text("def scaled(form, x): return 0.125 * x")

    def result():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-B", "-c", UPGRADED_WHILE_RUNNING]
        return float(subprocess.check_output(command, env=environment))

    assert [result(), result()] == [0.125, 0.25]
