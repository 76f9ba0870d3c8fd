"""Time the calculator on loopback: one patient at a time, twenty clients at once, and its memory.

python -m benchmarks.serving [WORKLOAD ...]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import psutil

import jointfit as jf
from benchmarks.workloads import WORKLOADS, tables

CLIENTS, REQUESTS = 20, 2000


@contextmanager
def served(path, *options, **environment):
    """The address and the process of `jointfit serve`, on a free port."""
    command = [sys.executable, "-m", "jointfit", "serve", str(path), "--port", "0", *options]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving at"), line + process.stderr.read()
            yield re.search(r"http://\S+/", line)[0], process
        finally:
            process.terminate()


def questions(form, visits, subjects, landmark):
    """One for each subject who is free of events at the landmark."""
    ends = subjects.get("progression_years", subjects["years"])
    for subject in subjects[ends > landmark].to_dict("records"):
        own = visits[(visits["id"] == subject["id"]) & (visits["year"] <= landmark)]
        patient = {
            "id": subject["id"],
            "covariates": {f["name"]: subject[f["name"]] for f in form["covariates"]},
            "visits": own[[f["name"] for f in form["visits"]]].to_dict("records"),
            "landmark": landmark,
        }
        yield {"patients": patient, "ahead": form["ahead"]}


def figures(name, folder):
    data = tables(WORKLOADS[name])
    jf.JointModel.from_toml(WORKLOADS[name].path).fit(*data, seed=1, progress=False).export(
        folder / "model.nc"
    )
    model, start = jf.load(folder / "model.nc"), time.perf_counter()
    cold = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    with (
        served(folder / "model.nc", **cold) as (address, process),
        httpx.Client(base_url=address, timeout=120, trust_env=False) as client,
    ):
        found, form = {"start-up, s": time.perf_counter() - start}, client.get("model").json()
        landmark = form["ahead"][1]
        asked, times = list(questions(form, *data, landmark))[:40], []

        def risks(question):
            return [row["risk"] for row in client.post("predict", json=question).json()["risks"]]

        for question in asked:
            start = time.perf_counter()
            risks(question)
            times.append(1000 * (time.perf_counter() - start))
        found |= {"first, ms": times[0], "median, ms": np.median(times), "slowest, ms": max(times)}
        if name != "pbc_value":
            return found
        expected = model.predict(*data, landmark=landmark, ahead=form["ahead"]).groupby("id")[
            "risk"
        ]
        memory, gaps = [], []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for _ in range(REQUESTS // 200):
                for question, own in zip(asked * 5, pool.map(risks, asked * 5), strict=True):
                    gaps.append(
                        abs(expected.get_group(str(question["patients"]["id"])) - own).max()
                    )
                memory.append(psutil.Process(process.pid).memory_info().rss / 1e6)
        found |= {"largest gap from predict": max(gaps), "MB after 200": memory[0]}
        return found | {"MB after 1,000": memory[4], "MB after 2,000": memory[-1]}


if __name__ == "__main__":
    for name in sys.argv[1:] or ("pbc_value", "pbc_competing", "oak_states", "oak_growth"):
        with tempfile.TemporaryDirectory() as folder:
            print(pd.Series(figures(name, Path(folder)), name=name).round(6), flush=True)
