"""Studies that could be fitted as they stand, but are almost surely not what was meant."""

from collections import Counter
from difflib import SequenceMatcher

import numpy as np

from jointfit.data.study import Study
from jointfit.errors import InputError, listing
from jointfit.spec.expression import compared_texts, labels
from jointfit.spec.model import ModelSpec


def refuse_slips(spec: ModelSpec, study: Study) -> None:
    _bar_without_parentheses(spec)
    _mistyped_status(spec, study)
    _clock_that_stands_still(spec, study)
    _forgotten_entry(spec, study)


def _bar_without_parentheses(spec: ModelSpec) -> None:
    """In `y ~ t + x | id`, the bar takes every term, and no fixed effect is left."""
    for marker in spec.markers.values():
        if marker.fixed == ((),) and marker.formula.rstrip(" \n`").endswith(marker.group):
            raise InputError(
                f'In "{marker.formula}", put the random effects in parentheses, as in '
                f'"y ~ {spec.time} + ({spec.time} | {marker.group})".'
            )


def _mistyped_status(spec: ModelSpec, study: Study) -> None:
    """A rare status that is nearly the event's would otherwise be read as a censoring."""
    statuses = [event.surv.status for event in spec.events.values() if event.surv.status]
    named = [(column, text) for node in statuses for _, column, text in compared_texts(node)]
    for column, text in named:
        counts = Counter(labels(study.outcomes[column]))
        for value, count in counts.items():
            rare = count <= max(2, 0.02 * counts[text]) and (column, value) not in named
            inside = len(text) > 2 and text in value
            if rare and (inside or SequenceMatcher(None, value, text).ratio() >= 0.75):
                raise InputError(
                    f"'{column}' is {value!r} for subjects "
                    f"{listing(study.ids[labels(study.outcomes[column]) == value])}. If that is a "
                    f"slip for '{text}', correct it. If not, say so in Surv(), as in {column} == "
                    f"'{text}' & {column} != '{value}'."
                )


def _clock_that_stands_still(spec: ModelSpec, study: Study) -> None:
    """If `time` names a subject's column, the real time is taken for a covariate."""
    for name, (visits, covariates) in study.markers.items():
        again = np.diff(visits.subject) == 0
        if covariates.paths and again.any() and not np.diff(visits.time)[again].any():
            raise InputError(
                f"The model's time, '{spec.time}', is the same at all of a subject's visits of "
                f"'{name}', while {listing(covariates.paths)} changes. Set time to the column "
                "that holds each visit's own time."
            )


def _forgotten_entry(spec: ModelSpec, study: Study) -> None:
    """With age as the clock and no entry, everyone would be at risk from birth."""
    if spec.surv.entry is not None or spec.origin is not None:
        return
    records = study.records
    first = min(records.exit.min(), *(m.visits.time.min() for m in study.markers.values()))
    if first > records.upper.max() / 2:
        raise InputError(
            f"The hazard starts at 0, but nobody is seen before {spec.time} = {first:.4g}. If "
            "subjects enter later, as when the clock is age, name that column too, as in "
            f"Surv(entry, {spec.surv.exit.text}, ...). If all were followed from 0, set origin = 0 "
            "in the model."
        )
