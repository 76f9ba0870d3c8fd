"""The data as the density reads it: equal blocks of subjects, with the subject axis last.

Every array in a `Block` has a leading axis over blocks, which the target scans. Ragged things
(visits, panels) are packed in tiles [slot, row], each row belonging to one subject.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jointfit.catalog.backend import Array
from jointfit.data.study import Study, spread
from jointfit.design.design import Design
from jointfit.design.features import Features, SubjectFeatures, TimeFeatures
from jointfit.design.markers import VisitMatrices
from jointfit.design.placement import Placement
from jointfit.design.quadrature import Rule, make_panels, normal_rule, unit_rule
from jointfit.design.shared_nodes import shared_nodes
from jointfit.design.timeline import Breaks

T = TypeVar("T")
BLOCK_SIZE = 1024
LARGE_FROM = 3000  # subjects


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Span:
    """A quadrature rule over an interval of each subject's time."""

    at: TimeFeatures
    weights: Array  # [node, row], 0 for padding
    owner: Array | None  # each row's subject; None when there is one row for each
    from_zero: Array | None  # [row]: whether its first panel needs weights for a power of t
    observed: Array | None  # [node, row]: whether the subject had entered the study by then
    panel: tuple[str, int] = field(metadata={"static": True})


class Entry(NamedTuple):
    """For the probability of having survived to entry."""

    span: Span
    points: Array
    log_weights: Array


class EventData(NamedTuple):
    subjects: SubjectFeatures
    real: Array  # [subject]: false for padding
    risk: Span  # from the origin to the exit
    exit: TimeFeatures | None  # None if nobody has an event there
    struck: Array  # [hazard, subject]: an event at the exit itself
    window: Span | None  # the interval that holds an event
    entry: Entry | None


class VisitData(NamedTuple):
    at: VisitMatrices
    live: Array
    owner: Array | None


class Tiles(NamedTuple):
    item: np.ndarray  # [block, slot, row], -1 for padding
    owner: np.ndarray | None  # [block, row]


