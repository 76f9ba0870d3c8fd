"""The examples with which the modules explain their arrays."""

import numpy as np
import pandas as pd
import pytest
from support import Likelihood

import jointfit as jf
from jointfit.arrays.blocks import Blocks, per_subject
from jointfit.arrays.cells import cell_panels
from jointfit.arrays.grids import grids_of
from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import span
from jointfit.data.episodes import Intervals
from jointfit.quadrature.time import Rule
from jointfit.terms.timeline import Breaks


def test_the_last_block_is_padded_with_its_last_subject():
    blocks = Blocks(6, 4)
    assert blocks.subject.tolist() == [[0, 1, 2, 3], [4, 5, 5, 5]]
    assert blocks.pack(np.arange(1, 7)).tolist() == [[1, 2, 3, 4], [5, 6, 0, 0]]


def test_the_two_ways_of_packing_tiles():
    subject = np.array([0, 0, 0, 0, 0, 1, 2, 2])
    whole = Blocks(3, 3).tiles(subject, row_cost=4)
    assert whole.owner is None
    assert whole.item[0].T.tolist() == [[0, 1, 2, 3, 4], [5, -1, -1, -1, -1], [6, 7, -1, -1, -1]]
    short = Blocks(3, 3).tiles(subject, row_cost=0.75)
    assert short.item[0, :, :5].tolist() == [[0, 2, 4, 5, 6], [1, 3, -1, -1, 7]]
    assert short.owner[0, :5].tolist() == [0, 0, 0, 1, 2]
    assert per_subject(np.maximum(short.item[0], 0), short.owner[0], 3).tolist() == [10, 5, 13]


def test_a_cell_is_cut_at_a_break():
    edges = np.arange(3.0)[None, :, None]
    starts, lengths = cell_panels(edges[:, :-1], edges[:, 1:], Breaks(np.array([1.5])))
    assert starts.ravel().tolist() == [0, 1, 1, 1.5]
    assert lengths.ravel().tolist() == [1, 0, 0.5, 0.5]


@pytest.fixture(scope="module")
def layout():
    """Two subjects who leave at 3 and at 1, under a baseline that jumps at 2."""
    event = jf.Event("Surv(end, died) ~ 1", "piecewise", knots=[2])
    subjects = pd.DataFrame({"id": [1, 2], "end": [3.0, 1.0], "died": [1, 0]})
    case = Likelihood(jf.JointModel(events={"death": event}), subjects)
    return Layout.of(case.frozen, case.study, 2, dense=True)


def test_a_span_has_nodes_on_each_side_of_a_jump(layout):
    follow_up = Intervals.of_everyone(np.zeros(2), np.array([3.0, 1.0]))
    nodes = span(layout, ["death"], follow_up, Rule("gauss", 2))
    assert pytest.approx(np.array([[1, 1, 0.5, 0.5], [0.5, 0.5, 0, 0]])) == nodes.weights[0].T
    assert nodes.at.baselines["death"][0, 0, :, 0].tolist() == [0, 0, 1, 1]


def test_a_grids_weights_add_up_to_each_horizon(layout):
    distances = np.array([0.1, 2.6, 4])
    grids = grids_of(layout, np.full(2, 2.0), np.tile(2 + distances[:, None], 2), Rule()).each
    step = grids.step[:, None, None]
    # The nearest horizon has a grid of its own.
    assert grids.reached[..., 0].any(2).tolist() == [[False, True, True], [True, False, False]]
    # For a quantity that rises by 1 in each unit of time, these are t and its integral.
    assert (grids.reached * step).sum((0, 2))[:, 0] == pytest.approx(distances)
    assert (grids.area * step).sum((0, 2))[:, 0] == pytest.approx(distances**2 / 2)
