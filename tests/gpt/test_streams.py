"""The real `datasets` and hub client, against a stand-in for the hub that has bad spells."""

import io
import re
import socket
import time
from http.server import ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import datasets
import fsspec
import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest

from gpt.data.sources import streams
from gpt.data.sources.parts import find_parts
from gpt.errors import GraftError
from tests.stand_in_hub import Handler

ROWS = [{"text": f"Row {n} " + "x" * 40} for n in range(20_000)]


class Moody(Handler):
    def do_GET(self):
        self.path = self.path.replace(
            "/datasets/owner", "/models/owner", self.path.startswith("/api")
        )
        self.path = self.path.removeprefix("/datasets")
        status = self.server.trouble(self)
        if status == "hang up":
            return None
        if status:
            self.send_response(status)
            self.send_header("X-Error-Code", "GatedRepo" if status in (401, 403) else "")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        return super().do_GET()

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply([])

    def reply(self, content, status=200):
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content, status = content[int(wanted[1]) : int(wanted[2]) + 1], 206
        super().reply(content, status)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    def connect(address, *arguments, real=socket.create_connection, **keys):
        assert address == server.server_address
        return real(address, *arguments, **keys)

    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    with ThreadingHTTPServer(("127.0.0.1", 0), Moody) as server:
        server.repos = {
            name: SimpleNamespace(private=False, files={"README.md": b""} | data)
            for name, data in {
                "owner/name": {"train.parquet": file.getvalue()},
                "owner/lines": {"train.csv": table.to_pandas().to_csv(index=False).encode()},
            }.items()
        }
        server.trouble, server.waited, server.history = lambda request: None, [], {}
        url = f"http://127.0.0.1:{server.server_port}"
        real = huggingface_hub.constants.ENDPOINT
        for module in (datasets.config, huggingface_hub.constants):  # each has several copies
            for name, value in list(vars(module).items()):
                if isinstance(value, str) and value.startswith(real):
                    monkeypatch.setattr(module, name, value.replace(real, url))
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(fsspec.spec.AbstractBufferedFile, "DEFAULT_BLOCK_SIZE", 2**14)
        monkeypatch.setattr(socket, "create_connection", connect)
        monkeypatch.setattr(time, "sleep", server.waited.append)
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("trouble", [503, 429, "hang up"])
@pytest.mark.parametrize(("name", "before"), [("name", 0), ("lines", 50)])  # Parquet is read ahead
def test_a_stream_outlasts_an_hour_of_trouble_and_gives_each_row_once(hub, trouble, name, before):
    (shard,) = find_parts(f"hf:owner/{name}")
    rows = shard.rows()
    first = [next(rows) for _ in range(before)]
    hub.trouble = lambda request: trouble if sum(hub.waited) < 3600 else None
    assert first + list(rows) == ROWS
    assert sum(hub.waited) >= 3600


@pytest.mark.parametrize(("status", "seconds"), [(500, streams.PATIENCE_SECONDS), (404, 0)])
def test_a_stream_gives_up_in_the_end_and_at_once_if_waiting_is_no_use(hub, status, seconds):
    (shard,) = find_parts("hf:owner/name")
    hub.trouble = lambda request: status
    with pytest.raises(GraftError, match="streaming hf:owner/name shard 0 failed"):
        list(shard.rows())
    assert seconds <= sum(hub.waited) <= 2 * seconds


@pytest.mark.parametrize("guarded", ["README.md", "train.parquet"])
@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_data_set_gets_a_hint_to_log_in(hub, guarded, status):
    hub.trouble = lambda request: request.path.endswith(guarded) and status
    with pytest.raises(GraftError, match="hf auth login"):
        list(find_parts("hf:owner/name")[0].rows())
    assert not hub.waited
