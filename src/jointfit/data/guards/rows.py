"""Rows that should not be there, and rows that should."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jointfit.catalog.families import FAMILIES
from jointfit.data.guards.doubt import Doubt, Reading
from jointfit.data.profile import copies
from jointfit.data.study import RESPONSE


def repeated_rows(reading: Reading) -> Iterator[Doubt]:
    """Replicate readings sometimes agree. After a bad merge, all the rows at a time do."""
    for name, (visits, _) in reading.study.markers.items():
        y = pd.factorize(visits.columns[RESPONSE])[0]
        same_visit = (np.diff(visits.subject) == 0) & (np.diff(visits.time) == 0)
        if not same_visit.any():
            continue
        if reading.fitted and name not in reading.fitted.profile.get("replicated", [name]):
            if (again := copies(visits)).any():
                yield Doubt(
                    name,
                    f"Rows of '{name}' are exact copies for "
                    f"{reading.subjects(visits.subject[again])}, first at {reading.spec.time} "
                    f"{visits.time[again][0]:.4g}. The study had no such rows.",
                    "Copies would pass for precise measurements: keep one row of each.",
                )
            continue
        runs = np.flatnonzero(np.append(True, ~same_visit | (np.diff(y) != 0)))
        first = np.flatnonzero(np.append(True, ~same_visit)[runs])
        lengths = np.diff(runs, append=len(y))
        tied = np.add.reduceat(lengths, first) > 1
        copied = np.gcd.reduceat(lengths, first) > 1
        # Two readings of a count or a category often agree, so those need more to be sure.
        is_discrete = FAMILIES[reading.spec.markers[name].family].discrete
        least, share = (30, 0.995) if is_discrete or y.max() < 10 else (4, 0.9)
        if reading.fitted and not is_discrete and len(reading.study) < 10:  # visits pasted twice
            least, share = 2, 0.9
        if copied.sum() >= max(least, share * tied.sum(), 0.1 * len(first)):
            whose = reading.subjects(visits.subject[runs[first[copied]]])
            yield Doubt(
                name,
                f"At {copied.sum()} of the {len(first)} visits of '{name}', the rows are exact "
                f"copies, as after a merge ({whose}).",
                "Copies would pass for precise measurements: keep one row of each.",
            )


def cut_short(reading: Reading) -> Iterator[Doubt]:
    """A file in the order of its subjects that ends early leaves the last of them no row."""
    sources, study = reading.sources, reading.study
    if sources is None or sources.one_table:
        return
    n = len(study)
    for name, (table, subject) in sources.visits.items():
        seen = np.bincount(subject, minlength=n) > 0
        if seen.sum() < 20 or (~seen).sum() < max(10, min(n / 20, 500)):
            continue
        as_listed, as_text = pd.unique(sources.subjects.subject), np.argsort(study.ids.astype(str))
        for order in (np.arange(n), as_listed, as_text, np.arange(n)[::-1]):
            last = np.flatnonzero(seen[order])[-1]
            lost, by_chance = order[last + 1 :], (last + 2 - seen.sum()) / (last + 3)
            if order[last] != subject[-1] or len(lost) < max(10, min(n / 20, 500)):
                continue
            # The latest recruits may not have been followed until a first visit.
            first = study.markers[name].visits
            due = (
                np.median(first.time[np.diff(first.subject, prepend=-1) > 0])
                if len(first.time)
                else 0
            )
            if by_chance ** len(lost) < 1e-9 and (
                not study.outcomes or np.median(study.records.upper[lost]) > due
            ):
                yield Doubt(
                    name,
                    f"The last {len(lost)} subjects have no row of '{name}' in {table.title} "
                    f"({reading.subjects(lost)}), unlike those before them.",
                    "The file may be cut short: copy or export it again.",
                )
                break
