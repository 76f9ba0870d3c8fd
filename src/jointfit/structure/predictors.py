"""Linear predictors, and the markers and hazards that are made of them."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jointfit.catalog.baselines import BASELINES
from jointfit.catalog.families import FAMILIES
from jointfit.data.study import RESPONSE, Rows
from jointfit.spec.expression import columns_in, labels, reads_marker
from jointfit.spec.model import ModelSpec
from jointfit.spec.predictor import MAIN, PredictorSpec
from jointfit.spec.syntax import Node
from jointfit.structure.constants import Constants
from jointfit.terms.coding import (
    Coding,
    Column,
    Lookup,
    Piece,
    Product,
    level_numbers,
    require_finite,
)


class Part(NamedTuple):
    """What some columns share: a product that changes with time, and readings of trajectories."""

    timed: Product
    readings: tuple[Node, ...]


class LinearPredictor:
    """Each column is a part times a product that belongs to the subject. So the predictor is a
    sum over a few parts, each with a coefficient of the subject's own."""

    def __init__(
        self,
        key: tuple[str, str],
        spec: PredictorSpec,
        coding: Coding,
        timed: Collection[str],
        model: ModelSpec,
        intercept: bool = True,
        more: Sequence[Column] = (),
    ) -> None:
        self.key, (self.submodel, self.name), self.spec, self.coding = key, key, spec, coding
        self.fixed = self._named([*coding.columns(spec.fixed)[not intercept :], *more])
        # The sets of correlated random effects, of the subject and of the centre.
        self.blocks: list[list[Column]] = []
        self.centre_blocks: list[list[Column]] = []
        for bar in spec.random:
            columns, blocks = self._named(coding.columns(bar.terms)), self.blocks
            if model.of_centres(bar.group):
                columns = [c._replace(name=f"{c.name} | {model.centre}") for c in columns]
                blocks = self.centre_blocks
            blocks += [columns] if bar.correlated else [[column] for column in columns]
        self.random = [column for block in self.blocks for column in block]
        self.varying = self.random + [column for block in self.centre_blocks for column in block]
        parts, self.own = [], []
        for column in self.fixed + self.varying:
            readings = tuple(p.factor for p in column.pieces if reads_marker(p.factor))
            data = [p for p in column.pieces if p.factor not in readings]
            changing = tuple(p for p in data if any(c in timed for c in columns_in(p.factor)))
            parts.append(Part(changing, readings))
            self.own.append(tuple(p for p in data if p not in changing))
        self.parts = list(dict.fromkeys(parts))
        self.part_of = tuple(map(self.parts.index, parts))

    def _named(self, columns: list[Column]) -> list[Column]:
        form = f"{self.name}[{{}}]" if self.name else "{}"
        return [Column(form.format(c.name), form.format(c.term), c.pieces) for c in columns]

    def matrix(self, columns: list[Column], visits: Rows, ids: np.ndarray) -> np.ndarray:
        """[column, visit]."""
        products = [column.pieces for column in columns]
        values = self.coding.matrix(products, visits.columns.__getitem__, len(visits.time))
        require_finite(values, (column.name for column in columns), ids[visits.subject])
        return values


class Observed(NamedTuple):
    """What comes with each measurement."""

    y: np.ndarray
    offset: np.ndarray
    known: dict[str, np.ndarray]


class FrozenMarker:
    def __init__(self, spec: ModelSpec, name: str, constants: Constants) -> None:
        self.name, self.spec, self.constants = name, spec.markers[name], constants.markers[name]
        self.family = FAMILIES[self.spec.family]
        self.coding = Coding(self.constants.factors, spec.functions)
        timed = {spec.time, *constants.changing[name]}
        self.predictors = {
            key: LinearPredictor(
                (name, key), own, self.coding, timed, spec, not self.family.ordered
            )
            for key, own in self.spec.predictors.items()
        }

    @cached_property
    def conjugate(self) -> bool:
        """Whether the likelihood is exactly a quadratic in the random effects, with one scale."""
        plain = list(self.predictors) == [MAIN] and not self.spec.known
        return self.spec.family == "gaussian" and plain

    @property
    def response_size(self) -> float:
        """About one SD, on the scale of the mean."""
        return float(np.ptp(self.family.link.inverse(np.cumsum(self.constants.response))))

    def typical(self, predictor: str) -> tuple[float, float]:
        """A predictor's plausible centre and scale, for default priors."""
        centre, scale = self.constants.response
        return (centre, scale) if predictor == MAIN else (float(np.log(scale)), 0.5)

    def observed(self, visits: Rows, ids: np.ndarray) -> Observed:
        zeros = np.zeros(len(visits.time))

        def number(node: Node) -> np.ndarray:
            values = zeros + self.coding.code(node, visits.columns.__getitem__)[0]
            require_finite(values[None], [node.text], ids[visits.subject])
            return np.asarray(values)

        y = visits.columns.get(RESPONSE, zeros)  # a planned visit has none
        if self.family.ordered and RESPONSE in visits.columns:
            y = level_numbers(self.spec.response, y, self.constants.levels) + 1.0
        known = {key: number(node) for key, node in self.spec.known.items()}
        return Observed(y, sum(map(number, self.spec.offsets), zeros), known)

    def rough(self, observed: Observed) -> np.ndarray:
        """Each measurement on the trajectory's scale."""
        return np.asarray(self.family.rough(observed.y, observed.known) - observed.offset)


class FrozenHazard:
    def __init__(self, spec: ModelSpec, name: str, constants: Constants) -> None:
        self.name, self.spec, self.constants = name, spec.events[name], constants.events[name]
        self.baseline = BASELINES[self.spec.baseline]
        self.censoring = self.spec.role == "censoring"
        self.coding = Coding(self.constants.factors, spec.functions)
        lines = [
            Column(f"{node.text}[linear]", node.text, (Piece(node.args[0], 0),))
            for node in self.spec.smooths
        ]
        timed = {spec.time, *constants.changing[name]}
        main = LinearPredictor(
            (name, MAIN), self.spec.predictors[MAIN], self.coding, timed, spec, False, lines
        )
        self.predictors, self.columns = {MAIN: main}, main.fixed

    def typical(self, predictor: str) -> tuple[float, float]:
        """Of its random effects. An SD of 1 in a log hazard is a large one."""
        return 0.0, 0.4

    @property
    def strata(self) -> list[str]:
        """The suffix of each stratum's parameters."""
        return [f"[{level}]" for level in self.constants.strata] or [""]

    def stratum(self, lookup: Lookup) -> np.ndarray:
        """Membership of the strata as [stratum, subject], or [1, 1] if there are none."""
        if not self.spec.strata:
            return np.ones((1, 1))
        found = stratum_labels(self.spec.strata, self.coding, lookup)
        numbers = level_numbers(self.spec.strata[0], found, self.constants.strata)
        return np.equal.outer(np.arange(len(self.strata)), numbers).astype(float)


Submodel = FrozenMarker | FrozenHazard


def stratum_labels(strata: Sequence[Node], coding: Coding, lookup: Lookup) -> np.ndarray:
    first, *rest = (labels(coding.evaluate(node, lookup)) for node in strata)
    for more in rest:
        first = first + ", " + more
    return first


def is_association(column: Column) -> bool:
    return any(reads_marker(piece.factor) for piece in column.pieces)
