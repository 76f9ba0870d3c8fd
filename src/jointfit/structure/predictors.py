"""Linear predictors, and the markers and hazards that are made of them."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jointfit.catalog.associations import FUNCTIONALS, RANDOM
from jointfit.catalog.baselines import BASELINES
from jointfit.catalog.families import FAMILIES
from jointfit.data.study import RESPONSE, Rows
from jointfit.spec.calculus import ONE, derivative, with_partials
from jointfit.spec.expression import columns_in, labels, reads_marker
from jointfit.spec.model import ModelSpec
from jointfit.spec.nonlinear import LEAF, RATE, Arithmetic
from jointfit.spec.predictor import MAIN, PredictorSpec
from jointfit.spec.submodel import intercept_prior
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
        in_baseline: Collection[str] = (),
    ) -> None:
        self.key, (self.submodel, self.name), self.spec, self.coding = key, key, spec, coding
        self.fixed = self._named([*coding.columns(spec.fixed, in_baseline)[not intercept :], *more])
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

    @property
    def timed(self) -> list[Product]:
        """What changes with time, in each part."""
        return [part.timed for part in self.parts]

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


def _curves(spec: ModelSpec, name: str) -> list[Arithmetic]:
    """A nonlinear m(t), and its derivatives up to the highest that is read."""
    marker = spec.markers[name]
    if not marker.nonlinear:
        return []
    found, rates = [marker.nonlinear.expression], {spec.time: ONE}
    for own in marker.parameters:
        if any(spec.time in columns_in(factor) for factor in marker.predictors[own].factors):
            rates |= {key: Node("name", key + RATE) for key in (own, own + RATE)}
    read = (FUNCTIONALS[a.kind].derivative for a in spec.readings_of(name) if a.kind != RANDOM)
    for _ in range(max(read, default=0)):
        found.append(derivative(found[-1], rates, spec.functions))
    return [Arithmetic.of(node, marker.parameters) for node in found]


class FrozenMarker:
    def __init__(self, spec: ModelSpec, name: str, constants: Constants) -> None:
        self.name, self.spec, self.constants = name, spec.markers[name], constants.markers[name]
        self.family = FAMILIES[self.spec.family]
        self.curves = _curves(spec, name)
        leaves = (leaf for curve in self.curves for leaf in curve.leaves)
        self.coding = Coding(self.constants.factors, with_partials(spec.functions, *leaves))
        timed = {spec.time, *constants.changing[name]}
        self.predictors = {
            key: LinearPredictor(
                (name, key), own, self.coding, timed, spec, key != MAIN or not self.family.ordered
            )
            for key, own in self.spec.predictors.items()
        }

    def products(self, names: Iterable[str], order: int = 0) -> dict[str, list[Product]]:
        """What changes with time in these predictors, and the leaves of that derivative of m(t)."""
        found = {name: [part.timed for part in self.predictors[name].parts] for name in names}
        leaves = self.curves[order].leaves if self.curves else ()
        return found | {f"{LEAF}{k}": [(Piece(leaf, 0),)] for k, leaf in enumerate(leaves)}

    @property
    def is_log_concave(self) -> bool:
        """In the subject's random effects."""
        scale = self.predictors.get("log_sigma")
        return self.family.log_concave and not self.curves and not (scale and scale.random)

    @cached_property
    def conjugate(self) -> bool:
        """Whether the likelihood is exactly a quadratic in the random effects, with one scale."""
        plain = list(self.predictors) == [MAIN] and not self.spec.known
        return self.spec.family == "gaussian" and plain

    @property
    def response_scale(self) -> float:
        """About one SD, on the scale of the link."""
        _, scale = self.constants.response
        return scale

    @property
    def response_size(self) -> float:
        """About one SD, on the scale of the mean."""
        return float(np.ptp(self.family.link.inverse(np.cumsum(self.constants.response))))

    def typical(self, predictor: str) -> tuple[float, float]:
        """A predictor's plausible centre and scale, for default priors."""
        centre, scale = self.constants.response
        if predictor in self.spec.parameters:
            centre, scale = self.constants.typical.get(predictor, (1.0, 1.0))
        elif predictor != MAIN:
            (extra,) = (extra for extra in self.family.extras if extra.predictor == predictor)
            return extra.typical or (float(np.log(scale)), 0.5)
        return centre, scale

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
            (name, MAIN),
            self.spec.predictors[MAIN],
            self.coding,
            timed,
            spec,
            False,
            lines,
            self.constants.in_baseline,
        )
        self.predictors, self.columns = {MAIN: main}, main.fixed
        for key in self.spec.parameters:
            own = self.spec.predictors[key]
            self.predictors[key] = LinearPredictor((name, key), own, self.coding, timed, spec)

    def typical(self, predictor: str) -> tuple[float, float]:
        """Of an unknown, or of the random effects. An SD of 1 in a log hazard is a large one."""
        if predictor == MAIN:
            return 0.0, 0.4
        given = intercept_prior(self.spec.priors, predictor)
        return given.typical() if given else (1.0, 1.0)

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
