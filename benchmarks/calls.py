"""Time every call on a fit of a simulated cohort, in Python and as a command.

    python -m benchmarks.calls [SUBJECTS ...]

Nothing is compiled beforehand. A command's time is of its whole process.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jointfit as jf
from benchmarks.process import measure
from benchmarks.workloads import FILES, WORKLOADS, tables, written

LOST = "status != 'dead' & years < 4"


def python_calls(fit, data, folder):
    def alone(k):
        return fit.predict(*(table[table["id"] == k] for table in data), landmark=1, horizon=5)

    return {
        "summary": fit.summary,
        "check": fit.check,
        "loo": fit.loo,
        "predict, one patient": lambda: alone(0),
        "predict, the next": lambda: alone(1),
        "predict": lambda: fit.predict(*data, landmark=2, horizon=[5, 8]),
        "forecast": lambda: fit.forecast(*data, landmark=2, times=[5, 8]),
        "population_survival": lambda: fit.population_survival(times=[5, 8]),
        "predictive_check": fit.predictive_check,
        "report": lambda: fit.report(folder / "report.html"),
        "validate": lambda: fit.validate(landmark=2, horizon=5, progress=False),
        "sensitivity": lambda: fit.sensitivity(
            [1], lost=LOST, end=8, imputations=5, progress=False
        ),
    }


def commands(model, files, folder):
    fit, ahead = folder / "fit.nc", ["--landmark", 2, "--horizon", 5, 8]
    lost = ["--delta", 1, "--lost", LOST, "--end", 8, "--imputations", 5]
    return {
        "fit": ["fit", model, *files, "--out", fit, "--seed", 1, "--quiet"],
        "summary": ["summary", fit],
        "check": ["check", fit],
        "predict": ["predict", fit, *files, *ahead],
        "forecast": ["predict", fit, *files, *ahead, "--table", "markers"],
        "predictive_check": ["check", fit, "--table", "predictive"],
        "report": ["report", fit, "--out", folder / "report.html"],
        "validate": ["validate", fit, "--landmark", 2, "--horizon", 5, "--quiet"],
        "sensitivity": ["sensitivity", fit, *lost, "--quiet"],
    }


def seconds(count, folder):
    workload = WORKLOADS["cohort_1000"]._replace(subjects=count)
    data, found = tables(workload), {"Python": {}, "command": {}}
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "python")

    def timed(name, call):
        start, result = time.perf_counter(), call()
        found["Python"][name] = time.perf_counter() - start
        return result

    model = jf.JointModel.from_toml(workload.path)
    fit = timed("fit", lambda: model.fit(*data, seed=1, progress=False))
    for name, call in python_calls(fit, data, folder).items():
        timed(name, call)
    for name, arguments in commands(workload.path, written(data, folder), folder).items():
        found["command"][name] = measure("jointfit", arguments, folder / name).seconds
    return pd.DataFrame(found)


def one_patient():
    """Milliseconds for a patient's states, counts or risk, after a first patient's."""
    found = {}
    for name in ("oak_states", "centres_value", "colorectal_recurrent"):
        if name in FILES and "STUDIES_FOLDER" not in os.environ:
            continue
        data = tables(WORKLOADS[name])
        fit = jf.JointModel.from_toml(WORKLOADS[name].path).fit(*data, seed=1, progress=False)
        for call in ("predict", "state_probabilities", "expected_events"):
            times = []
            for k in data[1]["id"].unique()[:41]:
                own, start = [table[table["id"] == k] for table in data], time.perf_counter()
                if getattr(fit, call)(*own, landmark=0.5, horizon=1.5)["mcse"].max() > 0:
                    times.append(1000 * (time.perf_counter() - start))
            found[name, call] = {
                "first": times[0],
                "median": np.median(times[1:]),
                "most": max(times[1:]),
            }
    return pd.DataFrame(found).T


if __name__ == "__main__":
    if not sys.argv[1:]:
        print(one_patient().round().to_string())
    results = {}
    for count in map(int, sys.argv[1:] or (300, 30_000)):
        with tempfile.TemporaryDirectory() as folder:
            results[count] = seconds(count, Path(folder))
    print(pd.concat(results, axis=1).round(2).to_string(na_rep=""))
