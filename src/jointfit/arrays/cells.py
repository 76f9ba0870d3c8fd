"""What the grids of a subject's future are made of: panels within cells, and further events."""

from typing import Any

import jax
import numpy as np

from jointfit.data.episodes import Intervals
from jointfit.data.study import Rows, Study, unrolled
from jointfit.quadrature.time import Rule, make_panels
from jointfit.spec.model import ModelSpec
from jointfit.terms.timeline import Breaks

CELL_RULE = Rule("gauss", 2)


def stacked(parts: list[Any]) -> Any:
    """Trees of arrays as one tree, along a new first axis."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *parts)


def cell_panels(
    low: np.ndarray, high: np.ndarray, breaks: Breaks, rule: Rule = CELL_RULE
) -> tuple[np.ndarray, np.ndarray]:
    """From cells [grid, cell, subject] to starts and lengths [grid, panel, subject]. Every cell
    has as many panels. A graded rule shrinks them towards the start of each cell."""
    cells = Intervals(np.indices(low.shape)[2].ravel(), low.ravel(), high.ravel())
    panels = make_panels(cells, breaks, rule, resets=True)
    _, rank = unrolled(np.bincount(panels.subject, minlength=low.size))
    start = np.repeat(cells.stop[:, None], 1 << int(rank.max(initial=0)).bit_length(), 1)
    length = np.zeros(start.shape)
    start[panels.subject, rank] = panels.start
    length[panels.subject, rank] = panels.stop - panels.start
    starts, lengths = (
        x.reshape(*low.shape, -1).swapaxes(2, 3).reshape(len(low), -1, low.shape[2])
        for x in (start, length)
    )
    return starts, lengths


def raised_counts(
    spec: ModelSpec, study: Study, landmark: np.ndarray, more: tuple[int, ...]
) -> dict[str, Rows]:
    """The path of each previous(), if the subjects had `more` events than at their landmarks."""
    everyone, paths = np.arange(len(study)), {}
    for column, count in zip(spec.counted, more, strict=True):
        now = study.covariates.at(column, everyone, np.nextafter(landmark, np.inf))
        paths[column] = Rows(everyone, study.records.entry, {column: now + count})
    return paths
