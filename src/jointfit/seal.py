"""The digest at the end of a fit file, which shows whether any byte before it has changed.

HDF5's own checksum, Fletcher-32, guards each array of numbers. It covers no text, and it passes a
chunk that is zeroed together with its checksum. HDF5 can also loop for ever over damaged text. So
the whole file is checked before HDF5 reads it. Other programs ignore these last bytes.
"""

import hashlib
from pathlib import Path

_FIRST_SEALED_FORMAT = 5
_LABEL = b"jointfit sha256 "
_LENGTH = len(_LABEL) + hashlib.sha256().digest_size
_PIECE = 2**20  # bytes to hold in memory at a time


def seal_for(content: bytes | memoryview) -> bytes:
    return _LABEL + hashlib.sha256(content).digest()


def stated_format(path: Path) -> int:
    import h5py

    with h5py.File(path, "r") as file:
        return int(file.attrs["jointfit_format"].item())


def is_broken(path: Path) -> bool:
    """Whether the file differs from its seal, or lacks one that its format calls for."""
    length = max(path.stat().st_size - _LENGTH, 0)
    with path.open("rb") as file:
        file.seek(length)
        seal = file.read()
        if not seal.startswith(_LABEL):
            return stated_format(path) >= _FIRST_SEALED_FORMAT
        file.seek(0)
        hashed = hashlib.sha256()
        for start in range(0, length, _PIECE):
            hashed.update(file.read(min(_PIECE, length - start)))
    return seal != _LABEL + hashed.digest()
