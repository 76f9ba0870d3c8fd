"""One thread that answers requests in turn, and drops any whose sender has gone."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from jointfit.arrays.abandoning import abandoned_on
from jointfit.progress import silenced

T = TypeVar("T")


class Worker:
    def __init__(self) -> None:
        # Catching warnings is not thread-safe, and each further thread would have its own heap.
        self._thread = ThreadPoolExecutor(1)

    def run_now(self, work: Callable[[], T]) -> T:
        return self._thread.submit(silenced()(work)).result()

    async def run_for(self, request: Request, work: Callable[[], T]) -> T:
        """Raises `AbandonedError` if the client hangs up. The request's body has been read."""
        has_gone = threading.Event()

        def unless_abandoned() -> T:
            with abandoned_on(has_gone), silenced():
                return work()

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            has_gone.set()

        watching = asyncio.create_task(watch())
        try:
            return await asyncio.wrap_future(self._thread.submit(unless_abandoned))
        finally:
            watching.cancel()
