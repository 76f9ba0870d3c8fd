"""A submodel's data as functions of time: values, derivatives, integrals and kinks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jointfit.catalog.backend import Array, float64
from jointfit.catalog.functions import BUILT_IN, CUT
from jointfit.data.study import Covariates, just_after, unrolled
from jointfit.spec.expression import columns_in, evaluate, reads_marker
from jointfit.spec.syntax import Node
from jointfit.terms.bases import basis
from jointfit.terms.coding import Coding, Lookup, Product, argument

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_SCAN_POINTS = 64
_HALF_LIVES = (3, 8, 16, 30)


class Breaks(NamedTuple):
    """The times at which an integrand has a kink or a jump."""

    shared: np.ndarray = np.empty(0)
    subject: np.ndarray = np.empty(0, int)
    time: np.ndarray = np.empty(0)

    @classmethod
    def union(cls, parts: Iterable["Breaks"]) -> "Breaks":
        return cls(*(np.concatenate(arrays) for arrays in zip(cls(), *parts, strict=True)))

    def later(self, delay: float) -> "Breaks":
        return Breaks(self.shared + delay, self.subject, self.time + delay)


@dataclass(frozen=True)
class Timeline:
    """In every method, `subject` is [row] and `t` is [node, row or 1]."""

    coding: Coding
    covariates: Covariates
    clock: str
    origin: float
    end: float  # of the training follow-up; sets the scale of searches and grids
    subjects: int

    def lookup(self, subject: np.ndarray, t: np.ndarray) -> Lookup:
        return lambda name: t if name == self.clock else self.covariates.at(name, subject[None], t)

    def values(
        self, products: Sequence[Product], subject: np.ndarray, t: np.ndarray
    ) -> list[np.ndarray]:
        return [np.atleast_2d(v) for v in self.coding.products(products, self.lookup(subject, t))]

    def own_values(self, products: Sequence[Product], subject: np.ndarray) -> np.ndarray:
        """Of products that do not change with time, as [product, subject]. One who was never
        measured may lack a column that only measurements need, and gets zeros."""
        fixed = self.covariates.fixed
        names = {name for product in products for p in product for name in columns_in(p.factor)}
        known = ~np.any(
            [np.zeros(len(subject), bool), *(pd.isna(fixed[n][subject]) for n in names)], 0
        )
        matrix = np.zeros((len(products), len(subject)))
        if known.any():
            matrix[:, known] = self.coding.matrix(
                products, lambda n: fixed[n][subject[known]], known.sum()
            )
        return matrix

    def derivatives(
        self, products: Sequence[Product], subject: np.ndarray, t: np.ndarray, order: int
    ) -> list[np.ndarray]:
        """Exact first or second derivatives. A covariate is flat between its changes."""
        lookup = self.lookup(subject, t)
        jets = {
            f: self._jet(f, lookup, t) for f in dict.fromkeys(p.factor for q in products for p in q)
        }
        results = []
        for product in products:
            f, f1, f2 = np.ones((1, 1)), np.zeros((1, 1)), np.zeros((1, 1))
            for factor, k in product:
                g, g1, g2 = (part[k] for part in jets[factor])
                f, f1, f2 = f * g, f1 * g + f * g1, f2 * g + 2 * f1 * g1 + f * g2
            results.append((f1, f2)[order - 1])
        return results

    def _jet(self, factor: Node, lookup: Lookup, t: np.ndarray) -> tuple[np.ndarray, ...]:
        """A factor's pieces with their first two derivatives."""
        value, inner = self.coding.code(factor, lookup), argument(factor)
        state = self.coding.states.get(factor.key, {})
        if "levels" in state or self.clock not in columns_in(inner):
            return value, np.zeros((len(value), 1, 1)), np.zeros((len(value), 1, 1))
        x1, x2 = (
            (np.ones((1, 1)), np.zeros((1, 1)))
            if inner.kind == "name"
            else self._rates(inner, lookup, t)
        )
        if not state:
            return value, x1[None], x2[None]
        x = self.coding.evaluate(inner, lookup)
        slope = basis(state, x, 1)
        return value, slope * x1, basis(state, x, 2) * x1**2 + slope * x2

    def _rates(self, node: Node, lookup: Lookup, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        import jax

        def value(clock: Array) -> Array:
            def known(part: Node) -> Array:
                if self.clock not in columns_in(part) or part.calls("==", "!=", "%in%"):
                    return self.coding.evaluate(part, lookup)
                return clock if part.kind == "name" else None

            return jax.numpy.asarray(evaluate(node, known, self.coding.functions_in(node)))

        def slope(clock: Array) -> Array:
            return jax.jvp(value, (clock,), (np.ones(t.shape),))[1]

        with float64():
            first, second = jax.jvp(slope, (t,), (np.ones(t.shape),))
        return np.asarray(first), np.asarray(second)

    def areas(
        self,
        products: Sequence[Product],
        subject: np.ndarray,
        start: np.ndarray,
        t: np.ndarray,
        averaged: bool,
    ) -> list[np.ndarray]:
        """Integrals from `start` to t, or those over their length."""
        breaks = self.breaks([p.factor for product in products for p in product], smoothness=99)
        areas = self._integrals(products, subject, t, breaks)
        if (start > self.origin).any():
            before = self._integrals(products, subject, start, breaks)
            areas = [whole - early for whole, early in zip(areas, before, strict=True)]
        if not averaged:
            return areas
        empty, values = t == start, self.values(products, subject, t)
        return [
            np.where(empty, v, area / np.where(empty, 1, t - start))
            for v, area in zip(values, areas, strict=True)
        ]

    def points(
        self,
        factors: Sequence[Node],
        subject: np.ndarray,
        start: np.ndarray,
        t: np.ndarray,
        half_life: float,
        shares: Sequence[float],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Times and weights [point, node, row] for integrals from `start` to t, where no running
        sum will do. Panels end at these `shares` of the way, and at the factors' kinks."""
        breaks = self.breaks(factors, smoothness=99)
        cuts = [*(start + share * (t - start) for share in shares), *np.unique(breaks.shared)]
        cuts += [t - count * half_life for count in _HALF_LIVES if np.isfinite(half_life)]
        cuts += list(self._padded(breaks, subject)) if len(breaks.time) else []
        edges = np.sort(np.clip(np.broadcast_arrays(*cuts), start, t), axis=0)
        half = np.diff(edges, axis=0)[:, None] / 2
        times = np.where(half > 0, edges[:-1, None] + half * (1 + _NODES[:, None, None]), t)
        weights = half * _WEIGHTS[:, None, None] * 0.5 ** ((t - times) / half_life)
        return times.reshape(-1, *times.shape[2:]), weights.reshape(-1, *times.shape[2:])

    def _integrals(
        self, products: Sequence[Product], subject: np.ndarray, t: np.ndarray, breaks: Breaks
    ) -> list[np.ndarray]:
        """Integrals from the origin to t, on a grid that is graded towards the origin."""
        length = self.end - self.origin
        even = np.arange(0, max(t.max() - self.origin, length), length / 16)
        grid = np.unique(
            [
                *(self.origin + even),
                *(self.origin + length * 0.5 ** np.arange(5, 36)),
                *breaks.shared,
            ]
        )
        edges = grid[grid >= self.origin, None]
        if len(breaks.time):
            edges = np.sort(
                np.vstack([edges.repeat(len(subject), 1), self._padded(breaks, subject)]), axis=0
            )
        cell = sum(t >= edge for edge in edges[1:]) + np.zeros(t.shape, int)

        def between(low: np.ndarray, high: np.ndarray) -> list[np.ndarray]:
            half = (high - low) / 2
            totals = [np.zeros((1, 1))] * len(products)
            for x, w in zip(_NODES, _WEIGHTS, strict=True):
                values = self.values(
                    products, subject, np.where(half > 0, low + half * (1 + x), self.end)
                )
                totals = [total + w * half * v for total, v in zip(totals, values, strict=True)]
            return totals

        whole, rest = between(edges[:-1], edges[1:]), between(np.take_along_axis(edges, cell, 0), t)
        return [
            np.take_along_axis(np.vstack([np.zeros_like(cells[:1]), np.cumsum(cells, 0)]), cell, 0)
            + remainder
            for cells, remainder in zip(whole, rest, strict=True)
        ]

    def _padded(self, breaks: Breaks, subject: np.ndarray) -> np.ndarray:
        order = np.argsort(breaks.subject, kind="stable")
        first = np.searchsorted(breaks.subject[order], subject)
        row, rank = unrolled(np.searchsorted(breaks.subject[order], subject, side="right") - first)
        padded = np.full((np.bincount(breaks.subject).max(), len(subject)), self.origin)
        padded[rank, row] = np.maximum(breaks.time[order][first[row] + rank], self.origin)
        return padded

    def breaks(self, factors: Sequence[Node], smoothness: int) -> Breaks:
        """Where the factors have a kink or a jump. A spline's knots count too, unless it keeps
        `smoothness` continuous derivatives there."""
        parts = [self._changes(name for factor in factors for name in columns_in(factor))]
        for factor in dict.fromkeys(factors):
            parts += [self._roots(*switch) for switch in self._switches(factor, smoothness)]
        return Breaks.union(parts)

    def _changes(self, columns: Iterable[str]) -> Breaks:
        """Where any of these covariates takes a new value."""
        parts = []
        for name in dict.fromkeys(columns):
            if name in self.covariates.paths:
                path = self.covariates.paths[name]
                changes = np.flatnonzero(np.diff(path.subject) == 0) + 1
                parts.append(Breaks(subject=path.subject[changes], time=path.time[changes]))
        return Breaks.union(parts)

    def _switches(self, factor: Node, smoothness: int) -> Iterator[tuple[Node, Node]]:
        pairs = [
            (*node.args, Node("number", 0.0))[:2]
            for node in factor.walk()
            if node.kind == "call"
            and node.value in BUILT_IN
            and BUILT_IN[node.value].switches
            and not reads_marker(node)
        ]
        for node in (n for n in factor.walk() if n.calls(CUT) and CUT not in self.coding.functions):
            breaks = self.coding.cuts(node).breaks[1:-1]
            pairs += [(node.args[0], Node("number", at)) for at in breaks]
        state = self.coding.states.get(factor.key, {})
        if "knots" in state and state["degree"] - 1 < smoothness:
            pairs += [
                (argument(factor), Node("number", knot)) for knot in sorted(set(state["knots"]))
            ]
        return ((a, b) for a, b in pairs if self.clock in columns_in(a) + columns_in(b))

    def _roots(self, left: Node, right: Node) -> Breaks:
        """Where two expressions of time cross: found on a grid, then by bisection."""
        gap = Node("call", "-", (left, right))
        personal = columns_in(gap) != [self.clock]

        def above(subject: np.ndarray, t: np.ndarray) -> np.ndarray:
            return self.coding.evaluate(gap, self.lookup(subject, t)) > 0

        grid = self.origin + (self.end - self.origin) * np.linspace(0, 2, _SCAN_POINTS + 1) ** 2
        scanned, times = np.arange(self.subjects if personal else 1), grid[:, None]
        if len((changes := self._changes(columns_in(gap))).time):
            # A covariate that jumps can undo a crossing, so both sides of each jump are scanned.
            jumps = self._padded(changes, scanned)
            times = np.vstack([times.repeat(len(scanned), 1), jumps, just_after(jumps)])
            times = np.sort(times, axis=0)
        side = above(scanned, times)
        times = np.broadcast_to(times, side.shape)
        cell, subject = np.nonzero((side[1:] != side[:-1]) & (times[1:] > just_after(times[:-1])))
        low, high = times[cell, subject], times[cell + 1, subject]
        for _ in range(55):
            middle = (low + high) / 2
            before = above(subject, middle[None])[0] == side[cell, subject]
            low, high = np.where(before, middle, low), np.where(before, high, middle)
        later = high > self.origin + 1e-12 * (self.end - self.origin)
        subject, high = subject[later], high[later]
        return Breaks(subject=subject, time=high) if personal else Breaks(shared=high)
