"""The subjects at risk at a landmark, and the simpler models that predict for them."""

import warnings
from typing import NamedTuple

import numpy as np

from jointfit.arrays.features import Features
from jointfit.data.history import known_at
from jointfit.data.study import NO_EVENT, Study
from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import is_association


class Landmark(NamedTuple):
    """Follow-up is cut at the horizon. A cause counts from 1 among the real events; 0 is none."""

    members: np.ndarray
    time: np.ndarray
    cause: np.ndarray
    last: np.ndarray  # [subject, marker], NaN for one who has no value yet
    covariates: np.ndarray

    def last_values(self, training: "Landmark") -> np.ndarray:
        """One who has none gets the training subjects' mean, and an indicator."""
        known = ~np.isnan(training.last)
        means = np.nansum(training.last, 0) / np.maximum(known.sum(0), 1)
        return np.hstack([np.where(np.isnan(self.last), means, self.last), np.isnan(self.last)])

    def predictors(self, training: "Landmark") -> np.ndarray:
        return np.hstack([self.last_values(training), self.covariates])


def history_at(study: Study, landmark: float) -> tuple[np.ndarray, Study]:
    members = np.flatnonzero((study.records.entry <= landmark) & (study.records.exit > landmark))
    return members, known_at(study.of(members), np.full(len(members), float(landmark)))


def at_landmark(frozen: FrozenModel, study: Study, landmark: float, horizon: float) -> Landmark:
    members, history = history_at(study, landmark)
    _, exit_time, _, cause = (part[members] for part in study.records)
    real = np.array([not hazard.censoring for hazard in frozen.form.hazards])
    number = np.where(
        (cause != NO_EVENT) & (exit_time <= horizon), (np.cumsum(real) * real)[cause], 0
    )

    last = []
    for marker in frozen.markers:
        rows = history.markers[marker.name].visits
        at, value, seen = (
            marker.observed(rows, history.ids),
            np.zeros(len(members)),
            np.zeros(len(members)),
        )
        rough = at.y if marker.family.ordered else marker.rough(at)
        value[rows.subject], seen[rows.subject] = (
            rough,
            1,
        )  # rows are in time order, so the last stays
        last.append(np.where(seen, value, np.nan))
    everyone = np.arange(len(members))
    covariates: dict[str, np.ndarray] = {}
    for hazard in frozen.hazards:
        line = Features(frozen, history).lines[hazard.name]
        plain = [c for c in hazard.columns if not is_association(c) and hazard.spec.role == "event"]
        found = line.values(
            [c.pieces for c in plain], everyone, np.array([[np.nextafter(landmark, np.inf)]])
        )
        covariates |= {
            c.name: np.broadcast_to(v[0], len(members)) for c, v in zip(plain, found, strict=True)
        }
        covariates |= {
            f"stratum {hazard.name} {k}": np.broadcast_to(row, len(members))
            for k, row in enumerate(hazard.stratum(history.covariates.fixed.__getitem__))
        }
    return Landmark(
        members,
        np.minimum(exit_time, horizon),
        number,
        np.reshape(last, (len(last), len(members))).T,
        np.array(list(covariates.values())).T,
    )


class Cox(NamedTuple):
    """A fitted Cox model with Breslow's baseline."""

    centre: np.ndarray
    coefficients: np.ndarray
    times: np.ndarray
    jumps: np.ndarray

    @classmethod
    def fit(cls, time: np.ndarray, has_event: np.ndarray, x: np.ndarray) -> "Cox":
        from statsmodels.duration.hazard_regression import PHReg

        # Principal components drop constant and repeated columns, and make the search easy.
        centre, scale = x.mean(0), np.where(x.std(0) > 1e-12 * np.abs(x).max(0), x.std(0), np.inf)
        _, size, axes = np.linalg.svd((x - centre) / scale / np.sqrt(len(x)), full_matrices=False)
        basis = (axes[size > 1e-6] / size[size > 1e-6, None] / scale).T
        coefficients = np.zeros(x.shape[1])
        if basis.size and has_event.any():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # separation is no harm to a prediction
                model = PHReg(
                    time, (x - centre) @ basis, status=has_event.astype(int), ties="efron"
                )
                coefficients = basis @ model.fit(method="bfgs", maxiter=200).params
        fitted = cls(centre, coefficients, *np.unique(time[has_event], return_counts=True))
        order = np.argsort(time)
        at_risk = np.cumsum(fitted.relative(x)[order][::-1])[::-1][
            np.searchsorted(time[order], fitted.times)
        ]
        return fitted._replace(jumps=fitted.jumps / at_risk)

    def relative(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(np.clip((x - self.centre) @ self.coefficients, -50, 50)))


def marginal_risks(training: Landmark, causes: int) -> np.ndarray:
    """Aalen-Johansen, which for one cause is 1 minus Kaplan-Meier. Returns [cause]."""
    from statsmodels.duration.survfunc import CumIncidenceRight

    if not training.cause.any():
        return np.zeros(causes)
    with np.errstate(all="ignore"):  # its standard errors are not used
        curves = CumIncidenceRight(training.time, training.cause).cinc
    return np.array([curves[k][-1] if k < len(curves) else 0.0 for k in range(causes)])


def cox_risks(training: Landmark, x: np.ndarray, causes: int) -> np.ndarray:
    """Cause-specific Cox models, combined into cumulative incidences. Returns [cause, subject]."""
    models = [
        Cox.fit(training.time, training.cause == k + 1, training.predictors(training))
        for k in range(causes)
    ]
    relative, times = (
        np.array([m.relative(x) for m in models]),
        np.unique(np.concatenate([m.times for m in models])),
    )
    jumps = np.zeros((len(times), causes, 1))
    for k, model in enumerate(models):
        jumps[np.searchsorted(times, model.times), k, 0] = model.jumps
    risks, alive = np.zeros(relative.shape), np.ones(len(x))
    for jump in jumps:
        rates = jump * relative
        drop = -alive * np.expm1(-rates.sum(0))
        risks, alive = risks + drop * rates / rates.sum(0), alive - drop
    return risks
