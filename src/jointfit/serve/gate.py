"""Who may ask, and how much: the Host header, a token, and the size of a body."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jointfit.serve.requests import MOST_BYTES

_COOKIE = "jointfit"
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


def refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse({"detail": [{"loc": [], "msg": message, "type": "refused"}]}, status)


@dataclass(frozen=True)
class Gate:
    app: ASGIApp
    token: str | None
    hosts: Collection[str]  # besides loopback; and with a token, any numeric address

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(), (self.token or "").encode())

    def _instead(self, request: Request) -> Response | None:
        host = request.headers.get("host", "").casefold()
        host = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if not (is_loopback(host) or host in self.hosts or (self.token and _address(host))):
            return refusal(400, "This server does not answer to that Host. See --allow-host.")
        if self.token and self._is_token(request.query_params.get("token", "")):
            response = RedirectResponse("./", 303)  # which takes it out of the address bar
            response.set_cookie(_COOKIE, self.token, httponly=True, samesite="strict")
            return response
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        if self.token and not self._is_token(bearer or request.cookies.get(_COOKIE, "")):
            return refusal(
                401, "Send the header 'Authorization: Bearer TOKEN', or open /?token=TOKEN."
            )
        length = request.headers.get("content-length", "")
        return _TOO_LARGE if length.isdecimal() and int(length[:20]) > MOST_BYTES else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = list(message["headers"])
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        instead, body, more = self._instead(Request(scope)), b"", True
        while more and instead is None:  # a body in chunks declares no length
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body", False)
            instead = _TOO_LARGE if len(body) > MOST_BYTES else None

        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def whole() -> Message:
            return unread.pop() if unread else await receive()

        await (instead or self.app)(scope, whole, with_headers)


_TOO_LARGE = refusal(413, f"A request may have at most {MOST_BYTES:,} bytes. Send fewer patients.")
