"""The objects in a file that R saved. It is parsed, and nothing in it is run."""

import bz2
import gzip
import lzma
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jointfit.errors import InputError
from jointfit.spec.text import decoded

_UNPACKERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZ": bz2.decompress,
    b"\xfd7": lzma.decompress,
}
_MARKED = 0b1110  # text flagged as bytes, Latin-1 or UTF-8; the rest is in the native encoding
_UNPARSED = (NotImplementedError, RecursionError, ValueError, IndexError, AssertionError)
_RAW = 24
# An unbound value and the base namespace are stored like NULL, and a package like a namespace.
_READ_AS = {252: 254, 250: 254, 248: 249}
_IN_BYTECODE = (2, 6, 21, 239, 240, 243, 244)  # types that are read with no flags before them


class RValue:
    """One object. Nothing is converted until it is asked for, so unused parts cannot fail."""

    def __init__(self, node: Any, path: Path, native: list[str]) -> None:
        self._node, self._path, self._native = node.referenced_object or node, path, native
        self.kind: str = self._node.info.type.name

    def attribute(self, name: str) -> "RValue | None":
        node = self._node.value[2] if self.kind == "ALTREP" else self._node.attributes
        return dict(self._child(node).members()).get(name) if node else None

    def listed(self, attribute: str) -> list[Any]:
        found = self.attribute(attribute)
        return found.vector().tolist() if found else []

    def members(self) -> Iterator[tuple[str, "RValue"]]:
        """The names and values of a list. A name may repeat."""
        node = self._stored()._node
        if node.info.type.name == "VEC":
            names = self.listed("names") or [""] * len(node.value)
            yield from zip((n or "" for n in names), map(self._child, node.value), strict=True)
        while node.info.type.name == "LIST":
            name = self._text(self._child(node.tag)._node.value) if node.tag else None
            yield name or "", self._child(node.value[0])
            node = node.value[1]

    def vector(self) -> np.ndarray:
        """Numbers, with NaN for NA, or text, with None. Anything else is a TypeError."""
        stored = self._stored()
        value = stored._node.value
        if stored.kind == "STR":
            return np.array([self._text(char) for char in value], object)
        if stored.kind in ("LGL", "INT", "REAL"):
            return np.ma.filled(value.astype(float), np.nan) if np.ma.isMA(value) else value
        if stored._shorthand() in ("compact_intseq", "compact_realseq"):
            count, start, step = value[1].value
            return np.asarray(start + step * np.arange(int(count)))
        if stored._shorthand() == "deferred_string":  # as.character() of numbers
            numbers = self._child(value[1].value[0]).vector()
            return np.array([None if np.isnan(x) else f"{x:.15g}" for x in numbers], object)
        raise TypeError(stored.kind)

    def _shorthand(self) -> str:
        """The name of the ALTREP class, by which R stores some vectors in another form."""
        if self.kind != "ALTREP":
            return ""
        return self._text(self._child(self._node.value[0].value[0])._node.value) or ""

    def _stored(self) -> "RValue":
        if self._shorthand().startswith("wrap_"):
            state = self._node.value[1]
            return self._child(state.value[0])._stored()
        if self._shorthand().startswith("arrow::"):
            return self._child(self._node.value[1])._stored()
        return self

    def _child(self, node: Any) -> "RValue":
        return RValue(node, self._path, self._native)

    def _text(self, char: Any) -> str | None:
        content: bytes | None = char.value
        if content is None:
            return None
        if content.isascii():
            return content.decode()
        return decoded(content, self._path, () if char.info.gp & _MARKED else self._native)


def load(path: Path) -> RValue:
    import rdata

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="rdata")  # about the end of the file's name
        try:
            parsed = rdata.parser.parse_file(path, expand_altrep=False)
        except _UNPARSED:
            parsed = _parse_further(path)
    native = parsed.extra.encoding
    return RValue(parsed.object, path, [native] if native else [])


def _parse_further(path: Path) -> Any:
    """rdata stops at a raw vector, and at parts of the fits and plots in a saved workspace."""
    from rdata.parser import RObject
    from rdata.parser._parser import parse_r_object_info
    from rdata.parser._xdr import ParserXDR

    class Parser(ParserXDR):
        def parse_R_object(
            self, seen: Any = None, repeats: Any = None, info_int: int | None = None
        ) -> Any:
            if info_int in _IN_BYTECODE:
                return super().parse_R_object(seen, repeats, info_int)
            start = self.file.tell()
            if (kind := body[start + 3]) in _READ_AS:
                self.file.getbuffer()[start + 3] = _READ_AS[kind]
            if kind != _RAW:
                return super().parse_R_object(seen)  # each function counts its own repeats
            info = parse_r_object_info(self.parse_int())
            value = self.parse_string(self.parse_int())
            return RObject(info, value, self.parse_R_object(seen) if info.attributes else None)

    content = path.read_bytes()
    content = _UNPACKERS.get(content[:2], bytes)(content)
    if header := re.match(rb"(RDX[23]\n)?X\n", content):
        body = content[header.end() :]
        parser = Parser(memoryview(body), expand_altrep=False, altrep_constructor_dict={})
        with suppress(*_UNPARSED):
            parsed = parser.parse_all()
            parser.check_complete()
            return parsed
    raise InputError(
        f"{path} is damaged, is not an R file, or holds an object that cannot be read. In R, save "
        "the data frame alone with saveRDS()."
    ) from None
