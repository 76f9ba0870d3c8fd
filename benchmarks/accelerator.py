"""Fit simulated cohorts in this process, on whatever device JAX finds, by two samplers.

python -m benchmarks.accelerator 100000 1000000
"""

import sys
import time

import jointfit as jf
from benchmarks.workloads import WORKLOADS, tables, truth

if __name__ == "__main__":
    for count in map(int, sys.argv[1:]):
        workload = WORKLOADS["cohort_1000"]._replace(subjects=count)
        data, values, summaries = tables(workload), truth(workload), []
        for sampler in ("auto", "hmc"):
            start = time.perf_counter()
            model = jf.JointModel.from_toml(workload.path)
            fit = model.fit(*data, seed=1, progress=False, sampler=sampler)
            seconds, record = time.perf_counter() - start, fit.sampling
            summaries.append(fit.summary())
            errors = [
                abs(r.mean - values[r.submodel][r.term]) / r.sd for r in summaries[-1].itertuples()
            ]
            parts = {part: round(spent, 1) for part, spent in record["seconds"].items()}
            print(
                f"{count:,} subjects by {record['sampler']} on {record['devices']}: "
                f"{seconds:.0f} s, of which {parts}\n"
                f"  The largest error is {max(errors):.1f} SDs. {fit.verdict}",
                flush=True,
            )
        first, second = summaries
        gap = ((first["mean"] - second["mean"]) / second["sd"]).abs().max()
        print(f"  Their means differ by at most {gap:.2f} SDs.", flush=True)
