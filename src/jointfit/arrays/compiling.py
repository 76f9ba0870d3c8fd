"""Compile a function once for each form of model and shape of data."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jointfit.arrays.cache import kept
from jointfit.arrays.devices import Placement

CPU_OPTIONS: dict[str, Any] = {
    # XLA's YNNPACK fusions fragment the heap until a long fit runs out of memory.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 512,
    "xla_llvm_disable_expensive_passes": True,
    # The first splits sums into slower pieces. The second would take out `stored`.
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cse_barrier_expander",
}
if jax.__version_info__ < (0, 11):  # twice as quick to compile; later versions have no choice
    CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False
_MOST_IN_MEMORY = 24  # programs of one function; each takes memory maps, which are limited


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The first argument is a form, or a tuple that starts with one. The rest are arrays."""
    programs: dict[Any, Any] = {}
    lock = threading.Lock()

    def build(static: Any, arguments: tuple[Any, ...], signature: Any) -> Any:
        form = static[0] if isinstance(static, tuple) else static
        parts = static if isinstance(static, tuple) else ()
        placement = next((part for part in parts if isinstance(part, Placement)), Placement())
        traced = jax.jit(
            lambda *arrays: placement.everywhere(function(static, *arrays)),
            compiler_options=CPU_OPTIONS if jax.default_backend() == "cpu" else None,
        )
        if placement.mesh is not None:
            return traced
        if form.functions:  # only its trace says what a user's function does
            lowered = traced.lower(*arguments)
            return kept(lowered.as_text() + repr(signature[1:]), lowered.compile, arguments)
        name = f"{function.__module__}.{function.__qualname__}"
        described = re.sub(r" at 0x[0-9a-f]+", "", repr((name, signature)))
        return kept(described, lambda: traced.lower(*arguments).compile(), arguments)

    @functools.wraps(function)
    def run(static: Any, *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        leaves = [x if hasattr(x, "dtype") else np.asarray(x) for x in leaves]
        arguments = jax.tree.unflatten(tree, leaves)
        signature = (static, tree, *((x.shape, x.dtype.char) for x in leaves))
        with jax.enable_x64(True):
            with lock:
                program = programs.pop(signature, None) or build(static, arguments, signature)
                programs[signature] = program
                if len(programs) > _MOST_IN_MEMORY:
                    del programs[next(iter(programs))]
            # Two programs in flight at once would cross their messages between processes.
            return jax.block_until_ready(program(*arguments))

    return run
