"""Residuals of the hazards and the markers, given each subject's own random effects."""

import numpy as np
import pandas as pd
from scipy import special

from jointfit.arrays.visits import one_by_one
from jointfit.likelihood.batch import Batch
from jointfit.posterior.posterior import Posterior
from jointfit.simulate.measuring import Measuring

_DRAWS = 200
_PERIODS = 10


def _batch(posterior: Posterior, calls: int = 1) -> Batch:
    draws = _DRAWS if len(posterior.study) < 3000 else 20
    return Batch(posterior.frozen, posterior.study, *posterior.paired(draws), calls=calls)


def _expected_until(posterior: Posterior, batch: Batch, t: np.ndarray) -> np.ndarray:
    """Each subject's cumulative hazards from entry, as [hazard, subject]."""
    (entry, exit_time, upper, _), rule = posterior.study.records, posterior.rule.own_nodes()
    totals = batch.cumulative(entry, np.clip(t, entry, exit_time), rule)
    if (within := (upper > exit_time) & (upper <= t)).any():
        # Add the expected H up to an event that lies in the interval.
        window = np.clip(batch.cumulative(exit_time, upper, rule), 1e-8, 500)
        totals = totals + within * (1 - window / np.expm1(window))
    return np.asarray(totals.mean(0))


def event_residuals(posterior: Posterior) -> tuple[pd.DataFrame, pd.DataFrame]:
    """By subject, and by period of time.

    A subject's martingale residual falls with their own time by construction. Sums over periods
    are level under the model.
    """
    study, names, (_, _, upper, cause) = (
        posterior.study,
        list(posterior.frozen.spec.events),
        posterior.study.records,
    )
    events = pd.DataFrame(columns=["id", "event", "time", "status", "cox_snell", "martingale"])
    periods = pd.DataFrame(columns=["event", "start", "stop", "observed", "expected"])
    if not names:
        return events, periods
    edges = np.unique(np.quantile(upper[cause >= 0], np.arange(1, _PERIODS) / _PERIODS))
    edges, batch = (
        np.r_[posterior.frozen.origin, edges[edges < upper.max()], upper.max()],
        _batch(posterior, _PERIODS),
    )
    until = np.array([_expected_until(posterior, batch, edge + 0 * upper) for edge in edges[1:]])
    status = (cause == np.arange(len(names))[:, None]) * 1
    head = {
        "id": np.tile(study.ids, len(names)),
        "event": np.repeat(names, len(study)),
        "time": np.tile(upper, len(names)),
    }
    found = {"status": status, "cox_snell": until[-1], "martingale": status - until[-1]}
    events = pd.DataFrame(head | {name: values.ravel() for name, values in found.items()})
    observed = np.diff(status @ (upper[:, None] <= edges[1:]), prepend=0)
    head = {
        "event": np.repeat(names, len(until)),
        "start": np.tile(edges[:-1], len(names)),
        "stop": np.tile(edges[1:], len(names)),
    }
    return events, pd.DataFrame(
        head
        | {"observed": observed.ravel(), "expected": np.diff(until.sum(2).T, prepend=0).ravel()}
    )


def marker_residuals(posterior: Posterior, rng: np.random.Generator) -> pd.DataFrame:
    """At one posterior draw, which has the same distribution as the truth. A posterior mean is
    shrunk, so residuals from it would rise with the fitted value even under the true model."""
    frozen, study, batch = posterior.frozen, posterior.study, _batch(posterior)
    measuring, draws = Measuring(frozen, study), list(zip(batch.values, batch.b, strict=True))
    one, tables = draws[rng.integers(len(draws))], []
    for marker in frozen.markers:
        rows = study.markers[marker.name].visits
        at = one_by_one(marker, rows, study.ids)
        y, fitted, given = (
            at.observed.y,
            measuring.mean(marker, at, *one),
            measuring.parameters(marker, at, *one),
        )
        below, tied = np.zeros((2, len(y)))
        for _ in range(_DRAWS):
            copy = marker.family.draw(rng, *given, at.observed.known)
            below, tied = below + (copy < y), tied + (copy == y)
        rank = (below + (tied + 1) * rng.uniform(size=len(y))) / (_DRAWS + 1)
        head = {
            "id": study.ids[rows.subject],
            "marker": marker.name,
            "time": rows.time,
            "observed": y,
        }
        found = {"fitted": fitted, "residual": y - fitted, "quantile_residual": special.ndtri(rank)}
        mean = sum(measuring.mean(marker, at, *draw) for draw in draws) / len(draws)
        tables.append(pd.DataFrame(head | found | {"posterior_mean": mean}))
    return (
        pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["id", "marker"])
    )
