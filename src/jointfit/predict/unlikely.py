"""New subjects' measurements that the fitted model finds all but impossible.

`latent.surprise` gives each visit, and each subject's whole course, a distance in SDs. One that is
beyond the limits that the study's data set is a *doubt*, and is refused unless it is confirmed. One
that is very far but within those limits is only noted beside the prediction.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jointfit.data.guards.doubt import Doubt
from jointfit.data.guards.run import require_confirmed
from jointfit.data.history import History, add_note
from jointfit.data.study import RESPONSE, Rows, Study
from jointfit.errors import listing
from jointfit.latent.draws import Draws
from jointfit.latent.surprise import IMPOSSIBLE, surprises
from jointfit.posterior.estimates import Estimates
from jointfit.posterior.posterior import Posterior
from jointfit.posterior.surprise_limits import limits_of
from jointfit.predict.setup import frozen_for
from jointfit.spec.expression import columns_in
from jointfit.spec.inverse import measured

# A message stays short. It describes so many subjects, and lists so many values of each.
_MOST_DESCRIBED = 3
_MOST_VALUES = 5
_UNSEEN = 2.0  # the ratio by which a value is well beyond any in the study


class Unlikely(NamedTuple):
    """One measurement, in its column's own units."""

    marker: str
    subject: int
    time: float
    value: float
    expected: float  # from the subject's other visits; NaN if it is their whole course that is off
    sds: float
    is_doubt: bool  # if not, the study itself had surprises as large, and it is only noted


def _was_fitted(fitted: Study, study: Study, marker: str, rows: np.ndarray) -> np.ndarray:
    """Whether these visits are the fitted study's own, which its audit has let pass."""

    def keys(of: Study, rows: np.ndarray) -> list[tuple[str, float, float]]:
        visits = of.markers[marker].visits.where(rows)
        ids = of.ids[visits.subject].astype(str)
        return list(zip(ids, visits.time, visits.columns[RESPONSE], strict=True))

    doubted = study.ids[study.markers[marker].visits.subject[rows]].astype(str)
    theirs = np.isin(fitted.ids.astype(str), doubted)[fitted.markers[marker].visits.subject]
    known = set(keys(fitted, theirs))
    return np.array([key in known for key in keys(study, rows)], bool)


def _is_unseen(estimates: Estimates, marker: str, visits: Rows) -> np.ndarray:
    column = columns_in(estimates.frozen.spec.markers[marker].response)[0]
    seen = estimates.frozen.constants.profile.get("seen", {})
    if (bounds := seen.get(f"{column} of {marker}")) is None:
        return np.zeros(len(visits.time), bool)
    values = visits.columns[column]
    low, high = bounds
    return np.asarray((low >= 0) & ((values < low / _UNSEEN) | (values > high * _UNSEEN)))


def unlikely_measurements(estimates: Estimates, study: Study) -> Iterator[Unlikely]:
    spec = estimates.frozen.spec
    typical = estimates.pooled.mean(0, keepdims=True)
    draws = Draws(frozen_for(estimates.frozen, study), typical)
    for name, surprise in surprises(draws, study).items():
        visits = study.markers[name].visits
        limits = limits_of(estimates, name)
        # A visit is unlikely `alone`, given the subject's others, or as part of an unlikely course.
        alone = (surprise.of_visits < -limits.below) | (surprise.of_visits > limits.above)
        # The study's heavy tails excuse only values like those that it had.
        alone |= (abs(surprise.of_visits) > IMPOSSIBLE) & _is_unseen(estimates, name, visits)
        alone &= ~np.isnan(surprise.expected)
        in_course = (surprise.of_courses > limits.course)[visits.subject]
        doubted = alone | in_course
        if doubted.any() and isinstance(estimates, Posterior):
            rows = np.flatnonzero(doubted)
            doubted[rows] = ~_was_fitted(estimates.study, study, name, rows)
        # Notes do not depend on the fitted data, so a fit and its export give the same table.
        is_noted = (abs(surprise.of_visits) > IMPOSSIBLE) & ~np.isnan(surprise.expected)
        alone = np.where(doubted, alone, is_noted)
        rows = np.flatnonzero(doubted | alone)
        if not len(rows):
            continue
        subject = visits.subject[rows]
        response = spec.markers[name].response
        values = measured(spec, response, visits.columns[RESPONSE][rows])[1]
        expected = np.where(
            alone[rows], measured(spec, response, surprise.expected[rows])[1], np.nan
        )
        sds = np.where(alone[rows], abs(surprise.of_visits[rows]), surprise.of_courses[subject])
        columns = subject, visits.time[rows], values, expected, sds, doubted[rows]
        for row in zip(*columns, strict=True):
            yield Unlikely(name, *row)


def _described(one: Unlikely, ids: np.ndarray, clock: str, same: Sequence[Unlikely]) -> str:
    """`same` holds the subject's other doubts of this marker."""
    if np.isnan(one.expected):
        values = listing((f"{other.value:.4g}" for other in same), _MOST_VALUES)
        return (
            f"Subject {ids[one.subject]} has {values}, a course that is {one.sds:.0f} SDs from "
            "the study's."
        )
    return (
        f"Subject {ids[one.subject]} has {one.value:.4g} at {clock} {one.time:.4g}, which is "
        f"{one.sds:.0f} SDs from the {one.expected:.3g} that the rest of their data lead to."
    )


def with_surprises(estimates: Estimates, history: History, unlikely: Sequence[Unlikely]) -> History:
    """Notes each surprising value that passed without a doubt, since the answer leans on it."""
    spec = estimates.frozen.spec
    notes = history.notes.copy()
    for one in unlikely:
        if not one.is_doubt:
            column = columns_in(spec.markers[one.marker].response)[0]
            note = f"'{column}' is {one.value:.4g} where about {one.expected:.3g} is expected"
            add_note(notes, np.array([one.subject]), note)
    return history._replace(notes=notes)


def require_likely(estimates: Estimates, study: Study, confirmed: Sequence[str]) -> list[Unlikely]:
    """Refuses a doubt that is not confirmed. It returns all that it found."""
    spec = estimates.frozen.spec
    doubts = []
    unlikely = list(unlikely_measurements(estimates, study))
    by_marker: dict[str, dict[int, list[Unlikely]]] = {}
    for one in unlikely:
        if one.is_doubt:
            by_marker.setdefault(one.marker, {}).setdefault(one.subject, []).append(one)
    for name, by_subject in by_marker.items():
        column = columns_in(spec.markers[name].response)[0]
        examples = (
            _described(theirs[0], study.ids, spec.time, theirs)
            for theirs in list(by_subject.values())[:_MOST_DESCRIBED]
        )
        evidence = (
            f"For subjects {listing(study.ids[list(by_subject)])}, the model does not find "
            f"'{column}' plausible. {' '.join(examples)}"
        )
        doubts.append(Doubt(column, evidence, "Check the values, their unit and their times."))
    require_confirmed(spec, "unlike_study", doubts, confirmed)
    return unlikely
