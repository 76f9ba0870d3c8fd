"""Stopping a long computation from another thread, at its next call of compiled code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_signal: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class AbandonedError(Exception):
    """Nobody is waiting for this result any more."""


def stop_if_abandoned() -> None:
    if (signal := _signal.get()) is not None and signal.is_set():
        raise AbandonedError


@contextmanager
def abandoned_on(signal: threading.Event) -> Iterator[None]:
    """Within this block, compiled code raises `AbandonedError` once the signal is set."""
    before = _signal.set(signal)
    try:
        stop_if_abandoned()
        yield
    finally:
        _signal.reset(before)
