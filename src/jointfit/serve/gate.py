"""Who may ask, and how much: the Host header, a token, and the size of a body."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass
from html import escape

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jointfit.serve.requests import MOST_BYTES

_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "cache-control": "no-store",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_OF_A_PROXY = re.compile(r"forwarded|via|x-forwarded-.*|x-real-ip|x-original-.*|cf-connecting-ip")
_OVER_TLS = re.compile(r'^https|proto="?https', re.IGNORECASE)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def host_name(authority: str) -> str:
    """Of `name`, `name:8443` or `https://name:8443/path`."""
    host = authority.casefold().split("://")[-1].split("/")[0]
    return host if _address(host) else host.rsplit(":", 1)[0]


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


def refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse({"detail": [{"loc": [], "msg": message, "type": "refused"}]}, status)


def _refusal_for(request: Request, status: int, message: str) -> Response:
    """A person who has followed a link gets a page."""
    if "text/html" not in request.headers.get("accept", ""):
        return refusal(status, message)
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><title>Risk calculator</title>'
    return HTMLResponse(f"{head}<h1>Risk calculator</h1><p>{escape(message)}</p>", status)


def _came_through_a_proxy(request: Request) -> bool:
    """A proxy on this machine connects from loopback, and may send a loopback Host too. Most add a
    header of their own. nginx by default adds none, but speaks HTTP/1.0, which no browser does.
    And a browser says itself at which address it sees the page."""
    headers = request.headers
    seen_at = headers.get("origin") or headers.get("referer", "")
    is_from_the_page = headers.get("sec-fetch-site", "same-origin") == "same-origin"
    is_elsewhere = "://" in seen_at and not is_loopback(host_name(seen_at))
    return (
        any(map(_OF_A_PROXY.fullmatch, headers))
        or request.scope["http_version"] == "1.0"
        or (is_from_the_page and is_elsewhere)
    )


def _is_over_tls(request: Request) -> bool:
    said = (request.headers.get(name, "") for name in ("x-forwarded-proto", "forwarded"))
    return request.url.scheme == "https" or any(map(_OVER_TLS.search, said))


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


@dataclass(frozen=True)
class Gate:
    app: ASGIApp
    token: str | None
    hosts: Collection[str]  # besides loopback; and with a token, any numeric address

    def _by_token(self, request: Request, token: str) -> Response | None:
        """The cookie is derived from the token, so that it does not give the token away. So is its
        name, since calculators on different ports of one host share their cookies."""
        name = "jointfit-" + hmac.new(token.encode(), b"name", "sha256").hexdigest()[:12]
        value = hmac.new(token.encode(), b"value", "sha256").hexdigest()
        if _same(request.query_params.get("token", ""), token):
            response = RedirectResponse("./", 303)  # which takes it out of the address bar
            # "Lax" lets a link from another site arrive signed in, and keeps its POSTs out. With
            # no path, the browser takes the one at which it sees the page.
            secure = _is_over_tls(request)
            response.set_cookie(
                name, value, path=None, secure=secure, httponly=True, samesite="lax"
            )
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.casefold() == "bearer" and _same(bearer.strip(), token):
            return None
        if _same(request.cookies.get(name, ""), value):
            return None
        return _refusal_for(
            request,
            401,
            "Open this calculator by the link that you were given, which ends in ?token=... "
            "A program sends the header 'Authorization: Bearer TOKEN'.",
        )

    def _instead(self, request: Request) -> Response | None:
        host = host_name(request.headers.get("host", ""))
        if not (is_loopback(host) or host in self.hosts or (self.token and _address(host))):
            message = "This server does not answer to that Host. See --allow-host."
            return _refusal_for(request, 400, message)
        if self.token:
            if response := self._by_token(request, self.token):
                return response
        elif _came_through_a_proxy(request) or not is_loopback(host):
            message = (
                "A request that comes through a proxy needs a token. Start the calculator again "
                "with JOINTFIT_TOKEN set."
            )
            return _refusal_for(request, 403, message)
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
