"""What a user's functions compute at this moment.

A function may read a global, a closure or an attribute, and compiled code holds the value that it
had at the time. So compiled code is reused only while the functions' traces stay the same.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jointfit.structure.form import Form


class Call(NamedTuple):
    """One way in which compiled code calls a user's function."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]  # constants as they are, and the others as shapes and types

    def digest(self) -> bytes:
        """Of the operations and the numbers in the function's trace."""
        varying = {k: x for k, x in enumerate(self.operands) if isinstance(x, jax.ShapeDtypeStruct)}

        def anew(arrays: dict[int, Any]) -> Any:  # JAX would reuse the trace of a known function
            return self.function(*(arrays.get(k, x) for k, x in enumerate(self.operands)))

        trace = jax.make_jaxpr(anew)(varying)
        hashed = hashlib.sha256(str(trace.jaxpr).encode())
        for constant in trace.consts:
            hashed.update(np.asarray(constant).tobytes())
        return hashed.digest()


def recording(form: Form, calls: dict[str, Call]) -> Form:
    """The same form, whose functions add to `calls` when they are traced."""

    def recorded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            constants = [None if isinstance(x, jax.core.Tracer) else x for x in operands]
            described = tuple(
                jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.core.Tracer) else x
                for x in operands
            )
            calls.setdefault(repr((name, constants)), Call(function, described))
            return function(*operands)

        return call

    return replace(form, functions=tuple((name, recorded(name, f)) for name, f in form.functions))
