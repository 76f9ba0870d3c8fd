"""The command `serve`."""

import gc
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jointfit.errors import InputError


def serve(
    model: Path,
    /,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    token: Annotated[str | None, Parameter(env_var="JOINTFIT_TOKEN")] = None,
    allow_host: list[str] | None = None,
) -> None:
    """Run a risk calculator in the browser, with a JSON API at /predict.

    Args:
        model: An exported model or a saved fit, whose subjects are not read.
        port: The port to listen on; 0 is any free one.
        host: The address to listen on. Any but loopback needs a token.
        token: The secret that each request must carry: 16 or more letters, digits, - or _.
        allow_host: A name by which the server may be reached, which needs a token.
    """
    try:
        import uvicorn

        from jointfit.serve.app import build
        from jointfit.serve.gate import host_name, is_loopback
    except ModuleNotFoundError as error:
        raise InputError(f'Serving needs {error.name}: pip install "jointfit[serve]".') from None
    if token is None and not is_loopback(host):
        raise InputError(f"Others could reach {host}. Set JOINTFIT_TOKEN, or give --token.")
    if token is None and (named := [x for x in allow_host or () if not is_loopback(host_name(x))]):
        raise InputError(f"Others could reach {named[0]}. Set JOINTFIT_TOKEN, or give --token.")
    if token is not None and not re.fullmatch(r"[\w-]{16,}", token, re.ASCII):
        raise InputError("A token is 16 or more letters, digits, '-' or '_'.")
    app, family = (
        build(model, token, allow_host or ()),
        socket.AF_INET6 if ":" in host else socket.AF_INET,
    )
    gc.freeze()  # or each full collection would hold a request up, while it walks the libraries
    try:
        listening = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Try another --port."
        ) from None
    with listening, suppress(KeyboardInterrupt):
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}/"
        print(
            f"Serving at {address}{'?token=...' * bool(token)} (Ctrl-C stops it)",
            file=sys.stderr,
            flush=True,
        )
        settings = uvicorn.Config(
            app, log_level="warning", access_log=False, lifespan="off", ws="none"
        )
        uvicorn.Server(settings).run([listening])
