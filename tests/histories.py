"""Event histories by SciPy and by forward simulation. The mathematics shares no code with jointfit.

The marker is m(t) = 0.5 + b + 0.2 t, and a subject may have a frailty v.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import integrate, stats

import jointfit as jf

MARKER = {"Intercept": 0.5, "t": 0.2, "sigma": 0.5, "sd(Intercept)": 0.8}
FRAILTY, MOST = 0.7, 2


class Hazard(NamedTuple):
    name: str
    source: str | None  # None is any transient state
    target: str | None  # None recurs
    level: float
    shape: float
    clock: str = "study"
    loading: float = 0.0  # of the frailty, which is the flares' own
    previous: float = 0.0  # for each flare so far, up to MOST

    def relative(self, t, b, v, flares):
        more = self.loading * v + self.previous * np.minimum(flares, MOST)
        return np.exp(self.level + 0.6 * (0.5 + b + 0.2 * t) + more)

    @property
    def terms(self):
        found = {"value(m)": 0.6}
        if self.previous:
            found[f"pmin(previous(flare), {MOST})"] = self.previous
        if self.loading and self.target:
            found["random(flare, 'Intercept')"] = self.loading
        return found


def illness(clock, shape):
    return [
        Hazard("onset", "well", "ill", -1.3, 1.3),
        Hazard("early", "well", "dead", -3.0, 0.8),
        Hazard("late", "ill", "dead", -1.5, shape, clock),
    ]


def flares(clock, shape, previous=0.0, loading=1.0):
    return [Hazard("flare", None, None, -0.9, shape, clock, loading, previous)]


DEATH = Hazard("death", None, "death", -2.7, 1.2, loading=0.8)
CASES = {
    "states": illness("study", 1.4),
    "reset states": illness("reset", 0.6),
    "reversible": [*illness("reset", 0.7), Hazard("cure", "ill", "well", -1.0, 1.6, "reset")],
    "recurrent": [*flares("study", 0.8), DEATH],
    "renewal": [*flares("reset", 0.6), DEATH],
    "counted": [*flares("reset", 1.5, 0.3), DEATH._replace(previous=0.4)],
    "two clocks": [*illness("reset", 0.6), *flares("reset", 1.4, loading=0)],
    "counted in states": [
        *(h._replace(previous=0.3) for h in illness("reset", 1.5)),
        *flares("study", 1.1, loading=0),
    ],
}


def model_of(hazards, **options):
    events = {}
    for h in hazards:
        terms = [*h.terms, *["(1 | id)"] * bool(h.loading and not h.target)]
        events[h.name] = jf.Event(
            f"Surv(start, stop, to == '{h.target or h.name}') ~ {' + '.join(terms)}",
            "weibull",
            transition=h.source and [h.source, h.target],
            recurrent=h.target is None,
            clock=h.clock,
        )
    if any(h.source for h in hazards):
        options.setdefault("initial_state", "well")
    return jf.JointModel({"m": jf.Marker("y ~ t + (1 | id)")}, events, "t", **options)


def truth_of(hazards):
    truth = {h.name: {"Intercept": h.level, "shape": h.shape} | h.terms for h in hazards}
    if any(h.loading for h in hazards):
        truth["flare"]["sd(Intercept)"] = FRAILTY
    return truth | {"m": MARKER}


def study_of(hazards, n=300, seed=1):
    return model_of(hazards).simulate(
        n, truth_of(hazards), visits=[0, 1, 2], follow_up=4, seed=seed
    )


def table_of(rows, subject=1):
    return pd.DataFrame(rows, columns=["start", "stop", "to"]).assign(id=subject)


class Standing(NamedTuple):
    state: str
    entered: float
    flares: int
    free_since: float


def followed(hazards, rows, b, v, state="well"):
    """The log-likelihood of rows (start, stop, what happened), and how they leave the subject."""
    total, now, last, paused = 0.0, Standing(state, 0.0, 0, rows[0][0]), 0.0, False
    for start, stop, outcome in rows:
        now = after = now._replace(free_since=start) if paused else now
        for h in (h for h in hazards if h.source in (None, now.state)):
            zero = (now.entered if h.target else now.free_since) * (h.clock == "reset")
            low = last if h.target else start

            def in_u(u, h=h, zero=zero, now=now):  # u is the cumulative baseline
                return h.relative(zero + u ** (1 / h.shape), b, v, now.flares)

            ends = ((t - zero) ** h.shape for t in (low, stop))
            total = total - integrate.quad_vec(in_u, *ends, epsrel=1e-9)[0]
            if outcome == (h.target or h.name):
                baseline = h.shape * (stop - zero) ** (h.shape - 1)
                total = total + np.log(baseline * h.relative(stop, b, v, now.flares))
                after = (
                    now._replace(state=h.target, entered=stop)
                    if h.target
                    else now._replace(flares=now.flares + 1, free_since=stop)
                )
        now, last, paused = after, stop, outcome == "flare"
    return total, now


def grid_of_effects():
    z = np.linspace(-6, 6, 61)
    b, v = (x.ravel() for x in np.meshgrid(MARKER["sd(Intercept)"] * z, FRAILTY * z))
    weights = np.outer(*[stats.norm.pdf(z)] * 2).ravel()
    return b, v, weights / weights.sum()


def forward(hazards, b, v, now, start, horizon, rng):
    """By thinning, which is exact. Gives each path's last state, its time in each state, and its
    count of each event."""
    n, names = len(b), ["well", "ill", "dead", "death"]
    t, state = np.full(n, float(start)), np.full(n, names.index(now.state))
    entered, count, free = (np.full(n, float(x)) for x in now[1:])
    counts, spent, active = np.zeros((len(hazards), n)), np.zeros((len(names), n)), np.arange(n)
    while len(a := active):
        proposals = np.full((len(hazards), len(a)), np.inf)
        for k, h in enumerate(hazards):
            zero = (entered if h.target else free)[a] * (h.clock == "reset")
            more = rng.standard_exponential(len(a)) / h.relative(horizon, b[a], v[a], count[a])
            time = zero + ((t[a] - zero) ** h.shape + more) ** (1 / h.shape)
            proposals[k] = np.where(
                h.source is None or state[a] == names.index(h.source), time, np.inf
            )
        which, time = proposals.argmin(0), np.minimum(proposals.min(0), horizon)
        spent[state[a], a] += time - t[a]
        t[a], real = (
            time,
            (time < horizon) & (rng.uniform(size=len(a)) < np.exp(0.12 * (time - horizon))),
        )
        for k, h in enumerate(hazards):
            own = a[real & (which == k)]
            counts[k, own] += 1
            if h.target:
                state[own], entered[own] = names.index(h.target), t[own]
            else:
                count[own], free[own] = count[own] + 1, t[own]
        active = a[(time < horizon) & (state[a] < 2)]
    spent[state, np.arange(n)] += horizon - t
    by_event = dict(zip((h.name for h in hazards), counts, strict=True))
    return np.array(names)[state], dict(zip(names, spent, strict=True)), by_event
