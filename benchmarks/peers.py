"""Other programs' effective draws per second. Each gives None where it cannot run."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pandas as pd
from arviz_stats.base import array_stats

import jointfit as jf
from benchmarks.process import measure
from benchmarks.workloads import WORKLOADS

WRITTEN_APART = (
    *("oak_states", "centres_value", "colorectal_recurrent"),
    *("oak_growth", "threec_variability"),
)
NUMPYRO_UP_TO = 5000  # subjects; beyond that it takes hours


def _files(folder):
    return folder / "visits.csv", folder / "subjects.csv"


def numpyro(name, folder):
    workload = WORKLOADS[name]
    if not (workload.markers or name in WRITTEN_APART) or workload.subjects > NUMPYRO_UP_TO:
        return None
    peer = measure("benchmarks.baseline", [name, *_files(folder)], folder / "peer")
    return {"seconds": peer.seconds, "ESS": float(peer.output)}


def _in_r(package, script, arguments, folder, chains):
    probe = ["Rscript", "-e", f"library({package})"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        return None
    out, start = folder / "draws.csv", time.perf_counter()
    command = ["Rscript", Path(__file__).with_name(script), *_files(folder), *arguments, out]
    # Its chains have a core each. Threads on top of that made JMbayes2 ten times slower.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    seconds, draws = time.perf_counter() - start, pd.read_csv(out).to_numpy().T
    series = draws.reshape(len(draws), chains, -1)
    ess, r_hat = array_stats.ess(series).min(), array_stats.rhat(series).max()
    return {"seconds": seconds, "ESS": ess, "R-hat": r_hat}


def stan_jm(name, folder):
    if name != "pbc_value":
        return None
    workload = WORKLOADS[name]
    (marker,) = jf.JointModel.from_toml(workload.path).markers.values()
    hazard = f"Surv({workload.exit}, {workload.died}) ~ {' + '.join(workload.covariates)}"
    return _in_r("rstanarm", "stan_jm.R", [marker.formula, hazard, workload.time], folder, 2)


def jmbayes2(name, folder):
    if name not in ("pbc_plain", "pbc_spline", "pbc_five"):
        return None
    return _in_r("JMbayes2", "jmbayes2.R", [name], folder, 4)


PEERS = {"NumPyro": numpyro, "stan_jm": stan_jm, "JMbayes2": jmbayes2}
