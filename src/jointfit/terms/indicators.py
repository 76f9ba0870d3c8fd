"""Default priors of indicators, which must not widen as a level gets rarer.

A coefficient's default prior SD is proportional to 1 / s, where s is its column's SD. An indicator
that holds for a share p has s = √(p (1 - p)), so a level of 4 subjects in 300 would get a prior SD
of 22 for its log hazard ratio. If none of the four had an event, nearly all of the posterior would
lie far below 0, and its interval would claim an effect that the data do not show.

So an indicator is measured by its step, from off to on (Gelman, Jakulin, Pittau and Su 2008). In an
interaction, the other factors are measured as if there were no indicator.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from jointfit.catalog.functions import BASES
from jointfit.spec.expression import columns_in, reads_marker
from jointfit.terms.coding import Column, Piece
from jointfit.terms.scaling import Scale

# A level with fewer subjects says too little of how a covariate is spread within it, and may well
# show one outcome only.
_FEW_SUBJECTS = 30
# A column that is 0 at all but this share of the points, such as a rare count, marks a level too.
_SPARSE_SHARE = 0.1
_RIDGE = 1e-9  # keeps finite the width of a column that is constant within a level


class StepWidth(NamedTuple):
    """The prior SD of an indicator's step, over that of one SD of a continuous term."""

    usual: float
    of_few_subjects: float


# Measurements always bound a difference of means, so any level can have a balanced one's prior.
OF_A_MEAN = StepWidth(2.0, 2.0)


def of_a_log_ratio(predictor_size: float) -> StepWidth:
    """Of hazards, odds or rates, which a level with no event bounds on one side only. A level of
    few subjects has the same prior in all three, whatever the size of their linear predictor."""
    return StepWidth(1.0, 1 / max(predictor_size, 1.0))


class _Indicator(NamedTuple):
    is_on: np.ndarray
    step: float


class _Split(NamedTuple):
    """A column, as a product of indicators times a product of continuous factors."""

    indicators: frozenset[Piece]
    continuous: frozenset[Piece]


def narrow_indicators(
    scaling: dict[str, list[float]],
    columns: Sequence[Column],
    values_of: Callable[[Piece], np.ndarray],
    subject: np.ndarray,
    step_width: StepWidth,
) -> None:
    """Add `Scale.narrowing` to the `scaling` of each column that holds an indicator.

    `subject` and the result of `values_of` have one element for each point of the data.
    """
    values_of = cache(values_of)
    indicators = dict(_indicators(columns, values_of))
    splits = {
        column.name: _Split(
            frozenset(piece for piece in column.pieces if piece in indicators),
            frozenset(piece for piece in column.pieces if piece not in indicators),
        )
        for column in columns
    }
    coded = [column for column in columns if splits[column.name].indicators]
    levels = {
        column.name: np.all([indicators[p].is_on for p in splits[column.name].indicators], axis=0)
        for column in coded
    }
    references: dict[str, np.ndarray] = {}
    for column in coded:
        references[column.term] = references.get(column.term, True) & ~levels[column.name]

    def has_many_subjects(is_in: np.ndarray) -> bool:
        return len(np.unique(subject[is_in])) >= _FEW_SUBJECTS

    # A slope within a short phase of follow-up may be much steeper than one over all of it.
    interactions = [column for column in coded if splits[column.name].continuous]
    subsets = [levels[column.name] for column in interactions]
    subsets += [references[term] for term in dict.fromkeys(c.term for c in interactions)]
    subsets = [np.ones(len(subject), bool), *filter(has_many_subjects, subsets)]

    @cache
    def inverse_sds(products: tuple[frozenset[Piece], ...]) -> np.ndarray:
        ones = np.ones(len(subject))
        matrix = np.array([math.prod(map(values_of, pieces), start=ones) for pieces in products])
        return np.asarray(np.max([_inverse_residual_sds(matrix, s) for s in subsets], axis=0))

    for column in coded:
        split, reference = splits[column.name], references[column.term]
        siblings = tuple(s.continuous for s in splits.values() if s.indicators == split.indicators)
        is_well_known = has_many_subjects(levels[column.name]) and (
            has_many_subjects(reference) or not reference.any()
        )
        width = step_width.usual if is_well_known else step_width.of_few_subjects
        width *= inverse_sds(siblings)[siblings.index(split.continuous)]
        width /= math.prod(indicators[piece].step for piece in split.indicators)
        scale = Scale(*scaling[column.name])
        narrowing = min(1.0, float(width * scale.scale / scale.inflation))
        scaling[column.name] = list(scale._replace(narrowing=narrowing))


def _indicators(
    columns: Sequence[Column], values_of: Callable[[Piece], np.ndarray]
) -> Iterator[tuple[Piece, _Indicator]]:
    """The pieces that take two values, or that are nearly always 0."""
    pieces = dict.fromkeys(piece for column in columns for piece in column.pieces)
    interacting = {piece for column in columns if len(column.pieces) > 1 for piece in column.pieces}
    readers = Counter(name for piece in pieces for name in columns_in(piece.factor))
    for piece in (piece for piece in pieces if not piece.factor.calls(*BASES)):
        values = values_of(piece)
        off = values[np.argmin(np.abs(values))]
        is_on = values != off
        steps = values[is_on] - off
        # A frailty is tried at two or three values only, which does not make it an indicator.
        if not len(steps) or (reads_marker(piece.factor) and not np.isin(values, (0, 1)).all()):
            continue
        step = float(np.sqrt(np.mean(steps**2)))
        # With codes such as 2019 and 2020, an interaction's other terms are of the year 0.
        is_binary = not np.ptp(steps) and (abs(off) <= step or piece not in interacting)
        # The terms of a curve, as in dose + I(dose^2), need wide priors to offset each other.
        stands_alone = all(readers[name] == 1 for name in columns_in(piece.factor))
        is_sparse = off == 0 and is_on.mean() < _SPARSE_SHARE and stands_alone
        if is_binary or is_sparse:
            yield piece, _Indicator(is_on, step)


def _inverse_residual_sds(matrix: np.ndarray, is_in: np.ndarray) -> np.ndarray:
    """√VIF / s of each row of `matrix` [column, point], among some points. It is 1 over the root
    mean square of what a regression on the other rows leaves."""
    sizes = np.sqrt(np.mean(matrix**2, axis=1))
    standard = matrix[:, is_in].T / sizes / np.sqrt(is_in.sum())
    triangle = np.linalg.qr(np.vstack([standard, _RIDGE * np.eye(len(matrix))]), mode="r")
    return np.asarray(np.linalg.norm(np.linalg.inv(triangle), axis=1) / sizes)
