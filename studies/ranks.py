"""Simulation-based calibration (Talts et al. 2018).

If the truth is drawn from the prior, its rank among posterior draws is uniform.
"""

from functools import cache

import numpy as np
from scipy import stats

import jointfit as jf
from studies.common import LINE, MARKER, VISITS, each, fit, people, show, with_truth

DATA_SETS, SUBJECTS, DRAWS = 200, 80, 99
MARKER_PRIORS = {
    "Intercept": "normal(0.5, 0.3)",
    "t": "normal(0.15, 0.08)",
    "sigma": "lognormal(-1, 0.3)",
    "sd(Intercept)": "lognormal(-0.3, 0.25)",
    "sd(t)": "lognormal(-1.9, 0.3)",
    "cor": "lkj(3)",
}
HAZARD_PRIORS = {"Intercept": "normal(-2.7, 0.3)", "treated": "normal(0, 0.4)"}
CASES = {
    "linear": (
        "value(m)",
        "pspline",
        {
            "value(m)": "normal(0.7, 0.3)",
            "baseline[trend]": "normal(0, 0.3)",
            "sd(baseline)": "half_normal(0.3)",
        },
    ),
    "squared": (
        "I(value(m)**2)",
        "weibull",
        {"I(value(m)**2)": "normal(0.3, 0.12)", "shape": "lognormal(0.1, 0.2)"},
    ),
}


SHAPE = {"shape": "lognormal(-0.1, 0.25)", "value(m)": "normal(0.5, 0.25)"}
CENTRE = {"sd(Intercept | centre)": "lognormal(-0.9, 0.4)"}
GROWTH = jf.Marker(
    "log(y) ~ log(stein_fojo(t, b, s, g))",
    parameters={"b": "~ (1 | id)", "s": "~ treated + (1 | id)", "g": "~ (1 | id)"},
    correlated=False,
    priors={
        "b[Intercept]": "normal(4, 0.3)",
        "s[Intercept]": "normal(-0.7, 0.3)",
        "s[treated]": "normal(0, 0.3)",
        "g[Intercept]": "normal(-1.8, 0.3)",
        "sigma": "lognormal(-2, 0.2)",
        **{f"sd({name}[Intercept])": "lognormal(-0.5, 0.2)" for name in "bsg"},
    },
)
VARIABLE = jf.Marker(
    LINE,
    sigma="~ (1 | id)",
    priors={term: prior for term, prior in MARKER_PRIORS.items() if term != "sigma"}
    | {
        "log_sigma[Intercept]": "normal(-1, 0.3)",
        "sd(log_sigma[Intercept])": "lognormal(-0.9, 0.3)",
    },
)


def _hazard(record, terms, priors, **options):
    formula = f"Surv({record}) ~ treated + value(m){terms}"
    return jf.Event(formula, "weibull", priors=HAZARD_PRIORS | SHAPE | priors, **options)


def _weibull(terms, priors):
    priors = HAZARD_PRIORS | {"shape": SHAPE["shape"]} | priors
    return jf.Event(f"Surv(end, died) ~ treated + {terms}", "weibull", priors=priors)


