"""A subject's future, cut into equal cells of time."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jointfit.arrays.cells import CELL_RULE, cell_panels, raised_counts, stacked
from jointfit.arrays.features import Features, TimeFeatures
from jointfit.arrays.layout import Layout
from jointfit.arrays.slots import BySlot, Slots, SlottedFuture
from jointfit.arrays.spans import Span, nodes_on, on_panels
from jointfit.catalog.backend import Array
from jointfit.data.paths import state_after
from jointfit.quadrature.time import Rule
from jointfit.structure.predictors import FrozenHazard
from jointfit.structure.processes import count_shapes, restarts_of
from jointfit.terms.timeline import Breaks

TOLERANCE = 6e-4  # between a grid and one twice as fine
_CELLS, _MOST_CELLS = 16, 256
# Arrays by slot grow with the square of the number of cells, so their finest grids are coarser.
_CELLS_WITH_SLOTS = {128: 96, 256: 128}
_RATIO, _MOST_GRIDS = 4, 4  # a horizon that is this many times nearer gets a shorter grid


class Ages(NamedTuple):
    """A reset baseline alone: on cells from 0, on cells from the clock's present age, and on one
    more, which is to be taken from the first of those."""

    span: Span
    position: Array  # of each node within its cell, from 0 to 1


class Grid(NamedTuple):
    hazards: dict[str, Span]  # for each combination of counts, and without a reset baseline
    ages: dict[str, Ages]
    by_slot: dict[str, BySlot]  # with time_of(), in place of both, for a clock that can restart
    slots: Slots | None
    step: Array
    reached: Array  # [horizon, cell, subject]: the share of a cell that lies before a horizon
    area: Array  # and its integral over time


class Grids(NamedTuple):
    each: Grid  # along a first axis
    initial: Array  # [state, subject]
    distance: Array  # [horizon, subject]


def _ages(hazard: FrozenHazard, age: np.ndarray, edges: np.ndarray) -> list[Ages]:
    # A power of t is hard to integrate from just after 0, and easy from 0 itself.
    near, state = age < edges[:, 1:2], hazard.constants.baseline
    low = np.concatenate([edges[:, :-1], age * ~near, age + edges[:, 1:-1], 0 * edges[:, :1]], 1)
    high = np.concatenate([edges[:, 1:], age + edges[:, 1:], age * near], 1)
    found = []
    for k, (start, length) in enumerate(
        zip(*cell_panels(low, high, Breaks(np.array(hazard.baseline.jumps(state)))), strict=True)
    ):
        t, weights = nodes_on(start, length, CELL_RULE)
        at = TimeFeatures({}, (), {}, {hazard.name: hazard.baseline.basis(state, t)})
        from_zero = {hazard.name: start == 0} if hazard.baseline.power_law else {}
        span = Span(at, weights, None, from_zero, (CELL_RULE.kind, CELL_RULE.order))
        found.append(
            Ages(span, (t.reshape(len(low[k]), -1, len(age)) - low[k][:, None]) / edges[k, 1])
        )
    return found


def _with_more_events(layout: Layout, start: np.ndarray, more: tuple[int, ...]) -> Features:
    if not any(more):
        return layout.features
    counts = raised_counts(layout.frozen.spec, layout.study, start, more)
    return Features(layout.frozen, layout.study.with_paths(counts))


def grids_of(layout: Layout, start: np.ndarray, horizons: np.ndarray, rule: Rule) -> Grids:
    """For a dense layout of one block, without the censoring hazards. The rule's panels set the
    number of cells. `horizons` is [horizon, subject]."""
    frozen, everyone, after = layout.frozen, np.arange(len(start)), np.nextafter(start, np.inf)
    count = min(_CELLS * rule.panels, _MOST_CELLS)
    if frozen.spec.timed:
        count = _CELLS_WITH_SLOTS.get(count, count)
    cells, distance = np.arange(count)[:, None], horizons - start
    longest = np.maximum(distance.max(0), 1e-9 * (frozen.end - frozen.origin))
    nearer = np.log(longest / np.where(distance > 0, distance, longest)) // np.log(_RATIO)
    nearer = np.minimum(nearer, _MOST_GRIDS - 1)
    own = np.where(nearer == np.unique(nearer)[:, None, None], distance, 0)
    step = np.where(own.any(1), own.max(1), longest) / len(cells)
    edges = step[:, None] * np.arange(len(cells) + 1)[:, None]
    panels = cell_panels(start + edges[:, :-1], start + edges[:, 1:], layout.features.breaks)

    hazards: list[dict[str, Span]] = [{} for _ in step]
    ages: list[dict[str, Ages]] = [{} for _ in step]
    by_slot: list[dict[str, BySlot]] = [{} for _ in step]
    future = SlottedFuture(layout, start + edges) if frozen.spec.timed else None
    for name, shape in count_shapes(frozen).items():
        if future and (clocks := restarts_of(frozen.spec, name)):
            for slotted, of_grid in zip(
                by_slot, future.spans(name, clocks[0][0], shape), strict=True
            ):
                slotted[name] = of_grid
            continue
        hazard = frozen.hazards[list(frozen.spec.events).index(name)]
        variants = [
            _with_more_events(layout, start, more) for more in itertools.product(*map(range, shape))
        ]
        for spans, *cut in zip(hazards, *panels, strict=True):
            spans[name] = stacked(
                [on_panels(f, [name], everyone, cut[0], cut[1], CELL_RULE) for f in variants]
            )
            if hazard.spec.resets:
                spans[name] = replace(
                    spans[name], at=spans[name].at._replace(baselines={}), from_zero={}
                )
        if hazard.spec.resets:
            age = np.maximum(start - layout.features.zero(name, everyone, after[None])[0], 0)
            for kept, found in zip(ages, _ages(hazard, age, edges), strict=True):
                kept[name] = found
    beyond = np.maximum(own[:, :, None] / step[:, None, None] - cells, 0)
    reached = np.minimum(beyond, 1)
    area = (beyond - reached + reached**2 / 2) * step[:, None, None]
    slots = future.slots() if future else [None] * len(step)
    each = stacked(
        [
            Grid(*parts)
            for parts in zip(hazards, ages, by_slot, slots, step, reached, area, strict=True)
        ]
    )
    state = state_after(frozen.spec, layout.study, start)
    return Grids(each, (np.arange(frozen.spec.states.real)[:, None] == state) * 1.0, distance)
