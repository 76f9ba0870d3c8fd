"""A column that two formulas read, from different tables, must say the same in both."""

from itertools import combinations

import numpy as np
import pandas as pd

from jointfit.data.sources import Sources
from jointfit.data.study import Covariates, Study
from jointfit.errors import InputError
from jointfit.spec.expression import is_text, label, labels
from jointfit.spec.model import ModelSpec

_FEWEST_WHO_CHANGE = 3


def require_agreement(spec: ModelSpec, study: Study, sources: Sources) -> None:
    roster = sources.subjects.table
    for name in (*study.covariates.fixed, *study.covariates.paths):
        for table, _ in (sources.subjects, *sources.visits.values()):
            is_own = name in roster and spec.time not in roster
            if not is_own and spec.time in table and table.find(name) == table.find(spec.time):
                raise InputError(
                    f"The time is '{spec.time}' in the model but '{name}' in a formula. Spell "
                    "them alike."
                )
    tables = [roster, *(linked.table for linked in sources.visits.values())]
    headers = {column for table in tables for column in table.header}
    everyone = np.arange(len(study))
    for first, second in combinations(study.scopes, 2):
        for a, b in ((a, b) for a in _names(first) for b in _names(second)):
            if a != b and (a.casefold() != b.casefold() or {a, b} <= headers):
                continue
            if a in first.paths and b in second.paths:
                continue  # each is known at its own times
            points = [(everyone, np.full(len(study), -1e300))]
            # A column that does change starts from the other's value. One stray row is a slip.
            path = first.paths.get(a, second.paths.get(b))
            if path and len(set(path.subject[1:][np.diff(path.subject) == 0])) < min(
                _FEWEST_WHO_CHANGE, len(study) / 20
            ):
                points.append((path.subject, np.nextafter(path.time, np.inf)))
            for subject, t in points:
                _require_equal(
                    sources, a, subject, first.at(a, subject, t), second.at(b, subject, t)
                )


def _names(scope: Covariates) -> list[str]:
    return [*scope.fixed, *scope.paths]


def _require_equal(
    sources: Sources, name: str, subject: np.ndarray, a: np.ndarray, b: np.ndarray
) -> None:
    if is_text(a) or is_text(b):
        differs = labels(a) != labels(b)
    else:
        differs = ~np.isclose(a, b, rtol=1e-3, atol=0)  # one table may be rounded
    if (differs := differs & ~pd.isna(a) & ~pd.isna(b)).any():
        raise InputError(
            f"'{name}' differs between the tables, for {sources.named(subject[differs])}: the "
            f"first has both {label(a[differs][0])} and {label(b[differs][0])}. Correct one "
            "table, or if these are different things, rename one column."
        )
