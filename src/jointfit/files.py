"""Writing a file so that it is either complete or not there, and never costs a better one."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from os import PathLike
from pathlib import Path

from jointfit import seal
from jointfit.errors import INTERRUPTED, InputError


class Standing(IntEnum):
    """How far a fit can be trusted. A fit replaces only one that stands no higher."""

    INTERRUPTED = 0
    UNCONVERGED = 1
    CONVERGED = 2

    @classmethod
    def of(cls, problems: str) -> "Standing":
        if not problems:
            return cls.CONVERGED
        return cls.INTERRUPTED if INTERRUPTED in problems else cls.UNCONVERGED


class SavedBesideError(InputError):
    """The file was written, but not under the name that was asked for."""

    def __init__(self, asked: Path, written: Path, kind: str) -> None:
        super().__init__(asked, written, kind)

    def __str__(self) -> str:
        asked, written, kind = self.args
        return (
            f"{asked} still holds the earlier {kind}, which got further than this one. This one is "
            f"saved as {written}. To replace the earlier one, rename this one."
        )


def file_and_sheet(path: str | PathLike[str]) -> tuple[Path, str | None]:
    """`study.xlsx#visits` is one sheet of a workbook, and `study.RData#visits` one data frame."""
    match = re.fullmatch(r"(.*?\.(?:xls[xm]?|rds|rda|rdata))#(.+)", str(path), re.IGNORECASE)
    return (Path(match[1]), match[2]) if match and not os.path.exists(path) else (Path(path), None)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def _attribute_at(path: Path, name: str) -> str | None:
    """None unless jointfit wrote this file, and it is still sound."""
    with suppress(OSError, KeyError, RuntimeError), path.open("rb") as file:
        if file.read(4) == b"\x89HDF" and not seal.is_broken(path):
            import h5py

            with h5py.File(path, "r") as stored:
                text = stored.attrs[name]
                if isinstance(text, h5py.Empty):
                    return ""
                return text.decode() if isinstance(text, bytes) else str(text)
    return None


def place_for(path: Path, kind: str, standing: Standing) -> Path:
    """Where a fit or a model goes: at `path`, or beside it if that holds one that got further."""
    require_writable(path, kind=kind)
    while (problems := _attribute_at(path, "problems")) is not None:
        if Standing.of(problems) <= standing:
            break
        path = path.with_name(f"{path.stem}.{standing.name.lower()}{path.suffix}")
    return path


def require_writable(
    path: str | PathLike[str], inputs: Iterable[str | PathLike[str] | None] = (), kind: str = ""
) -> None:
    """Fail now, before any long work, if the output could not or must not be written.

    A fit may have taken hours, so only a fit replaces one. `kind` is `fit` or `model` for those.
    """
    target = Path(path).resolve()
    if target.exists():
        if not target.is_file():
            raise InputError(f"{path} is not a file. Give a file's name.")
        sources = [file_and_sheet(source)[0] for source in inputs if source]
        if any(source.exists() and target.samefile(source) for source in sources):
            raise InputError(
                f"{path} is one of the inputs, and will not be replaced. Choose another name."
            )
        if kind != "fit" and (found := _attribute_at(target, "jointfit_kind")) not in (None, kind):
            raise InputError(
                f"{path} is a saved {found}, and will not be replaced. Choose another name."
            )
    trial = _beside(target)
    try:
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def replacing(path: str | PathLike[str], kind: str = "", private: bool = False) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` once the block ends well.

    A file that holds patient data is `private`: its owner's alone, from its first byte.
    """
    require_writable(path, kind=kind)
    target = Path(path).resolve()
    partial = _beside(target)
    try:
        partial.touch(0o600 if private else 0o666)
        if target.exists() and not private:
            partial.chmod(target.stat().st_mode)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
