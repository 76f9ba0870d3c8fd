"""One marker's columns: at its visits, and as a trajectory that a hazard can read."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jointfit.catalog.associations import FUNCTIONALS
from jointfit.catalog.families import FAMILIES
from jointfit.data.study import RESPONSE, Rows
from jointfit.design.coding import Coding, Column, Product, level_numbers
from jointfit.design.timeline import Breaks, Timeline
from jointfit.errors import InputError, listing
from jointfit.spec.expression import Association, columns_in
from jointfit.spec.model import ModelSpec


class VisitMatrices(NamedTuple):
    """Everything about the visits, with the visit axis last."""

    y: np.ndarray
    fixed: np.ndarray
    random: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    known: dict[str, np.ndarray]


def split_by_time(pieces: Product, timed: Collection[str]) -> tuple[Product, Product]:
    """A column as a part that changes with time, times a part that belongs to the subject."""
    changing = tuple(p for p in pieces if any(name in timed for name in columns_in(p.factor)))
    return changing, tuple(p for p in pieces if p not in changing)


def require_finite(matrix: Iterable[np.ndarray], names: Sequence[str], ids: np.ndarray) -> None:
    """`matrix` is [column, ..., row], and `ids` holds each row's subject."""
    for name, values in zip(names, matrix, strict=True):
        bad = ~np.isfinite(np.atleast_2d(values)).all(0)
        if bad.any():
            subjects = dict.fromkeys(ids[np.broadcast_to(bad, ids.shape)])
            raise InputError(
                f"The term '{name}' is infinite or undefined for subjects {listing(subjects)}. "
                "Correct the values, or change the term, as with log(x + 1) for log(x)."
            )


class MarkerDesign:
    """m(t) is the sum over `time_parts` of each part times a coefficient of the subject's."""

    def __init__(
        self, spec: ModelSpec, name: str, constants: dict[str, Any], changing: Collection[str]
    ) -> None:
        self.name, self.marker, self.constants = name, spec.markers[name], constants
        self.family = FAMILIES[self.marker.family]
        self.coding = Coding(constants["factors"], spec.functions)
        self.fixed = self.coding.columns(self.marker.fixed)[self.family.ordered :]
        blocks: list[list[Column]] = []
        for bar in self.marker.random:
            columns = self.coding.columns(bar.terms)
            blocks += [columns] if bar.correlated else [[column] for column in columns]
        self.random = [column for block in blocks for column in block]
        self.block_sizes = [len(block) for block in blocks]
        self.scale = self.coding.columns(self.marker.scale_terms)
        splits = [split_by_time(c.pieces, {spec.time, *changing}) for c in self.fixed + self.random]
        self.time_parts = list(dict.fromkeys(timed for timed, _ in splits))
        self.part_of = tuple(self.time_parts.index(timed) for timed, _ in splits)
        self.subject_parts = [own for _, own in splits]

    @property
    def conjugate(self) -> bool:
        """Whether the likelihood is exactly a quadratic in the random effects, with one scale."""
        return self.marker.family == "gaussian" and not self.scale and not self.marker.known

    def at_visits(self, visits: Rows, ids: np.ndarray) -> VisitMatrices:
        count, lookup = len(visits.time), visits.columns.__getitem__

        def matrix(columns: list[Column]) -> np.ndarray:
            values = self.coding.matrix([c.pieces for c in columns], lookup, count)
            require_finite(values, [c.name for c in columns], ids[visits.subject])
            return values

        def number(node: Any) -> np.ndarray:
            values = np.zeros(count) + self.coding.code(node, lookup)[0]
            require_finite(values[None], [node.text], ids[visits.subject])
            return values

        y = visits.columns.get(RESPONSE, np.zeros(count))  # a planned visit has none
        if self.family.ordered and RESPONSE in visits.columns:
            y = level_numbers(self.marker.response, y, self.constants["levels"]) + 1.0
        return VisitMatrices(
            y,
            matrix(self.fixed),
            matrix(self.random),
            matrix(self.scale),
            sum((number(node) for node in self.marker.offsets), np.zeros(count)),
            {key: number(node) for key, node in self.marker.known.items()},
        )

    def read(
        self, association: Association, line: Timeline, subject: np.ndarray, t: np.ndarray
    ) -> list[np.ndarray]:
        """The association's linear map, applied to each time part."""
        functional = FUNCTIONALS[association.kind]
        t = np.maximum(t - association.lag, line.origin)
        if functional.derivative == 0:
            return line.values(self.time_parts, subject, t)
        if functional.derivative > 0:
            return line.derivatives(self.time_parts, subject, t, functional.derivative)
        breaks = line.breaks(self.marker.trajectory_factors, smoothness=99)
        areas = line.integrals(self.time_parts, subject, t, breaks)
        start = np.maximum(t - association.window, line.origin)
        if np.isfinite(association.window):
            before = line.integrals(self.time_parts, subject, start, breaks)
            areas = [whole - early for whole, early in zip(areas, before, strict=True)]
        if not functional.averaged:
            return areas
        empty = t == start
        values = line.values(self.time_parts, subject, t)
        return [
            np.where(empty, v, area / np.where(empty, 1, t - start))
            for v, area in zip(values, areas, strict=True)
        ]

    def breaks(self, association: Association, line: Timeline) -> Breaks:
        derivative = FUNCTIONALS[association.kind].derivative
        own = Breaks.union(
            [
                Breaks(np.array([line.origin])),
                line.breaks(self.marker.trajectory_factors, 1 + derivative),
            ]
        )
        delays = [association.lag, association.lag + association.window]
        return Breaks.union(own.later(delay) for delay in delays if np.isfinite(delay))
