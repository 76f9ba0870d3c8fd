"""A subject's future, cut into equal cells of time."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jointfit.arrays.features import Features, TimeFeatures
from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import Span, nodes_on, on_panels
from jointfit.catalog.backend import Array
from jointfit.data.episodes import Intervals
from jointfit.data.paths import state_after
from jointfit.data.study import Rows, unrolled
from jointfit.quadrature.time import Rule, make_panels
from jointfit.structure.predictors import FrozenHazard
from jointfit.structure.processes import count_shapes
from jointfit.terms.timeline import Breaks

TOLERANCE = 6e-4  # between a grid and one twice as fine
_CELLS, _MOST_CELLS = 16, 256
_CELL_RULE = Rule("gauss", 2)
_RATIO, _MOST_GRIDS = 4, 4  # a horizon that is this many times nearer gets a shorter grid


class Ages(NamedTuple):
    """A reset baseline alone: on cells from 0, on cells from the clock's present age, and on one
    more, which is to be taken from the first of those."""

    span: Span
    position: Array  # of each node within its cell, from 0 to 1


class Grid(NamedTuple):
    hazards: dict[str, Span]  # for each combination of counts, and without a reset baseline
    ages: dict[str, Ages]
    step: Array
    reached: Array  # [horizon, cell, subject]: the share of a cell that lies before a horizon
    area: Array  # and its integral over time


class Grids(NamedTuple):
    each: Grid  # along a first axis
    initial: Array  # [state, subject]
    distance: Array  # [horizon, subject]


def _stacked(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *own: np.stack(own), *parts)


def _panels(low: np.ndarray, high: np.ndarray, breaks: Breaks) -> tuple[np.ndarray, np.ndarray]:
    """From cells [grid, cell, subject] to starts and lengths [grid, panel, subject]. Every cell
    has as many panels."""
    cells = Intervals(np.indices(low.shape)[2].ravel(), low.ravel(), high.ravel())
    found = make_panels(cells, breaks, _CELL_RULE)
    _, rank = unrolled(np.bincount(found.subject, minlength=low.size))
    start = np.repeat(cells.stop[:, None], 1 << int(rank.max(initial=0)).bit_length(), 1)
    length = np.zeros(start.shape)
    start[found.subject, rank], length[found.subject, rank] = found.start, found.stop - found.start
    starts, lengths = (
        x.reshape(*low.shape, -1).swapaxes(2, 3).reshape(len(low), -1, low.shape[2])
        for x in (start, length)
    )
    return starts, lengths


def _ages(hazard: FrozenHazard, age: np.ndarray, edges: np.ndarray) -> list[Ages]:
    # A power of t is hard to integrate from just after 0, and easy from 0 itself.
    near, state = age < edges[:, 1:2], hazard.constants.baseline
    low = np.concatenate([edges[:, :-1], age * ~near, age + edges[:, 1:-1], 0 * edges[:, :1]], 1)
    high = np.concatenate([edges[:, 1:], age + edges[:, 1:], age * near], 1)
    found = []
    for k, (start, length) in enumerate(
        zip(*_panels(low, high, Breaks(np.array(hazard.baseline.jumps(state)))), strict=True)
    ):
        t, weights = nodes_on(start, length, _CELL_RULE)
        at = TimeFeatures({}, (), {}, {hazard.name: hazard.baseline.basis(state, t)})
        from_zero = {hazard.name: start == 0} if hazard.baseline.power_law else {}
        span = Span(at, weights, None, from_zero, (_CELL_RULE.kind, _CELL_RULE.order))
        found.append(
            Ages(span, (t.reshape(len(low[k]), -1, len(age)) - low[k][:, None]) / edges[k, 1])
        )
    return found


def _with_more_events(layout: Layout, after: np.ndarray, more: tuple[int, ...]) -> Features:
    study, everyone, paths = layout.study, np.arange(len(after)), {}
    if not any(more):
        return layout.features
    for column, count in zip(layout.frozen.spec.counted, more, strict=True):
        now = study.covariates.at(column, everyone, after)
        paths[column] = Rows(everyone, study.records.entry, {column: now + count})
    return Features(layout.frozen, study.with_paths(paths))


def grids_of(layout: Layout, start: np.ndarray, horizons: np.ndarray, rule: Rule) -> Grids:
    """For a dense layout of one block, without the censoring hazards. The rule's panels set the
    number of cells. `horizons` is [horizon, subject]."""
    frozen, everyone, after = layout.frozen, np.arange(len(start)), np.nextafter(start, np.inf)
    cells, distance = np.arange(min(_CELLS * rule.panels, _MOST_CELLS))[:, None], horizons - start
    longest = np.maximum(distance.max(0), 1e-9 * (frozen.end - frozen.origin))
    nearer = np.log(longest / np.where(distance > 0, distance, longest)) // np.log(_RATIO)
    nearer = np.minimum(nearer, _MOST_GRIDS - 1)
    own = np.where(nearer == np.unique(nearer)[:, None, None], distance, 0)
    step = np.where(own.any(1), own.max(1), longest) / len(cells)
    edges = step[:, None] * np.arange(len(cells) + 1)[:, None]
    panels = _panels(start + edges[:, :-1], start + edges[:, 1:], layout.features.breaks)

    hazards: list[dict[str, Span]] = [{} for _ in step]
    ages: list[dict[str, Ages]] = [{} for _ in step]
    for name, shape in count_shapes(frozen).items():
        hazard = frozen.hazards[list(frozen.spec.events).index(name)]
        variants = [
            _with_more_events(layout, after, more) for more in itertools.product(*map(range, shape))
        ]
        for spans, *cut in zip(hazards, *panels, strict=True):
            spans[name] = _stacked(
                [on_panels(f, [name], everyone, cut[0], cut[1], _CELL_RULE) for f in variants]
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
    each = _stacked(
        [Grid(*parts) for parts in zip(hazards, ages, step, reached, area, strict=True)]
    )
    state = state_after(frozen.spec, layout.study, start)
    return Grids(each, (np.arange(frozen.spec.states.real)[:, None] == state) * 1.0, distance)
