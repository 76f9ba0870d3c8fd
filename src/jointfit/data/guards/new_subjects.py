"""Subjects to predict for, who are unlike any that the model was fitted to."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jointfit.data.guards.doubt import Doubt, Fitted, Reading
from jointfit.data.guards.levels import is_slip_for
from jointfit.data.profile import fingerprint, visit_gaps
from jointfit.data.study import Rows
from jointfit.spec.expression import compared_texts, is_text, labels


def unlike_study(reading: Reading) -> Iterator[Doubt]:
    assert reading.fitted is not None
    profile = reading.fitted.profile
    named = [(c, text) for root in reading.spec.expressions for _, c, text in compared_texts(root)]
    for column in reading.columns:
        if column.key in profile["ranges"] and not is_text(column.values):
            low, high = profile["ranges"][column.key]
            if (far := (column.values < low) | (column.values > high)).any():
                yield Doubt(
                    column.name,
                    f"'{column.name}' is {reading.cells(column, far)}. The study makes {low:g} to "
                    f"{high:g} plausible.",
                    "Check the value and its unit.",
                )
        if column.name == reading.spec.centre:
            centres = reading.fitted.centres
            for typed in set(labels(column.values)) - set(centres):
                for meant in (centre for centre in centres if is_slip_for(typed, centre)):
                    yield Doubt(
                        column.name,
                        f"'{column.name}' is {reading.cells(column, column.values == typed)}. It "
                        f"would count as a new one, though the study had '{meant}'.",
                        "Spell it as the study did.",
                    )
        if texts := [text for name, text in named if name == column.name]:
            known, values = profile["levels"].get(column.key), labels(column.values)
            new = [
                level
                for level in pd.unique(values)
                if level not in texts
                and (
                    fingerprint(level) not in known
                    if known
                    else any(is_slip_for(level, text) for text in texts)
                )
            ]
            if new:
                yield Doubt(
                    column.name,
                    f"'{column.name}' is {reading.cells(column, np.isin(values, new))}, a level "
                    f"that the model was not fitted with. It would count as not '{texts[0]}'.",
                    "Spell it as the study did.",
                )


def are_far_apart(fitted: Fitted, marker: str, visits: Rows, subjects: int) -> np.ndarray:
    """By subject: whether they have several gaps between visits, and all are long for the study."""
    gap, subject = visit_gaps(visits)
    long = np.bincount(subject, gap > fitted.profile["long_gaps"].get(marker, np.inf), subjects)
    return np.asarray((long >= 2) & (long == np.bincount(subject, minlength=subjects)))


def unlike_schedule(reading: Reading) -> Iterator[Doubt]:
    """Visits after the landmark count too: in a smaller unit, most of them would be."""
    assert reading.fitted is not None
    spec, study, fitted = reading.spec, reading.study, reading.fitted
    length = fitted.end - fitted.origin
    latest = np.maximum(fitted.end + length / 2, reading.landmark)
    for name, (table, owner) in (reading.sources.visits if reading.sources else {}).items():
        time, odd = table.values(spec.time), np.zeros(len(study), bool)
        visits = Rows(owner, time, {}).where(np.lexsort((time, owner)))
        if (early := time < fitted.profile.get("earliest", -np.inf)).any():
            yield Doubt(
                spec.time,
                f"A visit of {reading.subjects(np.unique(owner[early]))} is long before any in the "
                f"study: '{spec.time}' comes to {time.min():.4g}.",
                "Check its date, and that of the origin.",
            )
        odd[visits.subject[visits.time > latest]] = True
        odd |= are_far_apart(fitted, name, visits, len(study))
        if odd.any():
            times = np.unique(visits.time[visits.subject == odd.argmax()])
            yield Doubt(
                spec.time,
                f"The visits of {reading.subjects(np.flatnonzero(odd))} are further apart or later "
                f"than the study's: the first has '{spec.time}' at "
                f"{', '.join(f'{t:.4g}' for t in times[-4:])}, and the study ended at "
                f"{fitted.end:.3g}.",
                "Give them in the study's unit, from its origin.",
            )
