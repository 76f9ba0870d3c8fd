"""Every kind of model in the catalogue recovers its truth."""

import numpy as np
import pandas as pd
from scipy import stats

from studies.catalogue import CASES
from studies.common import each, fit, show, with_truth

DATA_SETS, SUBJECTS = 4, 300


def one(name):
    case, tables = CASES[name], []
    for seed in range(DATA_SETS):
        study = case.simulate(SUBJECTS, seed)
        table = with_truth(fit(case.model, study, seed, sampler=case.sampler)[1], study)
        tables.append(case.comparable(table).assign(case=name, seed=seed))
    return pd.concat(tables)


def main():
    table = each(one, CASES)
    table["z"] = (table["mean"] - table["truth"]) / table["sd"]
    bias = table.groupby(["case", "submodel", "term"], sort=False)["z"].sum().abs() / np.sqrt(
        DATA_SETS
    )
    limit = stats.norm.isf(0.025 / len(bias))
    by_case = pd.DataFrame(
        {
            "worst": bias.groupby("case", sort=False).max(),
            "term": bias.groupby("case", sort=False).idxmax().str[-1],
            "converged": table.groupby(["case", "seed"], sort=False)["converged"]
            .all()
            .groupby("case")
            .sum(),
        }
    )
    covered = table["truth"].between(table["lower"], table["upper"]).mean()
    show(
        f"Recovery of {len(bias)} parameters in {DATA_SETS} data sets each: pooled errors in SDs, "
        f"to be under {limit:.2f}. The 95% intervals cover {covered:.3f}",
        by_case,
    )
    return bias.max() < limit
