"""How often the 95% interval of a rare level's hazard ratio excludes 1, when its true value is 1.

The studies share no code with jointfit's simulator. In every other one, the rare level is the
reference.
"""

import numpy as np
import pandas as pd
from scipy import stats

import jointfit as jf
from studies.common import each, fit, show

DATA_SETS, SUBJECTS = 500, 200
MOST_EXCLUSIONS = int(stats.binom.ppf(0.975, DATA_SETS, 0.05))
MODEL = jf.JointModel({}, {"death": jf.Event("Surv(end, died) ~ group", "exponential")}, "t")


def one(seed):
    rng = np.random.default_rng([seed, 12])
    size = rng.integers(2, 21)
    rate = np.exp(rng.uniform(np.log(0.1), np.log(1)))  # from 10% to 60% of the subjects die
    death, closes = rng.exponential(1 / rate, SUBJECTS), rng.uniform(0.5, 1.5, SUBJECTS)
    is_rare = np.arange(SUBJECTS) < size
    subjects = pd.DataFrame(
        {
            "id": np.arange(SUBJECTS),
            "group": np.where(is_rare, *(("a", "b") if seed % 2 else ("b", "a"))),
            "end": np.minimum(death, closes),
            "died": (death < closes).astype(int),
        }
    )
    summary = fit(MODEL, (None, subjects), seed)[1]
    return summary[summary["term"] == "group[b]"].assign(
        size=size, deaths=subjects["died"][is_rare].sum()
    )


def main():
    table = each(one, range(DATA_SETS))
    table = table.assign(
        studies=1,
        no_event=table["deaths"] == 0,
        excluded=(table["lower"] > 0) | (table["upper"] < 0),
    )
    counts = table.groupby(pd.cut(table["size"], [1, 8, 20]), observed=True)[
        ["studies", "no_event", "excluded", "converged"]
    ].sum()
    show(f"Intervals that exclude 1; at most {MOST_EXCLUSIONS} in all, the limit for 5%", counts)
    return table["excluded"].sum() <= MOST_EXCLUSIONS