def _model(case):
    markers, often = (
        {"m": jf.Marker(LINE, priors=MARKER_PRIORS)},
        {"Intercept": "normal(-1.7, 0.3)"},
    )
    if case == "recurrent":
        frailty, shared = {"sd(Intercept)": "lognormal(-0.7, 0.3)"}, "random(relapse, 'Intercept')"
        events = {
            "relapse": _hazard(
                "start, stop, relapse",
                " + (1 | id)",
                often | frailty,
                recurrent=True,
                clock="reset",
            ),
            "death": _hazard("start, stop, died", f" + {shared}", {shared: "normal(0.7, 0.3)"}),
        }
    elif case == "illness-death":
        events = {
            "illness": _hazard("onset, ill", "", often, transition=["well", "ill"]),
            "early": _hazard("end, died", "", {}, transition=["well", "dead"]),
            "late": _hazard("end, died", "", often, transition=["ill", "dead"], clock="reset"),
        }
    elif case == "centres":
        markers = {
            "m": jf.Marker(
                f"{LINE} + (t | centre)",
                priors=MARKER_PRIORS | CENTRE | {"sd(t | centre)": "lognormal(-2.4, 0.4)"},
            )
        }
        events = {"death": _hazard("end, died", " + (1 | centre)", often | CENTRE)}
    elif case == "growth":
        markers, term = {"m": GROWTH}, "parameter(m, 'g')"
        events = {
            "death": _weibull(term, {term: "normal(0.6, 0.3)", "Intercept": "normal(-1, 0.3)"})
        }
    elif case == "variability":
        markers, term = {"m": VARIABLE}, "parameter(m, 'log_sigma')"
        priors = {term: "normal(0.6, 0.4)", "value(m)": SHAPE["value(m)"], **often}
        events = {"death": _weibull(f"value(m) + {term}", priors)}
    else:
        term, baseline, priors = CASES[case]
        events = {
            "death": jf.Event(
                f"Surv(end, died) ~ treated + {term}", baseline, priors=HAZARD_PRIORS | priors
            )
        }
    return jf.JointModel(markers, events, "t")


def _people(n):
    return people(n).assign(centre=np.arange(n) // 2 % 10)


@cache
def model_and_constants(case):
    """Knots and scales come from one separate study, and then stay fixed."""
    model = plain = _model(case)
    truth = "prior"
    if case in CASES:
        plain = model.update(events={"death": {"baseline": "exponential", "priors": {}}})
        truth = {"m": MARKER, "death": {"Intercept": -2.7, "treated": 0, CASES[case][0]: 0.4}}
    separate = plain.simulate(_people(500), truth, visits=VISITS, follow_up="closes", seed=10**6)
    return model, model.constants(*separate[:2])


def one(job):
    case, seed = job
    model, constants = model_and_constants(case)
    study = model.simulate(
        _people(SUBJECTS),
        "prior",
        visits=VISITS,
        follow_up="closes",
        constants=constants,
        seed=seed,
    )
    result, summary = fit(model, study, seed, constants=constants)
    table, posterior = with_truth(summary, study), result.to_arviz()["posterior"]

    table = table[~table["term"].str.contains(r"centre\[[1-9]")]  # the centres are exchangeable

    def rank(row):
        draws = posterior[row.submodel].sel({f"{row.submodel}[term]": row.term}).values.ravel()
        return (draws[np.linspace(0, len(draws) - 1, DRAWS).astype(int)] < row.truth).sum()

    return table.assign(rank=[rank(row) for row in table.itertuples()])


def extremeness(ranks):
    """The smallest tail probability of the ranks' distribution function, at any rank
    (Säilynoja, Bürkner and Vehtari 2022). The data sets are on the last axis."""
    points, count = np.arange(1, DRAWS + 1), ranks.shape[-1]
    below, share = (ranks[..., None] < points).sum(-2), points / (DRAWS + 1)
    return np.minimum(
        stats.binom.cdf(below, count, share), stats.binom.sf(below - 1, count, share)
    ).min(-1)


def uniformity(ranks):
    """A p-value that is simultaneous over all the ranks."""
    null = extremeness(np.random.default_rng(0).integers(0, DRAWS + 1, (5000, len(ranks))))
    return np.mean(null <= extremeness(np.asarray(ranks)))


def main(cases=(*CASES, "recurrent", "illness-death", "centres", "growth", "variability")):
    passed = True
    for case in cases:
        table = each(one, [(case, seed) for seed in range(DATA_SETS)])
        p = table.groupby(["submodel", "term"], sort=False)["rank"].apply(uniformity).rename("p")
        failed = round((~table["converged"]).sum() / len(p))
        show(
            f"Ranks, {case}: {DATA_SETS} data sets, {failed} not converged and kept; each p must "
            f"exceed {0.05 / len(p):.4f}",
            p,
        )
        passed &= p.min() > 0.05 / len(p)
    return passed
