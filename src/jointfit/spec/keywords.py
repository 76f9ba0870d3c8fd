"""Keyword checking for the objects that users write in Python and in TOML."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any, TypeVar

from jointfit.errors import InputError, chosen, listing

T = TypeVar("T")


def checked_keywords(cls: type[T]) -> type[T]:
    """Make a misspelt or missing keyword of a dataclass an error that lists the valid ones."""
    fields = [f for f in dataclasses.fields(cls) if f.init]  # type: ignore[arg-type]
    names, plain_init = [f.name for f in fields], cls.__init__

    @functools.wraps(plain_init)
    def init(self: T, /, *args: Any, **keywords: Any) -> None:
        what = "model" if "markers" in names else cls.__name__.lower()
        if "weights" in map(str.casefold, keywords) and "weights" not in names:
            raise InputError(
                "'weights' is a setting of the model, as in JointModel(..., weights=\"w\")."
            )
        given = {chosen(f"key of the {what}", key, names): v for key, v in keywords.items()}
        if len(given) < len(keywords):
            raise InputError(f"The {what} has one key twice, among {listing(keywords, 20)}.")
        for f in fields[len(args) :]:
            if f.default is f.default_factory is dataclasses.MISSING and f.name not in given:
                raise InputError(f"The {what} needs '{f.name}'.")
        plain_init(self, *args, **given)

    cls.__init__ = init  # type: ignore[method-assign, assignment]
    return cls


def choose(owner: object, name: str, valid: Iterable[str]) -> None:
    """Check an attribute that names one of some options, and give it the usual spelling."""
    object.__setattr__(owner, name, chosen(name, getattr(owner, name), valid))


def freeze(owner: object, name: str, of: type | tuple[type, ...], example: str) -> None:
    """Check that an attribute maps names to values of a type, and make it a read-only copy."""
    table = getattr(owner, name)
    if not isinstance(table, Mapping) or not all(
        isinstance(key, str) and isinstance(value, of) for key, value in table.items()
    ):
        raise InputError(f"'{name}' must be a table such as {example}.")
    object.__setattr__(owner, name, MappingProxyType(dict(table)))


def is_number(value: object) -> bool:
    """Finite, and small enough to be a float."""
    return isinstance(value, Real) and not isinstance(value, bool) and -1e300 < value < 1e300  # type: ignore[operator]


def given_keywords(owner: Any) -> dict[str, Any]:
    """The keywords that rebuild `owner`, as plain data."""
    values = {f.name: getattr(owner, f.name) for f in dataclasses.fields(owner) if f.init}
    return {key: dict(v) if isinstance(v, Mapping) else v for key, v in values.items()}


def chosen_keywords(owner: Any) -> dict[str, Any]:
    """Those that differ from their defaults."""
    defaults = {f.name: f.default for f in dataclasses.fields(owner)}
    return {key: v for key, v in given_keywords(owner).items() if v not in (defaults[key], {})}
