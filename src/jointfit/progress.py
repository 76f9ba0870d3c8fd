"""Show how far a long loop has come, to someone who is watching.

    for batch in shown(batches, len(batches), "Predicting"):
        ...

The bar is on standard error, appears only once the loop has lasted a while, and is erased at the
end. Logs and pipes never get one. A fit has a bar of its own, in `sampling.progress`.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_DELAY_SECONDS = 2.0  # A call that ends sooner is over before anyone wonders about it.
_REFRESH_SECONDS = 0.5  # The clock keeps moving during a long step, such as compiling.
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {elapsed} gone"

_is_silenced: ContextVar[bool] = ContextVar("silenced", default=False)
# Two bars would overwrite each other, so the outermost loop holds the line until it ends.
_line = threading.Lock()


@contextmanager
def silenced(quiet: bool = True) -> Iterator[None]:
    """Show no bar for the work inside, if `quiet`. It is also a decorator."""
    before = _is_silenced.set(quiet or _is_silenced.get())
    try:
        yield
    finally:
        _is_silenced.reset(before)


def _is_watched() -> bool:
    """Whether standard error is a terminal or a notebook's cell."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def counting(total: int, what: str) -> Iterator[Callable[[], None]]:
    """A bar named `what`, of `total` steps. Call what it yields after each, from any thread.

    A single step has no progress to show, and leaves the line to the loops inside it.
    """
    if total < 2 or _is_silenced.get() or not _is_watched() or not _line.acquire(blocking=False):
        yield lambda: None
        return
    steps: list[None] = []  # Appending is safe from any thread, and adding 1 is not.
    has_ended = threading.Event()

    def draw() -> None:
        from tqdm import tqdm  # Every command imports this module, and few of them draw a bar.

        with tqdm(
            desc=what,
            total=total,
            bar_format=_FORMAT,
            delay=_DELAY_SECONDS,
            mininterval=0,
            miniters=0,
            leave=False,
        ) as bar:
            while not has_ended.wait(_REFRESH_SECONDS):
                bar.update(len(steps) - bar.n)

    drawer = threading.Thread(target=draw, daemon=True)
    try:
        drawer.start()
        yield lambda: steps.append(None)
    finally:
        has_ended.set()
        _line.release()
        drawer.join()


def shown(iterable: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Yield the `total` items of `iterable`. Each counts as done when the next is asked for."""
    with counting(total, what) as step_done:
        for item in iterable:
            yield item
            step_done()