class Layout:
    """Cuts a study into blocks and builds their arrays."""

    def __init__(
        self,
        design: Design,
        study: Study,
        size: int | None = None,
        dense: bool = False,
        placement: Placement | None = None,
    ) -> None:
        """`dense` gives every subject one row of a standard length, so that few shapes occur."""
        self.design, self.study, self.features = design, study, Features(design, study)
        self.dense, self.form = dense, replace(design.form, placement=placement or Placement())
        n, shards = len(study), self.form.placement.shards
        self.order = np.arange(n)  # each subject's position in the study that was given
        self.size = size or 8 * ceil(n / (shards * ceil(n / BLOCK_SIZE / shards)) / 8)
        self.count = shards * ceil(n / self.size / shards)
        position = np.arange(self.count * self.size).reshape(self.count, self.size)
        self.subject, self.real = np.minimum(position, n - 1), position < n

    @classmethod
    def for_fitting(
        cls, design: Design, study: Study, placement: Placement | None = None
    ) -> "Layout":
        """A large study is sorted by exit, so that each block can share its nodes."""
        order = (
            np.argsort(study.records.exit, kind="stable")
            if len(study) >= LARGE_FROM
            else np.arange(len(study))
        )
        layout = cls(design, study.of(order), placement=placement)
        layout.order = order
        return layout

    @property
    def is_large(self) -> bool:
        return len(self.study) >= LARGE_FROM

    def pack(self, values: np.ndarray) -> np.ndarray:
        """[..., subject] to [block, ..., subject], with zeros for padding."""
        return np.moveaxis(
            np.where(self.real, values[..., self.subject], np.zeros((), values.dtype)), -2, 0
        )

    def unpack(self, values: Array) -> np.ndarray:
        """[block, ..., subject] to [..., subject]."""
        values = np.moveaxis(np.asarray(values), 0, -2)
        return values.reshape(*values.shape[:-2], self.count * self.size)[..., : len(self.study)]

    def stack(self, build: Callable[[int], T]) -> T:
        """Build each block's arrays, and stack them without holding two copies.

        Another process's blocks stay untouched zeros, which take no memory.
        """
        stacked: Any = None
        for k in self.form.placement.own_blocks(self.count):
            block = build(k)
            if stacked is None:
                stacked = jax.tree.map(lambda x: np.zeros((self.count, *x.shape), x.dtype), block)
            for whole, part in zip(jax.tree.leaves(stacked), jax.tree.leaves(block), strict=True):
                whole[k] = part
        return stacked  # type: ignore[no-any-return]

    def tiles(self, subject: np.ndarray, row_cost: float, slots: int = 1) -> Tiles:
        """Pack items that are sorted by subject. A row costs `row_cost` slots to gather, and a
        subject's only row has at least `slots`."""
        counts = np.bincount(subject, minlength=self.count * self.size)
        _, rank = spread(counts)
        block, longest = subject // self.size, max(int(counts.max()), 1)

        def rows_of(width: int) -> np.ndarray:
            return -(-counts.reshape(self.count, self.size) // width)

        costs = {
            w: rows_of(w).sum(1).max() * (w + row_cost) for w in (1, 2, 4, 8, 16, 32) if w < longest
        }
        if self.dense or not costs or self.size * longest <= min(costs.values()):
            longest = max(longest, slots)
            item = np.full((self.count, longest, self.size), -1)
            item[block, rank, subject % self.size] = np.arange(len(subject))
            return Tiles(item, None)
        width = min(costs, key=costs.__getitem__)
        rows = rows_of(width)
        row = (np.cumsum(rows, 1) - rows).ravel()[subject] + rank // width
        item = np.full((self.count, width, _rounded(int(rows.sum(1).max()))), -1)
        owner = np.full((self.count, item.shape[2]), self.size - 1)
        item[block, rank % width, row], owner[block, row] = (
            np.arange(len(subject)),
            subject % self.size,
        )
        return Tiles(item, owner)

    def subjects(self) -> SubjectFeatures:
        return self.stack(lambda k: self.features.of(self.subject[k]))

    def at(self, t: np.ndarray) -> TimeFeatures:
        """The features at times [node, subject]."""
        return self.stack(lambda k: self.features.at(self.subject[k], t[:, self.subject[k]]))

    def span(
        self,
        low: np.ndarray,
        high: np.ndarray,
        rule: Rule,
        entry: np.ndarray | None = None,
        cuts: Iterable[np.ndarray] = (),
    ) -> Span:
        """Panels also end at the `cuts`, and at `entry`, before which a subject is unobserved."""
        own = [Breaks(subject=np.arange(len(low)), time=t) for t in (*cuts, entry) if t is not None]
        breaks = Breaks.union([self.features.breaks, *own])
        panels = make_panels(low, high, breaks, rule)
        varies = self.dense and len(self.features.breaks.time) > 0
        item, owner = self.tiles(
            panels.subject, 4 / rule.order, _standard(panels.subject, 4) if varies else 1
        )
        nodes, weights = unit_rule(rule.kind, rule.order)
        # Padding has no length, and sits at a time where every feature is finite.
        starts, lengths = (
            np.append(panels.low, self.design.end),
            np.append(panels.high - panels.low, 0),
        )

        def build(k: int) -> Span:
            subject = self.subject[k] if owner is None else self.subject[k][owner[k]]
            start, length = starts[item[k]][:, None], lengths[item[k]][:, None]
            t = (start + length * nodes[:, None]).reshape(-1, len(subject))
            return Span(
                at=self.features.at(subject, t),
                weights=(length * weights[:, None]).reshape(t.shape),
                owner=None if owner is None else owner[k],
                from_zero=start[0, 0] == 0,
                observed=None if entry is None else t > entry[subject],
                panel=(rule.kind, rule.order),
            )

        return self.stack(build)

    def shared_span(self, high: np.ndarray, rule: Rule) -> Span:
        design = self.design

        def build(k: int) -> Span:
            subject = self.subject[k]
            t, weights = shared_nodes(
                design.origin, high[subject], self.features.breaks.shared, rule, design.end
            )
            return Span(
                self.features.at(subject, t),
                weights * self.real[k],
                None,
                None,
                None,
                (rule.kind, rule.order),
            )

        return self.stack(build)

    def events(self, rule: Rule, divisor: bool = True) -> EventData:
        design, (entry, exit_time, upper, cause) = self.design, self.study.records
        origin, hazards = np.full(len(entry), design.origin), np.arange(len(design.hazards))
        delayed, exact = bool((entry > design.origin).any()), upper == exit_time
        struck = (cause == hazards[:, None]) & exact
        survival = None
        if delayed and divisor:
            points = normal_rule(design.form.effects, rule.entry_level)
            survival = Entry(
                self.span(origin, entry, rule.own_nodes()), *self.stack(lambda _: points)
            )
        watched = delayed and any(hazard.censoring for hazard in design.form.hazards)
        return EventData(
            subjects=self.subjects(),
            real=self.real,
            risk=self.shared_span(exit_time, rule)
            if rule.shared
            else self.span(origin, exit_time, rule, entry if watched else None),
            exit=self.at(np.where(struck.any(0), exit_time, design.end)[None])
            if struck.any()
            else None,
            struck=self.pack(struck),
            window=None if exact.all() else self.span(exit_time, upper, rule.own_nodes()),
            entry=survival,
        )

    def visits(self, name: str, at: VisitMatrices) -> VisitData:
        subject = self.study.markers[name].visits.subject
        item, owner = self.tiles(subject, 2, _standard(subject, 8) if self.dense else 1)

        def packed(values: np.ndarray) -> np.ndarray:
            # Padding repeats a real visit, so that its density is finite before it is masked.
            source = values if values.shape[-1] else np.ones((*values.shape[:-1], 1))
            return np.ascontiguousarray(np.moveaxis(source[..., item], -3, 0))

        return VisitData(jax.tree.map(packed, at), item >= 0, owner)

    def initial_rule(self, kind: str = "gauss", nodes: int | None = None) -> Rule:
        breaks, design = self.features.breaks, self.design
        pieces = len(breaks.shared) + len(breaks.time) / len(self.study) >= 2
        power_law = any(hazard.baseline.power_law for hazard in design.hazards)
        rule, (entry, exit_time, _, _) = (
            Rule.initial(kind, nodes, pieces, bool(design.form.steps), power_law),
            self.study.records,
        )
        watched = any(h.censoring for h in design.form.hazards) and (entry > design.origin).any()
        own_breaks = len(breaks.time) or design.form.steps or watched
        if (
            not self.is_large
            or kind != "gauss"
            or nodes
            or own_breaks
            or (np.diff(exit_time) < 0).any()
        ):
            return rule
        return replace(rule, shared=True, graded=power_law)


def _rounded(rows: int) -> int:
    """A few standard sizes, so that similar studies share compiled code."""
    step = max(8, 2 ** (rows.bit_length() - 4))
    return step * ceil(max(rows, 1) / step)


def _standard(subject: np.ndarray, least: int) -> int:
    """The power of 2 that holds the longest run of one subject."""
    return max(least, 1 << (int(np.bincount(subject).max(initial=1)) - 1).bit_length())
