"""Derivatives of expressions, as expressions. So they run on NumPy and on JAX alike."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce

from jointfit.catalog.backend import Array
from jointfit.catalog.functions import PARTIALS
from jointfit.spec.expression import UserFunctions
from jointfit.spec.syntax import Node, parse, substituted

ONE, ZERO = Node("number", 1.0), Node("number", 0.0)
_PARTIAL = "∂"  # and the argument's position, before the name of a user's function


def derivative(node: Node, rates: Mapping[str, Node], functions: UserFunctions) -> Node:
    """`rates` holds the derivative of each name that has one."""
    if node.kind != "call":
        return rates.get(node.value, ZERO) if node.kind == "name" else ZERO
    inner = [derivative(arg, rates, functions) for arg in node.args]
    if node.value in functions or node.value.startswith(_PARTIAL):
        outer = [replace(node, value=f"{_PARTIAL}{k} {node.value}") for k in range(len(inner))]
    elif node.calls("ifelse") and inner[1:] != [ZERO, ZERO]:
        return replace(node, args=(node.args[0], *inner[1:]))
    else:
        arguments = dict(zip("xy", node.args, strict=False))
        outer = [substituted(parse(text), arguments) for text in PARTIALS.get(node.value, ())]

    def joined(symbol: str, a: Node, b: Node) -> Node:
        return Node("call", symbol, (a, b), text=node.text)

    terms = [
        b if a == ONE else a if b == ONE else joined("*", a, b)
        for a, b in zip(outer, inner, strict=False)
        if b != ZERO
    ]
    return reduce(partial(joined, "+"), terms) if terms else ZERO


def with_partials(functions: UserFunctions, *roots: Node) -> UserFunctions:
    """The user's functions, and those of their derivatives that these expressions call."""

    def named(name: str) -> Callable[..., Array]:
        if name in functions:
            return functions[name]
        position, _, rest = name.removeprefix(_PARTIAL).partition(" ")
        return partial(_partial, named(rest), int(position))

    called = (n.value for root in roots for n in root.walk() if n.kind == "call")
    wanted = [name for name in called if name.startswith(_PARTIAL)] if functions else []
    return {name: named(name) for name in (*functions, *wanted)}


def _partial(function: Callable[..., Array], k: int, *operands: Array) -> Array:
    import jax

    x = jax.numpy.broadcast_arrays(*operands)[k]
    return jax.jvp(
        lambda own: function(*operands[:k], own, *operands[k + 1 :]), (x,), (0 * x + 1,)
    )[1]
