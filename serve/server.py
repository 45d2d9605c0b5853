"""The HTTP server around the page."""

import logging
import os
import secrets
import socket
import sys
import webbrowser
from collections.abc import Callable
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path

import gradio
import uvicorn
from fastapi import FastAPI

from adapters.assistant import BASE, Assistant
from adapters.store import adapter_folders
from gpt.errors import GraftError
from serve.guards import Guards
from serve.page import CSS, THEME, Page
from serve.worker import Worker

KEY_VARIABLE = "GRAFT_KEY"


def load_adapters(assistant: Assistant, parent: Path, notify: Callable[[str], None]) -> None:
    """Give each adapter in `parent` its folder's name. A broken one is reported and left out."""
    folders = adapter_folders(parent)
    if not folders:
        notify(f"{parent} holds no adapters")
    for folder in folders:
        name = folder.name or folder.resolve().name
        try:
            if name in (BASE, "auto"):
                raise GraftError("that name is reserved; rename its folder")
            assistant.voices[name] = assistant.load_voice(folder)
        except (GraftError, OSError) as error:
            notify(f"left out the adapter {name}: {error}")


def _listen(host: str, port: int, key: str | None) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (key or ip_address(address[0]).is_loopback):
            raise GraftError(
                f"other machines can reach {host}: set a password in {KEY_VARIABLE}, "
                "or leave out --host"
            )
        return socket.create_server(address, family=family)
    except OSError as error:
        raise GraftError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _build_app(page: Page, note: str, host: str, key: str | None) -> FastAPI:
    def is_key(_: str, password: str) -> bool:
        return secrets.compare_digest(password.encode(), (key or "").encode())

    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    app = FastAPI(openapi_url=None)
    app.add_api_route("/health", lambda: {"status": "ok"})
    app.add_middleware(Guards, host=None if key else host)
    return gradio.mount_gradio_app(
        app,
        page.build(note),
        "/",
        auth=is_key if key else None,
        auth_message="Any user name will do; the password is the server's key.",
        theme=THEME,
        css=CSS,
        footer_links=[],
        show_error=False,
        max_file_size=1,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )


def serve(
    model: str,
    adapters: Path | None,
    host: str,
    port: int,
    dtype: str = "auto",
    *,
    note: str = "One base model; pick the adapter that answers.",
    browse: bool = False,
) -> None:
    """Serve until interrupted. Port 0 takes any free one."""
    key = os.environ.get(KEY_VARIABLE)
    with _listen(host, port, key) as listener:
        assistant = Assistant(model, dtype)
        if adapters:
            load_adapters(assistant, adapters, lambda line: print(line, flush=True))
        with closing(Worker(assistant.engine)) as worker:
            app = _build_app(Page(assistant, worker), note, host, key)
            shown = f"[{host}]" if ":" in host else host
            url = f"http://{shown}:{listener.getsockname()[1]}"
            print(f"serving {', '.join(assistant.voices)} at {url}", flush=True)
            # Without a desktop, this would start a text browser in the terminal.
            if browse and (sys.platform == "darwin" or os.environ.get("DISPLAY")):
                webbrowser.open(url)
            config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
            server = uvicorn.Server(config)
            # An open page never closes its stream, and cutting it off at the end is no error.
            logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
            server.run([listener])
