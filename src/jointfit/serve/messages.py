"""What the calculator says about the cells of a request.

Its rule is that whatever is on the form is either used, or has a message beside it.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

from jointfit.errors import InputError

Place = tuple[str | int, ...]


class Message(NamedTuple):
    """A slip has to be mended, and a doubt mended or confirmed. A notice stops nothing."""

    loc: Place  # of the cell, in the request
    msg: str
    type: Literal["slip", "doubt", "confirmed", "notice"] = "slip"
    key: str = ""  # of a doubt: what a request lists in order to confirm it

    @property
    def stops(self) -> bool:
        return self.type in ("slip", "doubt")


class RefusedError(InputError):
    def __init__(self, messages: Collection[Message]) -> None:
        self.messages = messages


class Messages:
    def __init__(self, confirmed: bool | Collection[str] = False) -> None:
        """`confirmed` holds the keys of the doubts to let pass, or is True for all."""
        self._confirmed = confirmed
        self._by_subject: dict[tuple[Place, str], Message] = {}

    def __call__(self) -> list[Message]:
        return list(self._by_subject.values())

    def slip(self, place: Place, text: str) -> None:
        self._by_subject.setdefault((place, "slip"), Message(place, text))

    def notice(self, place: Place, text: str) -> None:
        self._by_subject[place, text] = Message(place, text, "notice")

    def doubt(self, place: Place, text: str, key: str) -> None:
        """The key names what was typed, so a confirmation lapses when that changes. A second
        doubt with the same key takes the place of the first."""
        confirmed = self._confirmed
        passes = confirmed if isinstance(confirmed, bool) else key in confirmed
        self._by_subject[place, key] = Message(place, text, "confirmed" if passes else "doubt", key)

    def require_no_slip(self) -> None:
        if any(message.type == "slip" for message in self()):
            raise RefusedError(self())

    def require_no_doubt(self) -> None:
        if any(message.stops for message in self()):
            raise RefusedError(self())
