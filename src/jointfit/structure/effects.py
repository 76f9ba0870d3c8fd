"""The table of random effects."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from jointfit.errors import InputError, unknown
from jointfit.spec.submodel import same_term
from jointfit.structure.predictors import FrozenMarker, LinearPredictor, Submodel
from jointfit.terms.coding import Column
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
    def of(cls, submodels: Sequence[Submodel], correlated: bool) -> "Effects":
        """The subject's, and then the centre's. Only the former correlate across markers."""
        markers = [part for part in submodels if isinstance(part, FrozenMarker)]
        joined = correlated and len(markers) > 1
        keys: list[int] = []
        for marker in markers:
            counts = [len(p.blocks) for p in marker.predictors.values() if p.blocks]
            together = marker.spec.correlated and len(counts) > 1
            if together and max(counts) > 1:
                raise InputError(
                    f"One formula of '{marker.name}' has uncorrelated random effects, which is not "
                    "supported together with correlation between its formulas. Use one bar in "
                    "each, or set correlated = false on the marker."
                )
            if joined and sum(counts) > 1 and not together:
                raise InputError(
                    "Uncorrelated random effects within a marker are not supported together with "
                    "correlation across markers. Use one bar in each formula, or set correlated = "
                    "false."
                )
            own = range(len(keys), len(keys) + sum(counts))
            keys += [0 if joined else own[0] if together else k for k in own]
        table = cls(
            Effect(*predictor.key, column.name, keys[k] if k < len(keys) else k)
            for k, (_, predictor, block) in enumerate(_blocks(submodels))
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

    def within(self, predictor: LinearPredictor) -> tuple[int, ...]:
        return tuple(k for k, effect in enumerate(self) if effect[:2] == predictor.key)

    def position(self, submodel: str, term: str) -> int:
        own = {effect.term: k for k, effect in enumerate(self) if effect.submodel == submodel}
        for name, k in own.items():
            if same_term(name, term):
                return k
        raise unknown(f"random effect of '{submodel}'", term, own)


def _blocks(submodels: Sequence[Submodel]) -> list[tuple[Submodel, LinearPredictor, list[Column]]]:
    predictors = [(part, p) for part in submodels for p in part.predictors.values()]
    own = [(part, p, block) for part, p in predictors for block in p.blocks]
    return own + [(part, p, block) for part, p in predictors for block in p.centre_blocks]


def effect_basis(submodels: Sequence[Submodel], count: int) -> np.ndarray:
    """From effects of standardised columns, on a standardised response, to the user's."""
    matrix, at = np.zeros((count, count)), 0
    for part, predictor, block in _blocks(submodels):
        own, at = slice(at, at + len(block)), at + len(block)
        units = to_users_units(block, part.constants.random_scaling)
        matrix[own, own] = units * part.typical(predictor.name)[1]
    return matrix
