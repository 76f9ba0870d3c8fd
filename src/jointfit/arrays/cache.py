"""Compiled programs, kept between runs in one private folder of bounded size.

A program is machine code and holds no data. It is found by what it was compiled from, so a
cached one is neither traced nor compiled again.
"""

import functools
import hashlib
import os
import pickle
import platform
import stat
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from platformdirs import user_cache_path

from jointfit import installed
from jointfit.errors import InputError
from jointfit.files import replacing

MOST_BYTES = 300_000_000  # of the folder, which nobody is expected to clear by hand
_PRIVATE = 0o700  # its programs are run, so nobody else may write to it
_COMPRESSION = 1  # zlib's quickest level, since the user waits for it
_NEVER = 1e9  # seconds of compiling, below which JAX's own cache stores nothing
_LIBRARIES = ("jax", "jaxlib", "numpy", "blackjax")  # whose code ends up in a program
_SETTING = "jax_persistent_cache_min_compile_time_secs"
_setting_lock = threading.Lock()
_users_setting: list[float] = []  # once for each compilation that is under way


def folder() -> Path | None:
    """None if there is no folder that only this user can write to."""
    moved = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if moved and "://" not in moved:  # JAX also takes addresses such as gs://
        root = Path(os.path.expanduser(moved)) / "jointfit"
    else:
        root = user_cache_path("jointfit")
    with suppress(OSError):
        for path in (root, root / "compiled"):
            path.mkdir(mode=_PRIVATE, parents=True, exist_ok=True)
            if hasattr(os, "getuid") and path.lstat().st_uid != os.getuid():
                return None
            if stat.S_IMODE(path.stat().st_mode) != _PRIVATE:
                path.chmod(_PRIVATE)
        return root / "compiled"
    return None


@functools.cache
def _environment() -> str:
    """Our source, the compiler's settings, and the processor."""
    hashed = hashlib.sha256()
    for path in installed.source_files():
        hashed.update(path.read_bytes())
    device = jax.devices()[0]
    processor = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    parts = (device.client.platform_version, device.device_kind, os.cpu_count())
    return repr(
        (
            hashed.hexdigest(),
            parts,
            platform.python_version(),
            processor,
            os.environ.get("XLA_FLAGS"),
        )
    )


def _imported_versions() -> str:
    return repr([getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES])


def kept(description: str, compile_it: Callable[[], Any], arguments: Any) -> Any:
    """The program with this description, from the folder or else newly compiled."""
    home = folder()
    if home is None or not installed.is_as_imported():
        with _without_jaxs_cache():
            return compile_it()
    key = _environment() + _imported_versions() + description
    path = home / hashlib.sha256(key.encode()).hexdigest()
    with suppress(Exception):  # missing or damaged
        code, results = pickle.loads(zlib.decompress(path.read_bytes()))
        program = serialize_executable.deserialize_and_load(
            code, jax.tree.structure((arguments, {})), results, execution_devices=jax.devices()[:1]
        )
        path.touch()
        return program
    with _without_jaxs_cache():
        program = compile_it()
    if not installed.is_as_imported():  # it changed while we were compiling
        return program
    with suppress(
        OSError, InputError, ValueError, pickle.PicklingError, jax.errors.JaxRuntimeError
    ):
        code, _, results = serialize_executable.serialize(program)
        with replacing(path, private=True) as partial:
            partial.write_bytes(zlib.compress(pickle.dumps((code, results)), _COMPRESSION))
        _trim(home)
    return program


@contextmanager
def _without_jaxs_cache() -> Iterator[None]:
    """JAX's own cache, if the user has one, is neither private nor bounded.

    The setting is the whole process's, so the last of the threads that are compiling puts it back.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        yield
        return
    with _setting_lock:
        before = _users_setting[0] if _users_setting else getattr(jax.config, _SETTING)
        _users_setting.append(before)
        jax.config.update(_SETTING, _NEVER)
    try:
        yield
    finally:
        with _setting_lock:
            _users_setting.pop()
            if not _users_setting:
                jax.config.update(_SETTING, before)


def _trim(home: Path) -> None:
    """Those used longest ago go first."""
    stats = {path: path.stat() for path in home.iterdir()}
    total = 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
        total += stats[path].st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
