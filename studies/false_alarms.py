"""How often the guards refuse an ordinary study. It shares no code with jointfit's simulator."""

import numpy as np
import pandas as pd

import jointfit as jf

LEVELS = [
    ["female", "male"],
    ["stage I", "stage II", "stage III", "stage IV"],
    ["C01", "C02", "C03", "C10", "C11"],
    ["arm A", "arm B", "arm C"],
    ["White", "Black", "Asian", "Other", "Unknown"],
    ["never", "former", "current"],
    ["HER2-", "HER2+"],
    ["T1a", "T1b", "T2", "T2a"],
    ["hypertension", "hypotension", "normal"],
    ["left", "right", "both"],
    ["no", "yes", "not known"],
    ["SiteA", "SiteB", "SiteC"],
    ["TypeI", "TypeII", "TypeIII"],
    ["Austria", "Australia", "Iceland", "Italy"],
]
KINDS = ("plain", "first year", "replicates", "dose by protocol")


def ordinary_study(seed, kind="plain"):
    rng = np.random.default_rng([seed, 11])
    n, years = int(np.exp(rng.uniform(np.log(40), np.log(3000)))), rng.uniform(3, 15)
    b = rng.normal(0, [rng.uniform(0.3, 1.4), rng.uniform(0.2, 1) / years], (n, 2))
    levels = LEVELS[rng.integers(len(LEVELS))]
    shares = rng.uniform(0.03, 0.5) ** np.arange(len(levels))
    subjects = pd.DataFrame(
        {
            "id": np.arange(1, n + 1),
            "group": np.append(
                levels, rng.choice(levels, n - len(levels), p=shares / shares.sum())
            ),
            "treated": np.arange(n) % 2,
            "age": rng.normal(60, 11, n).clip(18, 100).round(),
            "crp": rng.lognormal(1, rng.uniform(0.5, 1.5), n).round(1),
            "admissions": rng.negative_binomial(1, rng.uniform(0.3, 0.8), n),
        }
    )
    event = years * rng.uniform(0.5, 4) * rng.weibull(rng.uniform(0.8, 2), n) * np.exp(-b[:, 0] / 2)
    closes = years * rng.uniform(rng.uniform(0.2, 1), 1, n)
    event[:3] = closes[:3] / 2
    subjects["end"] = np.minimum(event, closes)
    subjects["status"] = np.where(event < closes, "dead", rng.choice(["alive", "lost"], n))
    planned = np.linspace(0, 1 if kind == "first year" else years, rng.integers(3, 14))
    t = planned + (planned > 0) * rng.normal(0, planned[1] / 10, (n, len(planned))) * rng.integers(
        2
    )
    attended = (t <= subjects[["end"]].to_numpy()) & ((rng.uniform(size=t.shape) < 0.9) | (t == 0))
    who, t = np.nonzero(attended)[0], t[attended]
    if kind == "replicates":
        who, t = np.repeat(who, 2), np.repeat(t, 2)
    m = b[who, 0] + (b[who, 1] + 0.5 / years) * t
    family, y = [
        ("gaussian", rng.lognormal(m + 2, 0.4).round(2) + 0.01),
        ("gaussian", abs(100 + 15 * m + 6 * rng.standard_t(5, len(m))).round()),  # a pressure
        ("gamma", rng.gamma(2, np.exp(m))),
        ("negative_binomial", rng.poisson(rng.gamma(2, np.exp(m) / 2))),
        ("bernoulli", rng.binomial(1, 1 / (1 + np.exp(1 - 2 * m)))),
    ][rng.integers(5)]
    visits = pd.DataFrame({"id": who + 1, "t": t, "y": y})
    terms = "t + group"
    if kind == "dose by protocol":
        steps = np.searchsorted(planned[1 : rng.integers(2, 4)], t + planned[1] / 2)
        changes = subjects["treated"].to_numpy() if rng.integers(2) else rng.uniform(size=n) < 0.3
        visits["dose"], terms = 10 + 10 * steps * changes[who], "t + dose"
    response = "log(y)" if family == "gaussian" and y.min() > 0 and rng.integers(2) else "y"
    model = jf.JointModel(
        {"m": jf.Marker(f"{response} ~ {terms} + (t | id)", family)},
        {
            "death": jf.Event(
                "Surv(end, status == 'dead') ~ group + age + crp + admissions + value(m)"
            )
        },
        "t",
    )
    return model, visits, subjects


def refusals(seeds, kind):
    found = []
    for seed in seeds:
        model, visits, subjects = ordinary_study(seed, kind)
        try:
            model.audit(visits, subjects)
        except jf.InputError as error:
            found.append(f"{kind}, seed {seed}: {error}")
    return found


def main():
    passed = True
    for kind, count in zip(KINDS, (500, 100, 100, 100), strict=True):
        found = refusals(range(count), kind)
        print(f"{kind}: {len(found)} of {count} studies refused", *found, sep="\n")
        passed &= not found
    return passed
