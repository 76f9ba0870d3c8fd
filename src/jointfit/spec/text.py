"""A user's file as text."""

import re
import tomllib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from jointfit.errors import InputError

MAX_TOML_BYTES = 200_000
# The work of tomllib grows with the square of a dotted key's length.
_LONG_KEY = re.compile(r"""(?:\.\s*+(?:[\w-]++|"(?:[^"\\]|\\.)*+"|'[^']*+')\s*+){30}""")
_TYPOGRAPHY = {"“": "a curly quote", "”": "a curly quote", "‘": "a curly quote"}
_TYPOGRAPHY |= {"’": "a curly quote", "\xa0": "a no-break space"}


def decoded(content: bytes, path: object, declared: Sequence[str] = ()) -> str:
    """In the first that fits: a declared encoding, a byte order mark's, UTF-8, Windows-1252."""
    if content and content.isascii() and b"\0" not in content and not declared:
        return content.decode()  # Most files are such, and need not wait for this import.
    from bs4 import UnicodeDammit

    # Latin-1 fits any bytes, so the library never goes on to guess. It warns of empty input.
    encodings = ["utf-8", "cp1252", "latin-1"]
    found = UnicodeDammit(content or b"\n", declared, user_encodings=encodings)
    text = found.unicode_markup or ""
    if found.original_encoding == "latin-1" or "\0" in text[:1000].partition("\n")[0]:
        raise InputError(
            f"{path} is not a text file, or has text that is not UTF-8, UTF-16 or Windows-1252. "
            "Save it as UTF-8, or end its name as its format does."
        )
    return text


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
