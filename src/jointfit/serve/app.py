"""The routes. Nothing of a request is stored or logged."""

import asyncio
import json
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from jointfit.errors import InputError
from jointfit.posterior import storage
from jointfit.serve.calculator import Calculator
from jointfit.serve.cells import Slip, SlipsError
from jointfit.serve.gate import Gate, refusal
from jointfit.serve.requests import example_of, request_schema
from jointfit.spec.model import ModelSpec

_MOST_SLIPS = 200
_GUARD = "\nIf the data are as you meant"
Table = list[dict[str, Any]] | None


class Answer(BaseModel):
    """The tables are those of `predict` and its relatives, by rows. Infinity is null."""

    converged: bool
    warnings: list[str]
    risks: Table = None
    states: Table = None
    counts: Table = None
    curve: Table = None
    forecast: Table = None
    measurements: Table = None
    changes: Table = None
    times: Table = None


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Faults(BaseModel):
    detail: list[Fault]


def _slips(request: Request, found: Collection[Slip]) -> Response:
    """A browser logs any 4xx as an error, so the page prefers to get its slips with a 200."""
    status = 200 if request.headers.get("prefer") == "slips=200" else 422
    body = json.dumps({"detail": [slip._asdict() for slip in list(found)[:_MOST_SLIPS]]})
    return Response(body, status, media_type="application/json")


def _warm_up(calculator: Calculator, schema: type[BaseModel]) -> None:
    """Compile before the first patient, for the usual numbers of visits and horizons."""
    form, spec = calculator.form, calculator.frozen.spec
    parts = ["risks", "curve", "changes", "times"] * bool(spec.events) + ["forecast"] * bool(
        spec.markers
    )
    parts += ["states", "counts"] * spec.has_history
    asked = [(3, form.aheads, parts)]
    asked += [
        (3, np.linspace(0, form.aheads[-1], k + 1)[1:].tolist(), parts[:1]) for k in (1, 2, 4)
    ]
    if not all(marker.conjugate for marker in calculator.frozen.markers):
        asked.append((12, form.aheads, parts[:1]))
    for visits, ahead, own in asked:
        question = example_of(form, visits) | {"ahead": ahead, "parts": own, "confirmed": True}
        with suppress(InputError):  # a made-up patient may be an impossible one
            calculator.answer(schema.model_validate(question).model_dump(by_alias=True))


def build(path: Path, token: str | None = None, hosts: Collection[str] = ()) -> Gate:
    found = storage.load(path, None, ModelSpec, as_exported=True)
    calculator = Calculator(found)
    description = calculator.form.described(found, path.stem)
    schema: Any = request_schema(calculator.form, example_of(calculator.form))
    worker = ThreadPoolExecutor(
        1
    )  # catching warnings is not thread-safe, and each thread has a heap
    worker.submit(_warm_up, calculator, schema).result()
    app = FastAPI(title="jointfit", version=version("jointfit"), docs_url=None, redoc_url=None)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> Response:
        return _slips(request, [Slip(tuple(own["loc"][1:]), own["msg"]) for own in error.errors()])

    @app.get("/model")
    def model() -> dict[str, Any]:
        """The study, whether its fit converged, and the form's fields."""
        return description

    @app.post("/predict", responses={200: {"model": Answer}, 422: {"model": Faults}})
    async def predict(request: Request, question: schema) -> Response:
        """Risks and forecasts for one patient or many, from what is known at each landmark."""
        try:
            asked = worker.submit(calculator.answer, question.model_dump(by_alias=True))
            return JSONResponse(await asyncio.wrap_future(asked))
        except SlipsError as error:
            return _slips(request, error.slips)
        except InputError as error:
            message, is_doubt, _ = str(error).partition(_GUARD)
            return _slips(request, [Slip((), message, "doubt" if is_doubt else "slip")])
        except Exception as error:  # its message, in a log, could hold a patient's values
            print(f"A request failed with {type(error).__name__}.", file=sys.stderr)
            return refusal(500, "This is a fault in jointfit. Please report it.")

    app.mount("/", StaticFiles(directory=str(files("jointfit.serve") / "page"), html=True))
    return Gate(app, token, [host.casefold() for host in hosts])
