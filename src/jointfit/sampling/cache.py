"""Compiled code, kept between runs in the user's cache folder."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

LEAST_SECONDS = 0.1  # of compilation, for code to be worth keeping
_in_use = threading.Lock()


def folder() -> Path:
    return user_cache_path("jointfit") / "compiled"


@contextmanager
def cached_code() -> Iterator[None]:
    """Turn on JAX's persistent cache, and put its settings back afterwards.

    Nothing changes if the user has named a folder, or if ours cannot be written.
    """
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    ours = {
        "jax_compilation_cache_dir": str(folder()),
        "jax_persistent_cache_min_compile_time_secs": LEAST_SECONDS,
    }
    theirs = {name: getattr(jax.config, name) for name in ours}
    wanted = theirs["jax_compilation_cache_dir"] is None
    if wanted:
        with suppress(OSError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (wanted and os.access(folder(), os.W_OK) and _in_use.acquire(blocking=False)):
        yield
        return

    def apply(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        reset_cache()

    try:
        apply(ours)
        yield
    finally:
        apply(theirs)
        _in_use.release()
