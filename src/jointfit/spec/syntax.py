"""Text to a syntax tree, with R's precedence. Formulas are never given to Python's `eval`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jointfit.catalog.functions import FACTOR, R_SPELLINGS
from jointfit.errors import InputError

MAX_LENGTH = 5000
MAX_NESTING = 30
MAX_CHAIN = 150


@dataclass(frozen=True)
class Node:
    """A number, a text, a name, or a call. An operator is a call of its symbol."""

    kind: str
    value: Any
    args: tuple["Node", ...] = ()
    keywords: tuple[tuple[str, "Node"], ...] = ()
    text: str = field(default="", compare=False)
    height: int = field(default=1, compare=False)
    enclosed: bool = field(default=False, compare=False)  # in parentheses of its own

    def calls(self, *names: str) -> bool:
        return self.kind == "call" and self.value in names

    @property
    def key(self) -> str:
        """One spelling for all the ways of typing this expression."""
        if self.kind != "call":
            return str(self.value) if self.kind == "name" else repr(self.value)
        parts = [arg.key for arg in self.args] + [f"{k}={v.key}" for k, v in self.keywords]
        return f"{self.value}({', '.join(parts)})"

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in (*self.args, *(node for _, node in self.keywords)):
            yield from child.walk()


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<symbol>\*\*|\|\||&&|[=!<>]=|%in%|(?:and|or|not|in)(?![\w.])|[-+*/^:~|&<>!=(),\[\]])
      | (?P<name>(?:\w+::)?[^\W\d][\w.]*|`[^`]+`)
      | (?P<text>'[^']*'|"[^"]*")
      | (?P<other>\S)""",
    re.VERBOSE,
)
_SPELLINGS = {"**": "^", "&&": "&", "and": "&", "or": "|", "not": "!", "in": "%in%"}
_TRUTHS = {"TRUE": 1.0, "True": 1.0, "FALSE": 0.0, "False": 0.0}
_BINDING = {
    "~": 1,
    **dict.fromkeys(("|", "||"), 2),
    "&": 3,
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), 5),
    **dict.fromkeys(("+", "-"), 6),
    **dict.fromkeys(("*", "/"), 7),
    "%in%": 8,
    ":": 9,
    "^": 11,
}
_PREFIXES = {"~": ("~", 1), "!": ("!", 4), "-": ("negative", 10)}


def parse(source: str) -> Node:
    if not isinstance(source, str):
        raise InputError(f"A formula is written as text, in quotes; got {source!r}.")
    if len(source) > MAX_LENGTH:
        raise InputError(
            f"A formula may have at most {MAX_LENGTH} characters; this has {len(source)}."
        )
    parser = _Parser(source)
    tree = parser.expression(0, 0)
    parser.expect("")
    return tree


def substituted(node: Node, names: Mapping[str, Node]) -> Node:
    if node.kind == "name":
        return names.get(node.value, node)
    return replace(node, args=tuple(substituted(arg, names) for arg in node.args))


def literal(node: Node) -> Any:
    """The number, text or list that a constant stands for."""
    if node.kind in ("number", "text"):
        return node.value
    if node.calls("negative") and node.args[0].kind == "number":
        return -node.args[0].value
    if node.calls("c"):
        return [literal(item) for item in node.args]
    raise InputError(f"'{node.text}' must be a number, a quoted text, or a list such as c(1, 2).")


def number(node: Node) -> float:
    value = literal(node)
    if not isinstance(value, float):
        raise InputError(f"'{node.text}' must be a number.")
    return value


def _as_factor(node: Node) -> Node:
    """R's relevel(factor(x), 'a') is factor(x, ref='a')."""
    references = [*node.args[1:], *(value for key, value in node.keywords if key == "ref")]
    if not node.args or len(references) != 1 or len(node.args) + len(node.keywords) != 2:
        raise InputError(f"Write '{node.text}' as relevel(column, ref='level').")
    inner = node.args[0]
    args, options = (inner.args, inner.keywords) if inner.calls(FACTOR) else ((inner,), ())
    return replace(node, value=FACTOR, args=args, keywords=(*options, ("ref", references[0])))


