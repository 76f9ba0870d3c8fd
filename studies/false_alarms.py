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
    ["Ireland", "France", "Iceland"],
    ["0", "1+", "2+", "3+"],
    ["symptomatic", "asymptomatic"],
]
KINDS = (
    "plain",
    "first year",
    "replicates",
    "dose by protocol",
    "tenfold by sex",
    "centres",
    "start-stop",
    "recurrent",
    "transitions",
    "row per transition",
)
COVARIATES = "group + age + crp + admissions + ecog + value(m)"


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
    subjects["ecog"] = rng.choice(3, n, p=[0.48, 0.49, 0.03])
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
    if kind == "centres":
        centre = rng.integers(rng.integers(5, 30), size=n) // rng.integers(1, 3, n)
        subjects["centre"] = centre
        m += rng.normal(0, b[:, 0].std() / 2, 30)[centre[who]]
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
    if kind == "tenfold by sex":
        is_male = (rng.uniform(size=n) < rng.uniform(0.05, 0.95)) | (np.arange(n) < 3)
        subjects["sex"] = np.where(is_male & (np.arange(n) < n - 3), "male", "female")
        scale = np.where(subjects["sex"] == "male", rng.uniform(10, 15), 1)[who]
        y = visits["y"] = (scale * rng.lognormal(m * rng.uniform(0.1, 1) + 1, 0.15)).round(2) + 0.01
        family, terms = "gaussian", "t + sex"
    if kind == "centres":
        terms += " + (1 | centre)"
    response = "log(y)" if family == "gaussian" and y.min() > 0 and rng.integers(2) else "y"
    marker = jf.Marker(f"{response} ~ {terms} + (t | id)", family)
    events, subjects = LAYOUTS.get(kind, one_row_each)(rng, subjects)
    return jf.JointModel({"m": marker}, events, "t"), visits, subjects


def one_row_each(rng, subjects):
    return {"death": jf.Event(f"Surv(end, status == 'dead') ~ {COVARIATES}")}, subjects


def split_at_random(rng, subjects, rate):
    """Start-stop rows, cut at the times of a Poisson process whose rate differs by subject."""
    cuts = rng.poisson(rate * rng.gamma(2, 0.5, len(subjects)) * subjects["end"])
    cuts[:5] += 1
    rows = subjects.loc[subjects.index.repeat(cuts + 1)].reset_index(drop=True)
    rows["last"] = ~rows["id"].duplicated(keep="last")
    lengths = pd.Series(rng.exponential(size=len(rows))).groupby(rows["id"])
    rows["stop"] = rows["end"] * lengths.cumsum() / lengths.transform("sum")
    rows["stop"] = rows["stop"].mask(rows["last"], rows["end"])
    rows["start"] = rows.groupby("id")["stop"].shift(fill_value=0)
    return rows.assign(died=rows["last"] & (rows["status"] == "dead"))


def start_stop(rng, subjects):
    rows = split_at_random(rng, subjects, 10 ** rng.uniform(-2, 0.5) / subjects["end"].mean())
    rows["exposed"] = rows.groupby("id").cumcount() % 2
    return {"death": jf.Event(f"Surv(start, stop, died) ~ exposed + {COVARIATES}")}, rows


def recurrent(rng, subjects):
    rows = split_at_random(rng, subjects, 10 ** rng.uniform(-1, 0.5) / subjects["end"].mean())
    events = {
        "relapse": jf.Event(f"Surv(start, stop, !last) ~ {COVARIATES}", recurrent=True),
        "death": jf.Event(f"Surv(start, stop, died) ~ {COVARIATES}"),
    }
    return events, rows


def with_illness(rng, subjects):
    """Of the first three, who die, two fall ill before."""
    onset = rng.exponential(subjects["end"].mean() * rng.uniform(0.5, 4), len(subjects))
    onset[:3] = subjects["end"][:3] * [0.5, 0.5, 2]
    return subjects.assign(ill=onset < subjects["end"], onset=np.minimum(onset, subjects["end"]))


def illness_death(falling_ill, dying):
    records = {
        ("well", "ill"): falling_ill,
        ("well", "dead"): dying,
        ("ill", "dead"): dying,
    }
    return {
        "_to_".join(states): jf.Event(f"Surv({record}) ~ {COVARIATES}", transition=states)
        for states, record in records.items()
    }


def transitions(rng, subjects):
    return illness_death("onset, ill", "end, status == 'dead'"), with_illness(rng, subjects)


def row_per_transition(rng, subjects):
    """As R's mstate lays them out."""
    wide = with_illness(rng, subjects)
    died = wide["status"] == "dead"
    well = wide.assign(start=0.0, stop=wide["onset"], **{"from": "well"})
    after = wide.assign(start=wide["onset"], stop=wide["end"], happened=died, **{"from": "ill"})
    rows = [
        well.assign(to="ill", happened=wide["ill"]),
        well.assign(to="dead", happened=died & ~wide["ill"]),
        after.assign(to="dead")[wide["ill"]],
    ]
    return illness_death(*["start, stop, happened"] * 2), pd.concat(rows, ignore_index=True)


LAYOUTS = {
    "start-stop": start_stop,
    "recurrent": recurrent,
    "transitions": transitions,
    "row per transition": row_per_transition,
}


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
    for kind in KINDS:
        count = 500 if kind == "plain" else 100
        found = refusals(range(count), kind)
        print(f"{kind}: {len(found)} of {count} studies refused", *found, sep="\n")
        passed &= not found
    return passed
