"""The formula of one linear predictor."""

from typing import NamedTuple

from jointfit.spec.formula import Bar, Term
from jointfit.spec.syntax import Node

MAIN = ""  # the name of a marker's location, and of a hazard's own predictor


class PredictorSpec(NamedTuple):
    fixed: tuple[Term, ...]
    random: tuple[Bar, ...] = ()

    @property
    def factors(self) -> list[Node]:
        terms = self.fixed + tuple(term for bar in self.random for term in bar.terms)
        return list(dict.fromkeys(factor for term in terms for factor in term))
