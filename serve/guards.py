"""Checks that every request passes before the page or the API sees it."""

import secrets
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_BODY_BYTES = 8 * 2**20
# Gradio's other routes read, write or fetch files, and the page has no use for them.
GRADIO_ROUTES = ("queue", "run", "heartbeat", "cancel", "reset", "info", "app_id", "startup-events")


def error_body(status: int, message: str, code: str | None = None) -> dict[str, object]:
    """OpenAI's form."""
    kind = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    kind_name = kind.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind_name, "param": None, "code": code}}


def refusal(status: int, message: str, code: str | None = None) -> JSONResponse:
    hints = {401: {"WWW-Authenticate": 'Basic realm="Graft"'}, 429: {"Retry-After": "1"}}
    return JSONResponse(error_body(status, message, code), status, hints.get(status))


@dataclass(frozen=True)
class Guards:
    app: ASGIApp
    key: str | None
    host: str | None
    """If given, answer to no other name: a web page could point its own at loopback."""

    def _has_key(self, request: HTTPConnection) -> bool:
        """Programs send it as a bearer token, and browsers as the password of any user."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        offered = given.encode("latin-1")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                offered = b64decode(offered).partition(b":")[2]
        return secrets.compare_digest(offered, (self.key or "").encode())

    def _objection(self, request: HTTPConnection) -> JSONResponse | None:
        headers, path = request.headers, request.scope["path"]
        name = headers.get("host", "").lower()
        bare = name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0]
        if self.host and bare not in (self.host.lower(), "localhost", "127.0.0.1", "::1"):
            return refusal(403, "without a key, this server answers to its loopback address only")
        if self.key and path != "/health" and not self._has_key(request):
            return refusal(401, "this server needs its key", "invalid_api_key")
        origin = headers.get("origin")
        if origin and origin.partition("://")[2] not in (name, headers.get("x-forwarded-host")):
            return refusal(403, "this server takes no requests from other sites' pages")
        if path.startswith("/gradio_api/") and path.split("/")[2] not in GRADIO_ROUTES:
            return refusal(403, "this server handles no files")
        if "transfer-encoding" in headers:
            return refusal(411, "a body needs a Content-Length")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return refusal(413, f"a body may have {MAX_BODY_BYTES:,} bytes at most")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = None if scope["type"] == "lifespan" else self._objection(HTTPConnection(scope))
        await (objection or self.app)(scope, receive, send)
