"""Writing a file so that it is either complete or not there."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from jointfit.errors import InputError


def file_and_sheet(path: str | PathLike[str]) -> tuple[Path, str | None]:
    """`study.xlsx#visits` is one sheet of a workbook, and `study.RData#visits` one data frame."""
    match = re.fullmatch(r"(.*?\.(?:xls[xm]?|rds|rda|rdata))#(.+)", str(path), re.IGNORECASE)
    return (Path(match[1]), match[2]) if match and not os.path.exists(path) else (Path(path), None)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def require_writable(
    path: str | PathLike[str], inputs: Iterable[str | PathLike[str] | None] = ()
) -> None:
    """Fail now, before any long work, if the output could not or must not be written."""
    target = Path(path).resolve()
    if target.exists():
        if not target.is_file():
            raise InputError(f"{path} is not a file. Give a file's name.")
        sources = [file_and_sheet(source)[0] for source in inputs if source]
        if any(source.exists() and target.samefile(source) for source in sources):
            raise InputError(
                f"{path} is one of the inputs, and will not be replaced. Choose another name."
            )
    trial = _beside(target)
    try:
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` once the block ends well."""
    require_writable(path)
    target = Path(path).resolve()
    partial = _beside(target)
    try:
        partial.touch()
        if target.exists():  # patient data must not become readable by more people
            partial.chmod(target.stat().st_mode)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
