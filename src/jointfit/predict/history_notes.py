"""What a prediction assumes about the terms that read a patient's past events."""

from collections.abc import Iterator

import numpy as np

from jointfit.data.history import History, add_note
from jointfit.data.paths import began_after, entered_mid_stay, transitions
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.structure.model import FrozenModel
from jointfit.structure.processes import count_terms


def _tells_apart(frozen: FrozenModel, column: str, highest: int, count: float) -> bool:
    """Whether the formulas would treat these counts differently, as pmin() may not."""
    try:
        terms = count_terms(frozen, column, np.array([highest, count], float))
    except InputError:  # as when cut() has no interval for it
        return True
    return any(values[0] != values[1] for _, values in terms)


def _assumptions(frozen: FrozenModel, study: Study) -> Iterator[tuple[np.ndarray, str]]:
    """Each assumption: for which subjects it is made, and its note."""
    spec = frozen.spec
    everyone = np.arange(len(study))
    for column, hazard in spec.counted.items():
        highest = frozen.constants.highest_counts[column]
        event = list(spec.events)[hazard]
        counts = study.covariates.at(column, everyone, np.nextafter(study.records.exit, np.inf))
        for count in np.unique(counts[counts > highest]):
            if _tells_apart(frozen, column, highest, count):
                yield (
                    counts == count,
                    f"{count:.0f} earlier '{event}', more than anyone in the study: {column} is "
                    f"capped at {highest}",
                )
    for column, hazard in spec.timed.items():
        yield (
            began_after(spec, study, column) & ~np.isin(everyone, study.events_of(hazard).subject),
            f"'{list(spec.events)[hazard]}' came before entry: {column} is taken as "
            f"{spec.origin or 0:g}",
        )
    has_not_moved = ~np.isin(everyone, transitions(spec, study).subject)
    for name in spec.events:
        yield (
            entered_mid_stay(spec, study, name, frozen.origin) & has_not_moved,
            f"the clock of '{name}' is taken to have run since {frozen.origin:g}",
        )


def with_history_notes(frozen: FrozenModel, history: History) -> History:
    notes = history.notes.copy()
    for where, note in _assumptions(frozen, history.study):
        add_note(notes, where & ~history.ended, note)
    return history._replace(notes=notes)
