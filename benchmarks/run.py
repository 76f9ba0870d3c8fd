"""Time jointfit's command line and its peers, each as a whole process.

    python -m benchmarks.run [--long] [WORKLOAD ...]

The measure is the smallest bulk ESS over the population parameters, per second of wall time.
`--long` also measures the peak memory at ten times the draws. stan_jm runs where R has rstanarm.
Two studies are not bundled: set STUDIES_FOLDER to a folder with aids_visits.csv, aids_subjects.csv,
nafld_labs.csv.gz and nafld_subjects.csv.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from arviz_stats.base import array_stats

import jointfit as jf
from benchmarks.workloads import NOT_BUNDLED, WORKLOADS, tables, truth

PEER_UP_TO = 5000  # subjects; beyond that the peer takes hours


class Process(NamedTuple):
    output: str
    seconds: float
    megabytes: float
    status: int


def measure(module, arguments, cache):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if not output:
        raise SystemExit(f"{' '.join(command)} failed")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Process(output, time.perf_counter() - start, peak, os.waitstatus_to_exitcode(status))


def stan_jm(workload, visits, subjects, folder):
    """Its ESS per second, or None where it is not installed."""
    probe = ["Rscript", "-e", "library(rstanarm); library(data.table)"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        return None
    (marker,) = jf.JointModel.from_toml(workload.path).markers.values()
    hazard = f"Surv({workload.exit}, {workload.died}) ~ {' + '.join(workload.covariates)}"
    script, out = Path(__file__).with_name("stan_jm.R"), folder / "stan.csv"
    start = time.perf_counter()
    arguments = [visits, subjects, marker.formula, hazard, workload.time, out]
    subprocess.run(["Rscript", script, *arguments], check=True, capture_output=True)
    seconds, draws = time.perf_counter() - start, pd.read_csv(out).to_numpy().T
    return array_stats.ess(draws.reshape(len(draws), 2, -1)).min() / seconds


def compare(name, folder, long):
    workload, visits, subjects = WORKLOADS[name], folder / "visits.csv", folder / "subjects.csv"
    for table, path in zip(tables(workload), (visits, subjects), strict=True):
        table.to_csv(path, index=False)

    def ours(cache, *options):
        files = ["--visits", visits, "--subjects", subjects, "--out", folder / "fit.nc"]
        arguments = ["fit", workload.path, *files, "--seed", 1, "--format", "csv", "--quiet"]
        return measure("jointfit", [*arguments, *options], folder / cache)

    def ess(process):
        return pd.read_csv(io.StringIO(process.output))["ess_bulk"].min()

    default = ours("default")
    fit = jf.load(folder / "fit.nc")
    parts, gradients = fit.sampling["seconds"], int(fit.to_arviz()["sample_stats"]["n_steps"].sum())
    count = fit.audit["(subjects)"]["used"]
    results = {
        "default fit: converged": 1 - default.status,
        "default fit: seconds": default.seconds,
        "  import, reading, scaling and saving": default.seconds - sum(parts.values()),
        **{f"  {part}": seconds for part, seconds in parts.items()},
        "default fit: peak MB": default.megabytes,
        "gradients per effective draw": gradients / ess(default),
        "ns of sampling per gradient per subject": 1e9 * parts["sampling"] / gradients / count,
    }
    if workload.subjects:
        table, values = fit.summary(), truth(workload)
        errors = [
            abs(row.mean - values[row.submodel][row.term]) / row.sd for row in table.itertuples()
        ]
        results["largest error, in posterior SDs"] = max(errors)
    if long:
        longer = ours("long", "--draws", 10 * fit.to_arviz()["posterior"].sizes["draw"])
        results["ten times the draws: peak MB"] = longer.megabytes
    if count > PEER_UP_TO:
        return results

    peer = measure("benchmarks.baseline", [name, visits, subjects], folder / "peer")
    peer_speed = float(peer.output) / peer.seconds
    cold, cached = (ours("cold", "--draws", 1000) for _ in range(2))
    results |= {
        "peer: seconds": peer.seconds,
        "peer: ESS/s": peer_speed,
        "4 x 1,000 draws, cold: seconds": cold.seconds,
        "cold: ESS/s": ess(cold) / cold.seconds,
        "cold: times the peer": ess(cold) / cold.seconds / peer_speed,
        "cached: times the peer": ess(cached) / cached.seconds / peer_speed,
        "cold: peak MB": cold.megabytes,
    }
    if name == "pbc_value" and (speed := stan_jm(workload, visits, subjects, folder)):
        results["stan_jm: ESS/s"] = speed
        results["cold: times stan_jm"] = results["cold: ESS/s"] / speed
    return results


def floor():
    """The time of the 15 exponentials that a subject's gradient needs, on one core."""
    import jax

    with jax.enable_x64(True):
        repeat = jax.jit(lambda x: jax.lax.fori_loop(0, 5000, lambda _, x: jax.numpy.exp(-x), x))
        x = repeat(jax.numpy.ones((15, 256))).block_until_ready()
        start = time.process_time()
        repeat(x).block_until_ready()
    return 1e9 * (time.process_time() - start) / 5000 / 256


def main(arguments):
    results, names = {}, [name for name in arguments if name != "--long"]
    at_hand = [n for n in WORKLOADS if n not in NOT_BUNDLED or "STUDIES_FOLDER" in os.environ]
    for name in names or at_hand:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = compare(name, Path(folder), "--long" in arguments)
        print(name, results[name], file=sys.stderr)
    rows = list(dict.fromkeys(row for found in results.values() for row in found))
    print(pd.DataFrame(results).loc[rows].round(2).to_string(na_rep=""))
    print(f"The floor: {floor():.0f} ns of one core for each subject.")


if __name__ == "__main__":
    main(sys.argv[1:])
