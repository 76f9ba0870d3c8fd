"""Errors in studies that are large enough to share quadrature nodes and recentre their subjects.

There the posterior is nearly normal, so an error over its posterior SD is standard normal.
"""

import pandas as pd
from scipy import stats

from jointfit.arrays.layout import LARGE_FROM
from studies.common import VISITS, each, fit, people, show, with_truth
from studies.coverage import MODEL, TRUTH

DATA_SETS = 150


def one(seed):
    study = MODEL.simulate(people(LARGE_FROM), TRUTH, visits=VISITS, follow_up="closes", seed=seed)
    return with_truth(fit(MODEL, study, seed)[1], study)


def main():
    table = each(one, range(DATA_SETS))
    errors = (table["mean"] - table["truth"]) / table["sd"]
    found = errors.groupby([table["submodel"], table["term"]], sort=False).agg(["mean", "std"])
    level = 1 - 0.05 / found.size
    limits = pd.DataFrame(
        {
            "mean": stats.norm.interval(level, scale=DATA_SETS**-0.5),
            "std": stats.chi.interval(level, DATA_SETS - 1, scale=(DATA_SETS - 1) ** -0.5),
        },
        index=["from", "to"],
    )
    failed = round((~table["converged"]).sum() / len(found))
    show(f"Errors in posterior SDs: {DATA_SETS} data sets, {failed} not converged and kept", found)
    show("Their limits", limits)
    return ((found > limits.loc["from"]) & (found < limits.loc["to"])).all(axis=None)
