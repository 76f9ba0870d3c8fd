"""Errors in studies that are large enough for the marginal sampler to be the default.

There the posterior is nearly normal, so an error over its posterior SD is standard normal.
"""

import numpy as np
import pandas as pd
from scipy import stats

from studies.common import VISITS, each, fit, people, show, with_truth
from studies.coverage import MODEL, TRUTH

SUBJECTS = 5000
DATA_SETS = {"linear": 150, "squared": 100, "delayed entry": 100}
HAZARD = {"Intercept": -3.5, "shape": 1.2, "treated": -0.4}
CASES = {
    "linear": (MODEL, TRUTH),
    "squared": (
        MODEL.update(events={"death": "Surv(end, died) ~ treated + I(value(m)**2)"}),
        TRUTH | {"death": HAZARD | {"I(value(m)**2)": 0.4}},
    ),
    "delayed entry": (
        MODEL.update(events={"death": "Surv(entry, end, died) ~ treated + value(m)"}, origin=0),
        TRUTH,
    ),
}


def one(job):
    case, seed = job
    (model, truth), subjects = CASES[case], people(SUBJECTS)
    if case == "delayed entry":
        subjects["entry"] = np.random.default_rng(1).uniform(0, 3, SUBJECTS)
    study = model.simulate(subjects, truth, visits=VISITS, follow_up="closes", seed=seed)
    assert study.subjects["id"].nunique() >= SUBJECTS
    result, summary = fit(model, study, seed)
    return with_truth(summary, study).assign(by_hmc=result.sampling["sampler"] == "hmc")


def passes(case):
    count = DATA_SETS[case]
    table = each(one, [(case, seed) for seed in range(count)])
    errors = (table["mean"] - table["truth"]) / table["sd"]
    found = errors.groupby([table["submodel"], table["term"]], sort=False).agg(["mean", "std"])
    level = 1 - 0.05 / found.size
    limits = pd.DataFrame(
        {
            "mean": stats.norm.interval(level, scale=count**-0.5),
            "std": stats.chi.interval(level, count - 1, scale=(count - 1) ** -0.5),
        },
        index=["from", "to"],
    )
    failed = round((~table["converged"]).sum() / len(found))
    refused = round(table["by_hmc"].sum() / len(found))
    counts = f"{count} data sets, {refused} left to HMC, {failed} not converged"
    show(f"Errors in posterior SDs, {case}: {counts}", found)
    show("Their limits", limits)
    return ((found > limits.loc["from"]) & (found < limits.loc["to"])).all(axis=None)


def main():
    verdicts = [passes(case) for case in CASES]
    return all(verdicts)
