"""Checks that every request passes before the page sees it."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_BODY_BYTES = 8 * 2**20
# The page has no use for these, and they read, write or fetch files.
FILE_ROUTES = tuple(f"/gradio_api/{route}" for route in ("upload", "file", "proxy"))


class Guards:
    def __init__(self, app: ASGIApp, host: str | None) -> None:
        """With a `host`, answer to no other name: a web page could point its own at loopback."""
        self.app = app
        self.hosts = host and {host.lower(), "localhost", "127.0.0.1", "::1"}

    def _refusal(self, request: Request) -> tuple[str, int] | None:
        if self.hosts and request.url.hostname not in self.hosts:
            return "without a key, this server answers to its loopback address only", 403
        if request.scope["path"].startswith(FILE_ROUTES):
            return "this server handles no files", 403
        if "transfer-encoding" in request.headers:
            return "a body needs a Content-Length", 411
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return f"a body may have {MAX_BODY_BYTES:,} bytes at most", 413
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (PlainTextResponse(*refusal) if refusal else self.app)(scope, receive, send)
