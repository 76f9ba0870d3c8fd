"""A trajectory that is arithmetic in named parameters, time and columns."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from jointfit.catalog.curves import CURVES, MOST_LOG_GROWTH, Role
from jointfit.catalog.functions import CUT, EQUALITIES
from jointfit.errors import InputError
from jointfit.spec.expression import columns_in
from jointfit.spec.syntax import Node, parse, substituted

LEAF = "#"  # and its position: the name of a piece that reads only data
RATE = "'"  # after a predictor's name: its derivative in time


class Arithmetic(NamedTuple):
    """An expression of predictors and of leaves, which can be computed before any fit."""

    expression: Node
    leaves: tuple[Node, ...]

    @classmethod
    def of(cls, root: Node, parameters: Collection[str]) -> "Arithmetic":
        leaves: dict[Node, int] = {}

        def split(node: Node) -> Node:
            names = columns_in(node)
            if names and not any(name.rstrip(RATE) in parameters for name in names):
                return Node("name", f"{LEAF}{leaves.setdefault(node, len(leaves))}", text=node.text)
            return replace(node, args=tuple(map(split, node.args)))

        return cls(split(root), tuple(leaves))


class Casting(NamedTuple):
    """A parameter's role in a named curve."""

    role: Role
    time: Node
    is_logged: bool  # whether m(t) is the curve's logarithm


class Nonlinear(NamedTuple):
    written: Node  # without its offsets
    offsets: tuple[Node, ...]
    expression: Node  # with the named curves written out
    roles: dict[str, Casting]

    @classmethod
    def of(cls, right: Node, parameters: Collection[str], has_log_link: bool) -> "Nonlinear":
        terms = list(_summands(right))
        offsets = [term for term in terms if term.calls("offset") and len(term.args) == 1]
        terms = [term for term in terms if term not in offsets]
        _check(right, parameters)
        for name in parameters:
            if not any(name in columns_in(term) for term in terms):
                raise InputError(
                    f"The parameter '{name}' is not used in '{right.text}'. Remove it."
                )
        for term in terms:
            if has_log_link and term.calls(*CURVES) and CURVES[term.value].is_size:
                raise InputError(
                    f"With this family the formula is of the log scale. Write log({term.text})."
                )
        written = reduce(lambda a, b: Node("call", "+", (a, b), text=f"{a.text} + {b.text}"), terms)
        roles: dict[str, Casting] = {}
        for call in (node for node in written.walk() if node.calls(*CURVES)):
            is_logged = Node("call", "log", (call,)) in terms
            for role, arg in zip(CURVES[call.value].roles.values(), call.args[1:], strict=True):
                known = is_logged or call in terms or not role.needs_response
                if known and arg.kind == "name" and arg.value in parameters:
                    roles.setdefault(arg.value, Casting(role, call.args[0], is_logged))
        return cls(written, tuple(term.args[0] for term in offsets), _written_out(written), roles)


def _summands(node: Node) -> Iterator[Node]:
    if node.calls("+"):
        yield from (term for arg in node.args for term in _summands(arg))
    elif node.calls("-") and any(part.calls("offset") for part in node.args[0].walk()):
        yield from _summands(node.args[0])
        yield Node("call", "negative", node.args[1:], text=f"-({node.args[1].text})")
    else:
        yield node


def _check(right: Node, parameters: Collection[str]) -> None:
    for node in right.walk():
        reads = [name for name in columns_in(node) if name in parameters]
        if node.calls("|", "||") and node.args[1].kind == "name":
            raise InputError(
                f"With 'parameters', the formula is arithmetic. Move ({node.text}) to a "
                "parameter's own formula."
            )
        if node.calls(*EQUALITIES, CUT, "offset") and reads:
            raise InputError(f"'{node.text}' can be of columns, but '{reads[0]}' is a parameter.")
        if node.calls(*CURVES):
            names = ["time", *CURVES[node.value].roles]
            if node.keywords or len(node.args) != len(names):
                raise InputError(f"Write '{node.text}' as {node.value}({', '.join(names)}).")
            if not (read := columns_in(node.args[0])) or set(read) & set(parameters):
                raise InputError(f"The first argument of '{node.text}' is the time, from the data.")


def _written_out(node: Node) -> Node:
    is_logged = node.calls("log") and len(node.args) == 1 and node.args[0].calls(*CURVES)
    call = node.args[0] if is_logged else node
    if not call.calls(*CURVES):
        return replace(node, args=tuple(map(_written_out, node.args)))
    curve = CURVES[call.value]
    names, text = ["t", *curve.roles], curve.formula
    if curve.is_size and is_logged:
        text = f"{names[1]} + {text}"
    elif curve.is_size:
        text = f"exp({names[1]} + minimum({text}, {MOST_LOG_GROWTH}))"
    elif is_logged:
        text = f"log({text})"
    given = dict(zip(names, map(_written_out, call.args), strict=True))
    return substituted(parse(text), given)
