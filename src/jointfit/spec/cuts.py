"""R's cut(): a number as the interval that holds it."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jointfit.errors import InputError, listing, require_choice
from jointfit.spec.syntax import Node, literal, number

_OPTIONS = ("breaks", "labels", "include.lowest", "right")


class Cuts(NamedTuple):
    breaks: list[float]
    labels: list[str]
    include_lowest: bool
    right: bool

    @staticmethod
    def equal_intervals(node: Node) -> int | None:
        """How many equal intervals, if the data are to place them."""
        breaks = _options(node)["breaks"]
        if breaks.calls("c"):
            return None
        if number(breaks) not in range(2, 51):
            raise InputError(f"'{node.text}' needs from 2 to 50 intervals, or their breaks.")
        return int(number(breaks))

    @classmethod
    def of(cls, node: Node, placed: list[float] | None = None) -> "Cuts":
        options = _options(node)
        breaks = placed or sorted(map(_break, options["breaks"].args))
        right = "right" not in options or bool(number(options["right"]))
        lowest = "include.lowest" in options and bool(number(options["include.lowest"]))
        if len(set(breaks)) < max(len(breaks), 3):
            raise InputError(f"'{node.text}' needs three or more distinct breaks.")
        digits = next(d for d in range(3, 18) if len({f"{b:.{d}g}" for b in breaks}) == len(breaks))
        ends = [f"{b:.{digits}g}".replace("inf", "Inf") for b in breaks]
        labels = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(ends)]
        if lowest:
            labels[0 if right else -1] = f"[{labels[0 if right else -1][1:-1]}]"
        if "labels" in options:
            labels = literal(options["labels"])
            named = isinstance(labels, list) and all(isinstance(text, str) for text in labels)
            if not named or len(labels) != len(breaks) - 1:
                raise InputError(f"'{node.text}' needs a quoted label for each interval.")
        return cls(breaks, labels, lowest, right)

    def apply(self, node: Node, x: np.ndarray) -> np.ndarray:
        position = np.searchsorted(self.breaks, x, "left" if self.right else "right") - 1
        if self.include_lowest:
            position = np.where(x == self.breaks[0], 0, position)
            position = np.where(x == self.breaks[-1], len(self.labels) - 1, position)
        if (outside := (position < 0) | (position >= len(self.labels))).any():
            raise InputError(
                f"'{node.text}' has no interval for {listing(np.unique(x[outside]), 5)}. Widen "
                "its breaks, as with -Inf and Inf."
            )
        return np.asarray(np.array(self.labels, object)[position], object)


def _options(node: Node) -> dict[str, Node]:
    options = dict(zip(_OPTIONS, node.args[1:], strict=False)) | dict(node.keywords)
    for key in options:
        require_choice("option of cut()", key, _OPTIONS)
    if not node.args or "breaks" not in options:
        raise InputError(f"Write '{node.text}' as cut(column, c(0, 50, Inf)).")
    return options


def _break(node: Node) -> float:
    if node.calls("negative"):
        return -_break(node.args[0])
    return np.inf if node.kind == "name" and node.value == "Inf" else number(node)
