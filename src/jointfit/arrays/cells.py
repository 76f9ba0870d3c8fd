"""What the grids of a subject's future are made of: panels within cells, and further events."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jointfit.arrays.blocks import power_of_two_from
from jointfit.data.episodes import Intervals
from jointfit.data.study import Rows, Study, unrolled
from jointfit.quadrature.time import Rule, make_panels
from jointfit.spec.model import ModelSpec
from jointfit.terms.timeline import Breaks

# Two nodes are exact for a cubic, while stepping from cell to cell is only of second order.
CELL_RULE = Rule("gauss", 2)


def stacked(parts: list[Any]) -> Any:
    """Trees of arrays as one tree, along a new first axis."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)


def cell_panels(
    low: np.ndarray, high: np.ndarray, breaks: Breaks, rule: Rule = CELL_RULE
) -> tuple[np.ndarray, np.ndarray]:
    """From cells [grid, cell, subject] to the starts and lengths of panels [grid, panel, subject].

    A cell is cut at any break inside it. Every cell gets as many panels, of which the spare ones
    have no length, so that a reshape can sum them by cell. With a break at 1.5, the cells (0, 1)
    and (1, 2) have the starts (0, 1, 1, 1.5) and the lengths (1, 0, 0.5, 0.5). A graded rule
    shrinks the panels towards the start of each cell.
    """
    grids, _, subjects = low.shape
    subject = np.broadcast_to(np.arange(subjects), low.shape).ravel()
    cells = Intervals(subject, low.ravel(), high.ravel())
    panels = make_panels(cells, breaks, rule, resets=True)
    cell = panels.subject  # which is the position of the interval that a panel covers
    _, rank = unrolled(np.bincount(cell, minlength=low.size))
    per_cell = power_of_two_from(int(rank.max(initial=0)) + 1)
    start = np.repeat(cells.stop[:, None], per_cell, 1)
    start[cell, rank] = panels.start
    length = np.zeros(start.shape)
    length[cell, rank] = panels.stop - panels.start

    def by_panel(by_cell: np.ndarray) -> np.ndarray:
        return by_cell.reshape(*low.shape, -1).swapaxes(2, 3).reshape(grids, -1, subjects)

    return by_panel(start), by_panel(length)


def further_events(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Each combination of numbers of further events, for counts that take so many values."""
    return itertools.product(*map(range, shape))


def raised_counts(
    spec: ModelSpec, study: Study, landmark: np.ndarray, more: tuple[int, ...]
) -> dict[str, Rows]:
    """The path of each previous(), if the subjects had `more` events than at their landmarks."""
    everyone = np.arange(len(study))
    paths = {}
    for column, further in zip(spec.counted, more, strict=True):
        so_far = study.covariates.at(column, everyone, np.nextafter(landmark, np.inf))
        paths[column] = Rows(everyone, study.records.entry, {column: so_far + further})
    return paths
