"""llama.cpp's server on loopback, as the reference for GGUF exports.

Its command-line programs print from a thread that they do not wait for when they exit, so the end
of their output can be lost or come twice.
"""

import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.helpers import free_port

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama.cpp is not on the PATH"
)
EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]


@contextmanager
def llama_server(path, *options):
    """Yields a function that posts its keywords to a route, and returns the reply."""
    port, log = free_port(), path.with_suffix(".log")
    command = ["llama-server", "-m", path, "--port", port, "-c", 256, "-np", 1, "-t", 1, *EXACT]
    with (
        log.open("w") as file,
        subprocess.Popen(map(str, [*command, *options]), stdout=file, stderr=file) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            while not _is_ready(client):
                assert server.poll() is None, log.read_text(errors="replace")
                time.sleep(0.02)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def continuation(post, prompt, count):
    return post("/completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True)
