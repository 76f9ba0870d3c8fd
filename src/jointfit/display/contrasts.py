"""The reference levels that give a coefficient its meaning."""

from collections.abc import Iterator
from typing import NamedTuple

from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import LinearPredictor
from jointfit.terms.coding import Column, Piece, argument


class References(NamedTuple):
    """Each holds reference levels, by the text of their factor's column."""

    against: dict[str, str]  # the coefficient is a difference from these
    within: dict[str, str]  # it is an effect among these, as that of age is in age * arm


def references_of(frozen: FrozenModel) -> dict[int, References]:
    """By the position of each coefficient among the parameters."""
    return {
        position: references
        for predictor in frozen.predictors
        for position, references in zip(
            frozen.form.predictor(*predictor.key).fixed, _of_columns(predictor), strict=True
        )
    }


def _of_columns(predictor: LinearPredictor) -> Iterator[References]:
    states, columns = predictor.coding.states, predictor.fixed
    present = {(column.term, piece) for column in columns for piece in column.pieces}

    def contrasts(column: Column) -> dict[Piece, tuple[str, str]]:
        """The pieces of factors whose first level has no column in this term."""
        return {
            piece: (argument(piece.factor).text, states[piece.factor.key]["levels"][0])
            for piece in column.pieces
            if "levels" in states.get(piece.factor.key, {})
            and (column.term, Piece(piece.factor, 0)) not in present
        }

    # A column without one of its contrasts is the same effect at that factor's reference.
    within: dict[frozenset[Piece], dict[str, str]] = {}
    for column in columns:
        for piece, (factor, level) in contrasts(column).items():
            within.setdefault(frozenset(column.pieces) - {piece}, {})[factor] = level
    for column in columns:
        yield References(dict(contrasts(column).values()), within.get(frozenset(column.pieces), {}))
