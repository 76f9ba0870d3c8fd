"""What was read, used and left out."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jointfit.data.study import NO_EVENT, Study
from jointfit.errors import listing
from jointfit.spec.expression import columns_in, labels
from jointfit.spec.model import ModelSpec


@dataclass(frozen=True)
class Audit:
    """Counts and ranges by section, as in `audit["death"]["events"]`. It names no subject."""

    sections: dict[str, dict[str, Any]]

    def __getitem__(self, section: str) -> dict[str, Any]:
        return dict(self.sections[section])

    def to_frame(self) -> pd.DataFrame:
        rows = [(name, *item) for name, items in self.sections.items() for item in items.items()]
        return pd.DataFrame(rows, columns=["section", "item", "value"])

    def __repr__(self) -> str:
        width = max(len(item) for items in self.sections.values() for item in items)
        return "\n".join(
            line
            for name, items in self.sections.items()
            for line in (name, *(f"  {item:<{width}}  {value}" for item, value in items.items()))
        )


def audit(
    spec: ModelSpec, study: Study, dropped: Counter[str], left_out: Mapping[str, Counter[str]]
) -> Audit:
    records = study.records
    censored = records.cause == NO_EVENT
    subjects: dict[str, Any] = {"used": len(study)}
    subjects |= {f"left out: '{column}' missing": count for column, count in dropped.items()}
    subjects |= {"censored": int(censored.sum()), "end of follow-up": _range(records.upper)}
    if spec.dates:
        subjects["dates read as"] = f"{spec.dates['unit']} since '{spec.dates['origin']}'"
    if spec.surv.entry is not None:
        subjects["entry"] = _range(records.entry)
    if (records.upper == records.entry).any():
        subjects["censored with no time at risk"] = int((records.upper == records.entry).sum())
    if study.covariates.paths:
        subjects["covariates that change"] = (
            f"{listing(study.covariates.paths)} (the first value also holds before entry)"
        )
    sections = {"(subjects)": subjects}

    for k, name in enumerate(spec.events):
        struck = records.cause == k
        times = records.exit[struck & (records.upper == records.exit)]
        counts = np.unique(times, return_counts=True)[1]
        sections[name] = {
            "events": int(struck.sum()),
            "status read as": "; ".join(_status_reading(spec, study, name, struck)),
            "events tied with another": int(counts[counts > 1].sum()),
            "censorings tied with an event": int(np.isin(records.exit[censored], times).sum()),
        }

    for name, (visits, covariates) in study.markers.items():
        per_subject = np.bincount(visits.subject, minlength=len(study))
        sections[name] = {
            "measurements used": len(visits.time),
            **left_out[name],
            "visit times": _range(visits.time),
            "measurements per subject": _range(per_subject),
            "subjects with none": int((per_subject == 0).sum()),
        }
        if covariates.paths:
            sections[name]["carried forward between visits"] = listing(covariates.paths)
    return Audit(sections)


def _range(values: np.ndarray) -> str:
    return f"{values.min():.4g} to {values.max():.4g}, median {np.median(values):.4g}"


def _status_reading(spec: ModelSpec, study: Study, name: str, struck: np.ndarray) -> Iterator[str]:
    status, records = spec.events[name].surv.status, study.records
    if status is None:
        within = records.upper > records.exit
        left = within & (records.exit == records.entry)
        exact, between = (struck & ~within).sum(), (within & ~left).sum()
        yield f"{exact} exact, {left.sum()} left-censored, {between} in an interval"
        return
    columns = columns_in(status)
    values = labels(study.outcomes[columns[0]])
    if len(columns) > 1 or len(set(values)) > 12:
        yield f"an event where {status.text}"
        return
    for meaning, where in (("event", struck), ("no event", ~struck)):
        counts = [f"{value} ({count})" for value, count in sorted(Counter(values[where]).items())]
        yield f"{meaning}: {listing(counts, 12) or 'nobody'}"
