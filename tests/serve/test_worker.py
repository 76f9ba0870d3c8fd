"""An abandoned request stops, so that the next need not wait for it."""

import asyncio
import threading

import numpy as np
import pytest
from calculators import plain_model
from starlette.requests import Request

import jointfit as jf
from jointfit.arrays.abandoning import AbandonedError
from jointfit.serve.worker import Worker


def request_that_ends_on(event):
    async def receive():
        await event.wait()
        return {"type": "http.disconnect"}

    return Request({"type": "http"}, receive)


def test_a_prediction_stops_when_its_sender_hangs_up():
    model, worker, started, finished = plain_model(), Worker(), threading.Event(), []

    def predict_for_long():
        for _ in range(300):  # in threads of its own, as a batch is
            model.predict(*jf.datasets.pbc(), landmark=0, horizon=np.arange(1, 4))
            started.set()
        finished.append("long")

    async def three_requests():
        hang_up, stay = asyncio.Event(), asyncio.Event()
        abandoned = [
            asyncio.create_task(worker.run_for(request_that_ends_on(hang_up), work))
            for work in (predict_for_long, lambda: finished.append("queued"))
        ]
        await asyncio.to_thread(started.wait)
        hang_up.set()
        await worker.run_for(request_that_ends_on(stay), lambda: finished.append("next"))
        for task in abandoned:
            with pytest.raises(AbandonedError):
                await task

    asyncio.run(three_requests())
    assert finished == ["next"]
