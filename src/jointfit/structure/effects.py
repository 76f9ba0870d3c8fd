"""The table of random effects."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from jointfit.errors import InputError, unknown
from jointfit.spec.submodel import same_term
from jointfit.structure.predictors import FrozenMarker, LinearPredictor
from jointfit.terms.scaling import to_users_units

MAX_EFFECTS = 30
PRODUCT_UP_TO = 3  # random effects, for a product of rules over each


class Effect(NamedTuple):
    submodel: str
    predictor: str
    term: str
    block: int  # effects in different blocks are independent


class Effects(tuple[Effect, ...]):
    @classmethod
    def of(cls, markers: Sequence[FrozenMarker], correlated: bool) -> "Effects":
        blocks = [(p, block) for m in markers for p in m.predictors.values() for block in p.blocks]
        joined = correlated and len(markers) > 1
        if joined and len(blocks) > len(markers):
            raise InputError(
                "Uncorrelated random effects within a marker are not supported together with "
                "correlation across markers. Use one bar in each formula, or set correlated = "
                "false."
            )
        table = cls(
            Effect(*predictor.key, column.name, 0 if joined else k)
            for k, (predictor, block) in enumerate(blocks)
            for column in block
        )
        if len(table) > MAX_EFFECTS:
            raise InputError(
                f"A model may have at most {MAX_EFFECTS} random effects; this has {len(table)}."
            )
        return table

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(len(list(own)) for _, own in groupby(effect.block for effect in self))

    @property
    def names(self) -> list[str]:
        return [f"{effect.submodel}:{effect.term}" for effect in self]

    def within(self, predictor: LinearPredictor) -> range:
        own = [k for k, effect in enumerate(self) if effect[:2] == predictor.key]
        return range(own[0], own[-1] + 1) if own else range(0)

    def position(self, submodel: str, term: str) -> int:
        own = {effect.term: k for k, effect in enumerate(self) if effect.submodel == submodel}
        for name, k in own.items():
            if same_term(name, term):
                return k
        raise unknown(f"random effect of '{submodel}'", term, own)


def effect_basis(markers: Sequence[FrozenMarker], count: int) -> np.ndarray:
    """From effects of standardised columns, on a standardised response, to the user's."""
    matrix, at = np.zeros((count, count)), 0
    for marker in markers:
        for predictor in marker.predictors.values():
            for block in predictor.blocks:
                own, at = slice(at, at + len(block)), at + len(block)
                units = to_users_units(block, marker.constants.random_scaling)
                matrix[own, own] = units * marker.typical(predictor.name)[1]
    return matrix
