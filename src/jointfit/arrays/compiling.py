"""Compile a function once for each form of model and shape of data.

`compiled` is used in place of `jax.jit`. Its function's first argument is *static*: it is part of
the program, and the other arguments are the program's input. Beyond `jax.jit`, it

- computes in double precision, whatever the user's own JAX is set to;
- keeps programs on disk (`cache.py`), and only a few of them in memory;
- compiles again if a user's function has changed what it does (`user_calls.py`);
- lets another thread stop a computation between two calls (`abandoning.py`).
"""

import functools
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jointfit.arrays.abandoning import stop_if_abandoned
from jointfit.arrays.cache import kept
from jointfit.arrays.devices import Placement
from jointfit.arrays.user_calls import Call, recording
from jointfit.structure.form import Form

CPU_OPTIONS: dict[str, Any] = {
    # XLA's YNNPACK fusions fragment the heap until a long fit runs out of memory.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 512,  # bits: the widest, where the processor has them
    "xla_llvm_disable_expensive_passes": True,  # since compiling is much of a small fit's time
    # A program is compiled in this many parts, side by side. Each has an overhead, and XLA's own
    # choice of 32 makes that a third of a small program's time.
    "xla_cpu_parallel_codegen_split_count": min(2 * (os.cpu_count() or 1), 32),
    # The first splits sums into slower pieces. The second would take out `stored`.
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cse_barrier_expander",
}
if jax.__version_info__ < (0, 11):  # twice as quick to compile; later versions have no choice
    CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False
# With these, compiling takes a fifth of the time, and the program may run several times slower.
# The levels between do not pay: they compile a fifth sooner, and a cohort then runs a third slower.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
_MOST_IN_MEMORY = 24  # programs of one function; each takes memory maps, which are limited
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in a function's repr; Windows writes it in capitals


@dataclass
class _Built:
    program: Callable[..., Any]
    digests: Sequence[tuple[Call, bytes]] = ()  # of the user's functions, as it was compiled
    checked_for: Form | None = None

    def suits(self, form: Form) -> bool:
        """Tracing is too slow for every call, so it is done once for each fit, which has a form
        object of its own. A fit refuses a function that changes later."""
        if form is self.checked_for:
            return True
        if any(call.digest() != when_compiled for call, when_compiled in self.digests):
            return False
        self.checked_for = form
        return True


@dataclass
class _Slot:
    """For one program. Only the threads that need this one wait while it is compiled."""

    built: _Built | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


def _form_of(static: Any) -> Any:
    return static[0] if isinstance(static, tuple) else static


def _with_form(static: Any, form: Form) -> Any:
    if not isinstance(static, tuple):
        return form
    parts = (form, *static[1:])
    return static._make(parts) if hasattr(static, "_make") else parts


def _build(
    function: Callable[..., Any],
    options: dict[str, Any],
    static: Any,
    arguments: tuple[Any, ...],
    shapes: tuple[Any, ...],
) -> _Built:
    """A program that runs on several devices is not kept on disk."""
    form = _form_of(static)
    parts = static if isinstance(static, tuple) else ()
    placement = next((part for part in parts if isinstance(part, Placement)), Placement())

    def jitted(static: Any) -> Any:
        return jax.jit(
            lambda *arrays: placement.everywhere(function(static, *arrays)),
            compiler_options=options if jax.default_backend() == "cpu" else None,
        )

    if form.functions:  # only its trace says what a user's function does
        calls: dict[str, Call] = {}
        program = jitted(_with_form(static, recording(form, calls)))
        lowered = program.lower(*arguments)
        if placement.mesh is None:
            program = kept(lowered.as_text() + repr((shapes, options)), lowered.compile, arguments)
        return _Built(program, [(call, call.digest()) for call in calls.values()], form)
    if placement.mesh is not None:
        return _Built(jitted(static))
    name = f"{function.__module__}.{function.__qualname__}"
    described = _ADDRESS.sub("", repr((name, static, shapes, options)))
    return _Built(kept(described, lambda: jitted(static).lower(*arguments).compile(), arguments))


def compiled(function: Callable[..., Any], optimised: bool = True) -> Callable[..., Any]:
    """The first argument is a form, or a tuple that starts with one. The rest are arrays.

    A function that is called only a few times is done sooner if it is not `optimised`.
    """
    options = CPU_OPTIONS if optimised else CPU_OPTIONS | _UNOPTIMISED
    slots: dict[Any, _Slot] = {}  # in the order of their last use
    lock = threading.Lock()

    @functools.wraps(function)
    def run(static: Any, *arguments: Any) -> Any:
        stop_if_abandoned()
        leaves, tree = jax.tree.flatten(arguments)
        leaves = [x if hasattr(x, "dtype") else np.asarray(x) for x in leaves]
        arguments = jax.tree.unflatten(tree, leaves)
        shapes = (tree, *((x.shape, x.dtype.char) for x in leaves))
        with lock:
            slot = slots.pop((static, shapes), None) or _Slot()
            slots[static, shapes] = slot
            if len(slots) > _MOST_IN_MEMORY:
                del slots[next(iter(slots))]
        with jax.enable_x64(True):
            with slot.lock:
                if slot.built is None or not slot.built.suits(_form_of(static)):
                    slot.built = _build(function, options, static, arguments, shapes)
                program = slot.built.program
            # Two programs in flight at once would cross their messages between processes.
            return jax.block_until_ready(program(*arguments))

    return run
