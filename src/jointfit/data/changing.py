"""How many of a study's subjects have a covariate that changes during follow-up."""

import math

import numpy as np

from jointfit.data.study import Rows, Study
from jointfit.spec.model import ModelSpec


def changing_shares(spec: ModelSpec, study: Study) -> dict[str, float]:
    """For each covariate that changes, the share of subjects in whom it does, in whole percent.

    A subject with a single visit cannot show a change in a marker's covariate, so they do not
    count. The terms that follow from a subject's events, such as previous(), are left out.
    """
    scopes = [(study.covariates, np.ones(len(study), bool))]
    for visits, covariates in study.markers.values():
        scopes.append((covariates, _changes(visits, visits.time, len(study))))
    shares: dict[str, float] = {}
    for covariates, can_show_it in scopes:
        for name, path in covariates.paths.items():
            changes = _changes(path, path.columns[name], len(study))
            if changes.any() and name not in spec.from_history:
                percent = math.ceil(100 * int(changes.sum()) / int((can_show_it | changes).sum()))
                shares[name] = max(shares.get(name, 0.0), percent / 100)
    return shares


def _changes(rows: Rows, values: np.ndarray, subjects: int) -> np.ndarray:
    """By subject: whether these values differ between any two of their rows."""
    differs = (np.diff(rows.subject) == 0) & (values[1:] != values[:-1])
    return np.bincount(rows.subject[1:][differs], minlength=subjects) > 0
