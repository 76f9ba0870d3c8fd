"""The shape of a model, with none of its numbers. Equal forms share compiled code."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from jointfit.catalog.backend import Array
from jointfit.spec.expression import Association
from jointfit.spec.syntax import Node

Key: TypeAlias = tuple[str, str]
"""A submodel, and the name of one of its predictors."""


def cut(values: Array, positions: range) -> Array:
    return values[positions.start : positions.stop]


class PredictorForm(NamedTuple):
    key: Key
    fixed: range  # among the parameters
    effects: tuple[int, ...]  # among the random effects
    part_of: tuple[int, ...]  # of each fixed and then each random column
    has_own: tuple[bool, ...]  # whether a column has a factor that belongs to the subject
    readings: tuple[tuple[Node, ...], ...]  # of each part


class MarkerForm(NamedTuple):
    name: str
    family: str
    conjugate: bool
    extras: tuple[int | str, ...]  # the family's own: a parameter's position, or a predictor's name
    curves: tuple[Node, ...]  # a nonlinear m(t), and those of its derivatives that are read


class HazardForm(NamedTuple):
    name: str
    baseline: str
    censoring: bool
    strata: int
    levels: range  # for each stratum, the Intercept and then the baseline's coefficients
    smooths: tuple[tuple[Node, range], ...]  # the argument, and the penalised coefficients
    shared_terms: tuple[Node, ...]  # which hold their own coefficients


@dataclass(frozen=True)
class Form:
    predictors: tuple[PredictorForm, ...]
    markers: tuple[MarkerForm, ...]
    hazards: tuple[HazardForm, ...]
    shared_effects: tuple[tuple[Association, int], ...]  # for random()
    leaves: tuple[Node, ...]  # the data inside expressions that read markers
    steps: tuple[Node, ...]
    functions: tuple[tuple[str, Callable[..., Array]], ...]
    blocks: tuple[int, ...]  # sizes of the sets of correlated random effects
    scalars: int  # how many parameters precede the random effects' SDs and correlations
    priors: tuple[str, ...]
    effects: int  # how many of the random effects are the subject's. The rest are the centre's.
    centres: int

    @property
    def varying(self) -> int:
        return sum(self.blocks)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return correlated_pairs(self.blocks)

    @cached_property
    def population(self) -> int:
        """How many parameters precede the centres' own effects, which are [effect, centre]."""
        return self.scalars + self.varying + len(self.pairs)

    @property
    def size(self) -> int:
        return self.population + (self.varying - self.effects) * self.centres

    def predictor(self, submodel: str, name: str = "") -> PredictorForm:
        return next(p for p in self.predictors if p.key == (submodel, name))

    def fixed_of(self, submodel: str) -> list[int]:
        return [k for p in self.predictors if p.key[0] == submodel for k in p.fixed]

    def marker(self, name: str) -> MarkerForm:
        return next(marker for marker in self.markers if marker.name == name)

    @cached_property
    def _hash(self) -> int:
        return hash((self.predictors, self.markers, self.hazards, self.blocks))

    def __hash__(self) -> int:  # it is looked up in every call of compiled code
        return self._hash


def correlated_pairs(blocks: tuple[int, ...]) -> list[tuple[int, int]]:
    """(row, column) of each free correlation, below the diagonal."""
    block = [k for k, size in enumerate(blocks) for _ in range(size)]
    return [
        (i, j) for j in range(len(block)) for i in range(j + 1, len(block)) if block[i] == block[j]
    ]
