"""A study after the audit: plain arrays, with subjects numbered in the order of their ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

NO_EVENT = -1


class Rows(NamedTuple):
    """Rows that belong to subjects, sorted by subject and then time."""

    subject: np.ndarray
    time: np.ndarray
    columns: dict[str, np.ndarray]

    def where(self, rows: np.ndarray) -> "Rows":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Rows(self.subject[rows], self.time[rows], columns)

    def of(self, subjects: np.ndarray) -> "Rows":
        """The rows of these subjects, who are renumbered by their position in `subjects`."""
        first = np.searchsorted(self.subject, subjects)
        counts = np.searchsorted(self.subject, subjects, side="right") - first
        owner, rank = unrolled(counts)
        return self.where(first[owner] + rank)._replace(subject=owner)


def unrolled(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts (2, 1): the owners (0, 0, 1) and the ranks (0, 1, 0)."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def just_after(t: np.ndarray) -> np.ndarray:
    """Where a covariate that changes at t has its new value. 0 stays, or log(t) would be finite."""
    return np.where(t == 0, 0.0, np.nextafter(t, np.inf))


class Covariates(NamedTuple):
    """Each subject's covariates at any time."""

    fixed: dict[str, np.ndarray]
    # A covariate that changes takes each row's value just after the row's time. Its first
    # value also holds before that.
    paths: dict[str, Rows]

    def at(self, name: str, subject: np.ndarray, t: np.ndarray | None = None) -> np.ndarray:
        if name in self.fixed:
            return np.asarray(self.fixed[name][subject])
        path = self.paths[name]
        assert t is not None
        # Complex numbers sort by their real part first, which gives a search by (subject, time).
        row = np.searchsorted(path.subject + 1j * path.time, subject + 1j * t) - 1
        return np.asarray(
            path.columns[name][np.maximum(row, np.searchsorted(path.subject, subject))]
        )

    def of(self, subjects: np.ndarray) -> "Covariates":
        return Covariates(
            {name: values[subjects] for name, values in self.fixed.items()},
            {name: path.of(subjects) for name, path in self.paths.items()},
        )


RESPONSE = "(response)"


class Measurements(NamedTuple):
    visits: Rows  # the evaluated response is the column RESPONSE
    covariates: Covariates


class Records(NamedTuple):
    """Each subject is event-free from `entry` to `exit`."""

    entry: np.ndarray
    exit: np.ndarray
    upper: np.ndarray  # the event lies in (exit, upper]; equal to `exit` unless interval-censored
    cause: np.ndarray  # the position of the hazard that struck, or NO_EVENT


@dataclass(frozen=True)
class Study:
    ids: np.ndarray
    markers: dict[str, Measurements]
    covariates: Covariates  # of the hazards
    records: Records
    outcomes: dict[str, np.ndarray]  # the columns inside Surv(), from each subject's last row
    levels: dict[str, list[str]]  # the order of categories, where the user declared one

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def scopes(self) -> list[Covariates]:
        """The hazards' covariates, and then each marker's."""
        return [self.covariates, *(marker.covariates for marker in self.markers.values())]

    def without_visits(self) -> "Study":
        none = np.arange(0)
        markers = {
            name: m._replace(visits=m.visits.where(none)) for name, m in self.markers.items()
        }
        return replace(self, markers=markers)

    def patterns(self, scopes: Sequence[Covariates] | None = None) -> np.ndarray:
        """A number for each subject, which those with the same covariates share."""
        pattern = np.zeros(len(self), int)
        for scope in self.scopes if scopes is None else scopes:
            columns = list(scope.fixed.values())
            for name, path in scope.paths.items():
                first = np.searchsorted(path.subject, np.arange(len(self)))
                changes = np.bincount(path.subject, minlength=len(self)) > 1
                columns += [path.columns[name][first], np.where(changes, first, -1)]
            for values in columns:
                codes = pd.factorize(values, sort=True)[0] + 1
                pattern = pd.factorize(pattern * (codes.max() + 1) + codes, sort=True)[0]
        return pattern

    def of(self, subjects: np.ndarray) -> "Study":
        """The study of these subjects, in this order. One may be named more than once."""
        return replace(
            self,
            ids=self.ids[subjects],
            markers={
                name: Measurements(marker.visits.of(subjects), marker.covariates.of(subjects))
                for name, marker in self.markers.items()
            },
            covariates=self.covariates.of(subjects),
            records=Records(*(values[subjects] for values in self.records)),
            outcomes={name: values[subjects] for name, values in self.outcomes.items()},
        )
