"""The simulated trial that the studies share, and running many fits."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import jointfit as jf

LINE = "y ~ t + (t | id)"
VISITS = [0, 0.5, 1, 2, 3, 4, 5, 6]
MARKER = {
    "Intercept": 0.5,
    "t": 0.2,
    "sigma": 0.35,
    "sd(Intercept)": 0.8,
    "sd(t)": 0.2,
    "cor(Intercept, t)": 0.3,
}


def people(n, seed=0):
    """Covariates, and an administrative end of follow-up."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {"id": np.arange(n), "treated": np.arange(n) % 2, "closes": rng.uniform(4, 8, n)}
    )


def fit(model, study, seed, **settings):
    """Whatever happens, the fit is kept: dropping failures would flatter the rest."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jf.ConvergenceWarning)
        result = model.fit(*study[:2], seed=seed, progress=False, **settings)
        return result, result.summary(everything=True).assign(converged=result.converged)


def with_truth(summary, study):
    return summary.merge(study.parameters.rename(columns={"value": "truth"}))


def _take_a_core(cores):
    warnings.simplefilter("ignore", jf.ConvergenceWarning)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cores.get()})


def pool():
    """One process on each core."""
    context = multiprocessing.get_context("spawn")
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count())
    queue = context.Queue()
    for core in cores:
        queue.put(core)
    return ProcessPoolExecutor(len(cores), context, _take_a_core, (queue,))


def each(function, jobs):
    """The tables that `function` returns for the jobs."""
    with pool() as executor:
        return pd.concat(executor.map(function, jobs), ignore_index=True)


def show(title, table):
    print(f"\n## {title}\n\n{table.round(3).to_string()}", flush=True)