class _Parser:
    def __init__(self, source: str) -> None:
        self.source = source
        self.tokens = [
            _Token(str(m.lastgroup), _SPELLINGS.get(m[0], m[0]), m.start(), m.end())
            for m in _TOKEN.finditer(source)
        ] + [_Token("symbol", "", len(source), len(source))]
        self.position = 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def accept(self, symbol: str) -> bool:
        found = self.next.kind == "symbol" and self.next.text == symbol
        self.position += found
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            raise self.error(f"'{symbol}'" if symbol else "an operator")

    def error(self, wanted: str) -> InputError:
        found = f"'{self.next.text}'" if self.next.text else "the end"
        hint = {"=": " Compare with ==."}.get(self.next.text, "")
        if self.next.kind in ("name", "other"):
            hint = " Put a column name with spaces or symbols in backticks."
        if self.next.text in ("‘", "’", "“", "”"):
            hint = " Use straight quotes, not curly ones."
        return InputError(
            f'Cannot read "{self.source[:200]}": expected {wanted} at character '
            f"{self.next.start + 1}, but found {found}.{hint}"
        )

    def node(
        self,
        start: int,
        kind: str,
        value: Any,
        args: tuple[Node, ...] = (),
        keywords: tuple[tuple[str, Node], ...] = (),
    ) -> Node:
        height = 1 + max((child.height for child in args), default=0)
        if height > MAX_CHAIN:
            raise InputError(f"A formula may chain at most {MAX_CHAIN} operations.")
        text = " ".join(self.source[start : self.tokens[self.position - 1].end].splitlines())
        return Node(kind, value, args, keywords, text, height)

    def expression(self, floor: int, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise InputError(f"A formula may be nested at most {MAX_NESTING} deep.")
        start = self.next.start
        left = self.operand(depth)
        while self.next.kind == "symbol" and _BINDING.get(self.next.text, 0) > floor:
            symbol = self.next.text
            self.position += 1
            right = self.expression(_BINDING[symbol] - (symbol == "^"), depth + 1)
            left = self.node(start, "call", symbol, (left, right))
        return left

    def operand(self, depth: int) -> Node:
        token = self.next
        for symbol, (name, binding) in _PREFIXES.items():
            if self.accept(symbol):
                return self.node(token.start, "call", name, (self.expression(binding, depth + 1),))
        if self.accept("("):
            inner = self.expression(0, depth + 1)
            self.expect(")")
            return replace(inner, enclosed=True)
        if self.accept("["):
            return self.call(token.start, "c", "]", depth)
        if token.kind not in ("number", "text", "name"):
            raise self.error("a name, a number or '('")
        self.position += 1
        if token.kind == "text":
            return self.node(token.start, "text", token.text[1:-1])
        if token.kind == "number" or token.text in _TRUTHS:
            value = float(_TRUTHS.get(token.text, token.text))
            if value == float("inf"):
                raise InputError(f"The number {token.text[:30]} is too large.")
            return self.node(token.start, "number", value)
        name = token.text.strip("`")
        if self.accept("("):
            name = name.rpartition("::")[2]  # R's package
            node = self.call(token.start, R_SPELLINGS.get(name, name), ")", depth)
            return _as_factor(node) if node.calls("relevel") else node
        return self.node(token.start, "name", name)

    def call(self, start: int, name: str, closing: str, depth: int) -> Node:
        args: list[Node] = []
        keywords: dict[str, Node] = {}
        while not self.accept(closing):
            if (args or keywords) and not self.accept(","):
                raise self.error(f"',' or '{closing}'")
            argument = self.expression(0, depth + 1)
            if argument.kind == "name" and argument.value not in keywords and self.accept("="):
                keywords[argument.value] = self.expression(0, depth + 1)
            else:
                args.append(argument)
        return self.node(start, "call", name, tuple(args), tuple(keywords.items()))
