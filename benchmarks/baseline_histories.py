"""The NumPyro peer's models with states, recurrences or centres. The data are stacked by hand."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

NODES, WEIGHTS = np.polynomial.legendre.leggauss(24)


class Rows(NamedTuple):
    """One hazard's time at risk."""

    subject: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    event: np.ndarray
    resets: bool = False


def _oak(visits, subjects):
    everyone, ill = np.arange(len(subjects)), subjects["progressed"].to_numpy() == 1
    left, end, died = (subjects[c].to_numpy() for c in ("progression_years", "years", "died"))
    later = np.flatnonzero(ill & (end > left))
    hazards = [
        Rows(everyone, 0 * left, left, ill),
        Rows(everyone, 0 * left, left, (died == 1) & ~ill),
        Rows(later, left[later], end[later], died[later] == 1, True),
    ]
    return visits.assign(y=np.log(visits["sld"])), subjects, "atezolizumab", hazards


def _whole(subjects, end):
    end, died = subjects[end].to_numpy(), subjects["died"].to_numpy() == 1
    return Rows(np.arange(len(end)), 0 * end, end, died)


def _centres(visits, subjects):
    return visits, subjects, "treated", [_whole(subjects, "years")]


def _colorectal(visits, rows):
    subjects = rows.groupby("id", as_index=False).last()
    who, times = pd.Index(subjects["id"]).get_indexer(rows["id"]), rows[["start", "stop"]]
    lesions = Rows(who, *times.to_numpy().T, rows["lesion"].to_numpy() == 1, True)
    visits = visits[visits["year"] <= visits["id"].map(subjects.set_index("id")["stop"])]
    return (
        visits.assign(y=visits["size"]),
        subjects,
        "combined",
        [lesions, _whole(subjects, "stop")],
    )


STUDIES = {"oak_states": _oak, "centres_value": _centres, "colorectal_recurrent": _colorectal}


def build(name, visits, subjects):
    visits, subjects, arm, hazards = STUDIES[name](visits, subjects)
    who, n = pd.Index(subjects["id"]).get_indexer(visits["id"]), len(subjects)
    y, t, x = visits["y"].to_numpy(), visits["year"].to_numpy(), subjects[arm].to_numpy(float)
    x = (x - x.mean()) / x.std()
    centre = pd.factorize(subjects["centre"])[0] if name == "centres_value" else None

    def varying(label, count):
        normal = numpyro.sample(f"z_{label}", dist.Normal().expand([count]))
        return numpyro.sample(f"sd_{label}", dist.HalfNormal(1)) * normal

    def model():
        sd = numpyro.sample("sd", dist.HalfNormal(5).expand([2]))
        root = numpyro.sample("root", dist.LKJCholesky(2, 2))
        numpyro.deterministic("cor", root[1, 0])
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]))
        z = numpyro.sample("z", dist.Normal().expand([n, 2]))
        intercept, slope = (beta + z @ (sd[:, None] * root).T).T
        extra = [jnp.zeros(n)] * len(hazards)
        if centre is not None:
            intercept += varying("marker", centre.max() + 1)[centre]
            extra = [varying("hazard", centre.max() + 1)[centre]]
        if name == "colorectal_recurrent":
            frailty = varying("frailty", n)
            extra = [frailty, numpyro.sample("loading", dist.Normal()) * frailty]
        sigma = numpyro.sample("sigma", dist.HalfNormal(5))
        numpyro.sample("y", dist.Normal(intercept[who] + slope[who] * t, sigma), obs=y)
        for k, (own, start, stop, event, resets) in enumerate(hazards):
            length = (stop - start)[:, None]
            times = np.column_stack([start[:, None] + length * (NODES + 1) / 2, stop])
            log_age = np.log(times - start[:, None] * resets)
            level = numpyro.sample(f"level{k}", dist.Normal(0, 10))
            gamma = numpyro.sample(f"gamma{k}", dist.Normal(0, 2.5))
            alpha = numpyro.sample(f"alpha{k}", dist.Normal(0, 2.5))
            shape = numpyro.sample(f"shape{k}", dist.LogNormal(0, 1))
            m = intercept[own, None] + slope[own, None] * times
            log_h = (level + gamma * x + extra[k])[own, None] + alpha * (m - y.mean()) / y.std()
            log_h += jnp.log(shape) + (shape - 1) * (log_age - log_age[event, -1].mean())
            cumulative = (length * WEIGHTS / 2 * jnp.exp(log_h[:, :-1])).sum()
            numpyro.factor(f"events{k}", jnp.where(event, log_h[:, -1], 0).sum() - cumulative)

    return model
