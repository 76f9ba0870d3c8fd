"""A user's file as text."""

import re
import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

from jointfit.errors import InputError

MAX_TOML_BYTES = 200_000
# The work of tomllib grows with the square of a dotted key's length.
_LONG_KEY = re.compile(r"""(?:\.\s*+(?:[\w-]++|"(?:[^"\\]|\\.)*+"|'[^']*+')\s*+){30}""")
_TYPOGRAPHY = {"“": "a curly quote", "”": "a curly quote", "‘": "a curly quote"}
_TYPOGRAPHY |= {"’": "a curly quote", "\xa0": "a no-break space"}


def decoded(content: bytes, path: object) -> str:
    from charset_normalizer import from_bytes

    match = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if match is None or "\0" in str(match)[:1000]:
        raise InputError(
            f"{path} is not a text file. Save it as UTF-8, or end its name as its format does."
        )
    return str(match)


def read_toml(path: str | PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_TOML_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MAX_TOML_BYTES:,} bytes. Is it the TOML file?"
        )
    lines = re.split(r"\r\n?|\n", decoded(content, path))
    for number, line in enumerate(lines, 1):
        if _LONG_KEY.search(line):
            raise InputError(f"Line {number} of {path} has a key of over 30 parts. Shorten it.")
    try:
        return tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        at = re.search(r"line (\d+)", str(error))
        line = lines[int(at[1]) - 1] if at else ""
        odd = [name for character, name in _TYPOGRAPHY.items() if character in line]
        remedy = "Text needs straight quotes around it."
        if line.count('"') > 2:
            remedy += " Inside double quotes, use single ones, as in \"status == 'dead'\"."
        if odd:
            remedy = f"It has {odd[0]}, as word processors write. Type it again in a text editor."
        shown = f" The line is: {line.strip()[:80]}\n" if line else " "
        raise InputError(f"{path} is not valid TOML: {error}.{shown}{remedy}") from None
