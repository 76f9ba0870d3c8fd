"""Every operator and function that an expression may use. Nothing else can be called."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from jointfit.catalog.backend import Array, expit, namespace, softplus


class Function(NamedTuple):
    apply: Callable[..., Array]
    arity: int = 1
    # Not smooth where its first argument equals its second (or zero), so panels split there.
    switches: bool = False


def _named(name: str, arity: int = 1, switches: bool = False) -> Function:
    return Function(lambda *x: getattr(namespace(*x), name)(*x), arity, switches)


def _indicator(test: Callable[..., Array], arity: int = 2, switches: bool = False) -> Function:
    return Function(lambda *x: test(*x) * 1.0, arity, switches)


def _power(base: Array, exponent: Array) -> Array:
    # A whole exponent is repeated multiplication: faster, and differentiable below zero.
    if isinstance(exponent, float) and exponent.is_integer() and 0 <= exponent <= 16:
        return namespace(base).asarray(base) ** int(exponent)
    return namespace(base, exponent).power(base, exponent)


ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
EQUALITIES = ("==", "!=", "%in%")

OPERATORS: dict[str, Function] = {
    "+": Function(operator.add, 2),
    "-": Function(operator.sub, 2),
    "*": Function(operator.mul, 2),
    "/": _named("divide", 2),
    "^": Function(_power, 2),
    "negative": Function(operator.neg),
    "&": _indicator(lambda a, b: (a != 0) & (b != 0)),
    "|": _indicator(lambda a, b: (a != 0) | (b != 0)),
    "!": _indicator(lambda a: a == 0, 1),
    **{name: _indicator(test, switches=True) for name, test in ORDERINGS.items()},
}

FUNCTIONS: dict[str, Function] = {
    "I": Function(lambda x: x),
    **{
        name: _named(name)
        for name in ("exp", "log", "log2", "log10", "log1p", "expm1", "sqrt", "tanh", "sin", "cos")
    },
    "abs": _named("abs", switches=True),
    "expit": Function(expit),
    "logit": Function(lambda p: namespace(p).log(p) - namespace(p).log1p(-p)),
    "softplus": Function(softplus),
    "maximum": _named("maximum", 2, switches=True),
    "minimum": _named("minimum", 2, switches=True),
}

BUILT_IN = OPERATORS | FUNCTIONS

BASES = ("ns", "bs", "poly")
FACTOR = "factor"
SMOOTH = "s"

INSTEAD_OF_R = {
    "relevel": "factor(x, ref='level')",
    "ifelse": "a comparison, as in I(x > 50)",
    "scale": "the numbers themselves, as in I((x - 50) / 10)",
}
R_SPELLINGS = {
    "pmax": "maximum",
    "pmin": "minimum",
    "plogis": "expit",
    "qlogis": "logit",
    "C": FACTOR,
    "as.factor": FACTOR,
}
