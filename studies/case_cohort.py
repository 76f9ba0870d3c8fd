"""Coverage of 95% intervals in case-cohort studies, where only the sample has its marker measured.

Of a cohort of 3,000, about 200 have the event. The sample is all of those, and a subcohort that
each subject joins with a chance of 9%. So it nearly always fills two blocks, and the fits share
their compiled code.
"""

import numpy as np
import pandas as pd
from scipy import stats

import jointfit as jf
from studies.common import LINE, MARKER, VISITS, fit, people, show, with_truth

DATA_SETS, COHORT, SUBCOHORT = 200, 3000, 0.09
MODEL = jf.JointModel(
    {"m": jf.Marker(LINE)},
    {"death": jf.Event("Surv(end, died) ~ treated + value(m)", "weibull")},
    "t",
    weights="weight",
)
TRUTH = {"m": MARKER, "death": {"Intercept": -6.2, "shape": 1.2, "treated": -0.4, "value(m)": 0.8}}
PARAMETERS = sum(map(len, TRUTH.values()))
# The binomial limits, at 5% shared among the parameters.
LOW, HIGH = np.array(stats.binom.interval(1 - 0.05 / PARAMETERS, DATA_SETS, 0.95)) / DATA_SETS


def one(seed):
    cohort = MODEL.simulate(people(COHORT), TRUTH, visits=VISITS, follow_up="closes", seed=seed)
    visits, subjects = cohort[:2]
    is_case = subjects["died"] == 1
    in_subcohort = np.random.default_rng(seed).uniform(size=COHORT) < SUBCOHORT
    subjects = subjects.assign(weight=np.where(is_case, 1, 1 / SUBCOHORT))[is_case | in_subcohort]
    sample = visits[visits["id"].isin(subjects["id"])], subjects
    return with_truth(fit(MODEL, sample, seed)[1], cohort)


def main():
    table = pd.concat(map(one, range(DATA_SETS)), ignore_index=True)
    table["covered"] = table["truth"].between(table["lower"], table["upper"])
    table["z"] = (table["mean"] - table["truth"]) / table["sd"]
    summary = table.groupby(["submodel", "term"], sort=False).agg(
        coverage=("covered", "mean"),
        mean_z=("z", "mean"),
        sd_z=("z", "std"),
        converged=("converged", "mean"),
    )
    show(f"Coverage in {DATA_SETS} case-cohort studies; each must be from {LOW} to {HIGH}", summary)
    return summary["coverage"].between(LOW, HIGH).all()
