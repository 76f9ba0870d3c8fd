"""Whether the source on disk is still the source that this process imported.

Modules are imported on first use. After an upgrade or an edit, a running process is therefore a
mixture of old and new, which no digest of the files describes.
"""

import os
from contextlib import suppress
from pathlib import Path


def source_files() -> list[Path]:
    return sorted(Path(__file__).parent.rglob("*.py"))


def _stamps() -> dict[Path, tuple[int, int, int]]:
    """An installer may keep a file's time of modification, but it cannot keep `st_ctime`."""
    stamps = {}
    for path in source_files():
        with suppress(OSError):  # an installer has just removed it
            about = os.stat(path)
            stamps[path] = (about.st_size, about.st_mtime_ns, about.st_ctime_ns)
    return stamps


_STAMPS_AT_IMPORT = _stamps()


def is_as_imported() -> bool:
    return _stamps() == _STAMPS_AT_IMPORT
