"""Starting the server: one port for the page, the API and the metrics."""

import logging
import math
import os
import socket
import sys
import webbrowser
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from adapters.answering.assistant import Assistant
from gpt.device.hardware import release_threads
from gpt.errors import GraftError
from gpt.generate.engine import Engine
from serve.api.routes import api_routes
from serve.guards import Guards
from serve.hot_swap import AdapterWatcher
from serve.warmup import compiling
from serve.worker import Worker

KEY_VARIABLE = "GRAFT_KEY"
SWITCH_SECONDS = 0.0005
"""The engine lets go of Python's lock at every operation, and must soon have it back."""


@dataclass(frozen=True)
class Settings:
    model: str
    adapters: Path | None = None
    index: Path | None = None
    host: str = "127.0.0.1"
    port: int = 7860
    dtype: str = "auto"
    int8: bool = False
    quantize: str | None = None
    slots: int = 32
    context: int = 4096
    compile: bool | None = None
    """By default, unless the model is tiny."""
    page: bool = True
    note: str = ""
    browse: bool = False
    is_guarded_outside: bool = False
    """For a Space, where the hub decides who may come in."""


def _listen(settings: Settings, key: str | None) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (key or settings.is_guarded_outside or ip_address(address[0]).is_loopback):
            raise GraftError(
                f"other machines can reach {host}: set a password in {KEY_VARIABLE}, "
                "or leave out --host"
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise GraftError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
    return listener


def _size_cache(engine: Engine, settings: Settings) -> None:
    """As many of the slots as fit at full length, so that no load can run out of memory later."""
    engine.context, engine.slots = min(engine.context, settings.context), settings.slots
    while (
        engine.slots > 1
        and engine.cache.bytes_for(engine.slots, engine.context) > engine.cache_budget
    ):
        engine.slots //= 2
    engine.cache.reserve(engine.slots, engine.context)
    engine.cache_budget = math.inf  # it has all that it will ever need


def serve(settings: Settings) -> None:
    """Serve until interrupted. Port 0 takes any free one."""
    key, say = os.environ.get(KEY_VARIABLE) or None, partial(print, flush=True)
    with _listen(settings, key) as listener, ExitStack() as cleanup:
        assistant = Assistant(
            settings.model, settings.dtype, settings.int8, quantize=settings.quantize
        )
        engine = assistant.engine
        sys.setswitchinterval(SWITCH_SECONDS)
        _size_cache(engine, settings)
        watcher = AdapterWatcher(assistant, settings.adapters, settings.index, say)
        cleanup.callback(watcher.close)
        release_threads()  # the engine's thread starts its own
        worker = cleanup.enter_context(closing(Worker(engine)))
        if settings.compile is False:
            engine.fall_back()
        elif (
            settings.compile or engine.decode.is_worth_compiling
        ) and not engine.decode.is_compiled:
            cleanup.enter_context(compiling(assistant, worker))
        app = FastAPI(routes=api_routes(watcher, worker), openapi_url=None)
        is_open = key or settings.is_guarded_outside
        app.add_middleware(Guards, key=key, host=None if is_open else settings.host)
        if settings.page:
            from serve.page.layout import mount_page

            mount_page(app, watcher, worker, settings.note)
        shown = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{shown}:{listener.getsockname()[1]}"
        say(f"up to {engine.slots} answers at once, in {engine.context:,} tokens of context each")
        say(f"serving {', '.join(watcher.catalog.names)} at {url}")
        # Without a desktop, this would start a text browser in the terminal.
        if settings.browse and (sys.platform == "darwin" or os.environ.get("DISPLAY")):
            webbrowser.open(url)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
        server = uvicorn.Server(config)
        # An open page never closes its stream, and cutting it off at the end is no error.
        logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
        server.run([listener])
