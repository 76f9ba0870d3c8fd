"""A few values of each of the user's functions, by which a fit recognises them later.

A fit's coefficients mean nothing under another function, and a function can change under its old
name: it reads a global that has been set since, or another one is given to `load`.
"""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from jointfit.catalog.backend import float64
from jointfit.errors import InputError
from jointfit.spec.model import ModelSpec
from jointfit.spec.syntax import Node, literal

FunctionValues: TypeAlias = dict[str, list[float | None]]
"""By the text of each call. None stands for a value that is not finite."""

_TRIAL_POINTS = np.array([-30, -2.3, -0.4, 0, 0.07, 0.6, 1, 1.7, 4.1, 13, 70, 450, 9000])
_TOLERANCE = 1e-6  # of the difference between two processors, or two versions of JAX


def function_values(spec: ModelSpec) -> FunctionValues:
    if not spec.functions:
        return {}
    curves = [marker.nonlinear.expression for marker in spec.markers.values() if marker.nonlinear]
    smooths = [node for event in spec.events.values() for node in event.smooths]
    nodes = (node for root in (*spec.expressions, *curves, *smooths) for node in root.walk())
    return {node.text: _values(spec, node) for node in nodes if node.calls(*spec.functions)}


def _values(spec: ModelSpec, call: Node) -> list[float | None]:
    operands = [
        literal(arg) if arg.kind == "number" or arg.calls("c") else np.roll(_TRIAL_POINTS, k)
        for k, arg in enumerate(call.args)
    ]
    try:
        with np.errstate(all="ignore"), float64():
            values = np.asarray(spec.functions[call.value](*operands), float).ravel()
    except Exception:  # it is the user's code, and need not be defined at these points
        return []
    return [float(value) if np.isfinite(value) else None for value in values]


def require_same_functions(spec: ModelSpec, fitted: Mapping[str, list[float | None]]) -> None:
    for text, values in function_values(spec).items() if fitted else ():
        now, then = np.array(values, float), np.array(fitted.get(text, values), float)
        if now.shape != then.shape or not np.allclose(now, then, _TOLERANCE, equal_nan=True):
            raise InputError(
                f"'{text}' does not compute what it did when the model was fitted. Give the same "
                "function, with the same values of any globals that it reads, or fit again."
            )
