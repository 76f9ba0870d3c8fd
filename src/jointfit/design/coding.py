"""Terms to columns: treatment contrasts, bases and their products."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jointfit.catalog.functions import BASES, FACTOR
from jointfit.design.bases import basis, learn_basis
from jointfit.errors import InputError, listing, require_choice
from jointfit.spec.expression import UserFunctions, is_text, label, labels, on_columns, reads_marker
from jointfit.spec.formula import Term, term_text
from jointfit.spec.syntax import Node, literal

MAX_COLUMNS = 500

Lookup: TypeAlias = Callable[[str], np.ndarray]
"""A column's values at the points in hand."""


class Piece(NamedTuple):
    """One level of a factor, one function of a basis, or a numeric factor itself."""

    factor: Node
    position: int


Product: TypeAlias = tuple[Piece, ...]


class Column(NamedTuple):
    name: str
    term: str
    pieces: Product


def argument(factor: Node) -> Node:
    """The expression that a factor codes."""
    return factor.args[0] if factor.calls(*BASES, FACTOR) else factor


def ordered_levels(values: np.ndarray, declared: Sequence[str] | None) -> list[str]:
    present = pd.unique(values)
    if not is_text(values):
        return [label(value) for value in np.sort(present)]
    if declared:
        return list(filter(set(present).__contains__, declared))
    return sorted(present, key=str.casefold)


def level_numbers(node: Node, values: np.ndarray, levels: Sequence[str]) -> np.ndarray:
    text = labels(values)
    numbers = pd.Index(levels, dtype=object).get_indexer(text.ravel()).reshape(text.shape)
    if (numbers < 0).any():
        raise InputError(
            f"'{node.text}' has the level(s) {listing(pd.unique(text[numbers < 0]))}, which the "
            f"model was not fitted with. Its levels are {listing(levels, 30)}."
        )
    return np.asarray(numbers)


@dataclass(frozen=True)
class Coding:
    """How one submodel's factors become numbers. `states` holds levels and knots, by factor."""

    states: dict[str, dict[str, Any]]
    functions: UserFunctions

    def learn(self, factor: Node, lookup: Lookup, declared: Mapping[str, list[str]]) -> None:
        inner = argument(factor)
        values = on_columns(inner, lookup, self.functions)
        if not is_text(values) and not np.isfinite(values).all():
            return  # reported with its subjects when the column is built
        if factor.calls(*BASES):
            if is_text(values):
                raise InputError(f"'{factor.text}' needs numbers, but '{inner.text}' holds text.")
            self.states[factor.key] = learn_basis(factor, values)
        elif factor.calls(FACTOR) or is_text(values):
            levels = ordered_levels(values, declared.get(inner.key))
            if len(levels) < 2:
                raise InputError(
                    f"The term '{factor.text}' is constant: it is always {levels[0]}. Remove it."
                )
            if len(factor.args) > 1 and factor.calls(FACTOR):
                raise InputError(f"Write '{factor.text}' as factor(column, ref='level').")
            for key, option in factor.keywords:
                require_choice("option of factor()", key, ("ref",))
                reference = label(literal(option))
                require_choice(f"level of '{inner.text}'", reference, levels)
                levels.sort(key=lambda level: level != reference)
            self.states[factor.key] = {"levels": levels}

    def columns(self, terms: Iterable[Term]) -> list[Column]:
        """A factor loses its first level where the rest of its term is in the model already."""
        columns: list[Column] = []
        spanned: list[frozenset[Node]] = []
        for term in terms:
            choices = [
                self._pieces(
                    factor, any(self._spans(earlier, set(term) - {factor}) for earlier in spanned)
                )
                for factor in term
            ]
            if len(columns) + math.prod(map(len, choices)) > MAX_COLUMNS:
                raise InputError(
                    f"With '{term_text(term)}', the formula has over {MAX_COLUMNS} columns. "
                    "Is an id or a number being read as categories?"
                )
            for choice in itertools.product(*choices):
                name = ":".join(text for text, _ in choice) or "Intercept"
                columns.append(Column(name, term_text(term), tuple(piece for _, piece in choice)))
            spanned.append(frozenset(term))
        return columns

    def _spans(self, earlier: frozenset[Node], rest: set[Node]) -> bool:
        return rest <= earlier and all(
            "levels" in self.states.get(f.key, {}) for f in earlier - rest
        )

    def _pieces(self, factor: Node, contrasts: bool) -> list[tuple[str, Piece]]:
        state = self.states.get(factor.key, {})
        if "levels" in state:
            suffixes = list(enumerate(state["levels"]))[contrasts:]
        elif "mixing" in state:
            suffixes = [(k, k + 1) for k in range(len(state["mixing"]))]
        else:
            return [(factor.text, Piece(factor, 0))]
        return [(f"{factor.text}[{suffix}]", Piece(factor, k)) for k, suffix in suffixes]

    def code(self, factor: Node, lookup: Lookup) -> np.ndarray:
        """All of a factor's pieces, as [piece, *points]."""
        assert not reads_marker(factor)
        inner = argument(factor)
        values = on_columns(inner, lookup, self.functions)
        state = self.states.get(factor.key, {})
        if "levels" in state:
            numbers = level_numbers(inner, values, state["levels"])
            return np.equal.outer(np.arange(len(state["levels"])), numbers).astype(float)
        if is_text(values):
            raise InputError(
                f"'{inner.text}' was numeric when the model was fitted, but it now holds text."
            )
        with np.errstate(invalid="ignore"):
            return basis(state, values) if state else values[None].astype(float)

    def products(self, products: Sequence[Product], lookup: Lookup) -> list[np.ndarray]:
        """Each product's values, in the smallest shape that broadcasts to the points."""
        factors = dict.fromkeys(piece.factor for product in products for piece in product)
        coded = {factor: self.code(factor, lookup) for factor in factors}
        with np.errstate(invalid="ignore"):
            return [
                np.asarray(math.prod((coded[f][k] for f, k in product), start=1.0))
                for product in products
            ]

    def matrix(self, products: Sequence[Product], lookup: Lookup, count: int) -> np.ndarray:
        """The products at `count` points, as [product, point]."""
        matrix = np.empty((len(products), count))
        for row, values in zip(matrix, self.products(products, lookup), strict=True):
            row[:] = values
        return matrix
