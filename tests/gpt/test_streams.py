"""The real `datasets` and hub client, against a stand-in for the hub that has bad spells."""

import io
import time

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from gpt.data.sources import streams
from gpt.data.sources.parts import find_parts
from gpt.errors import GraftError
from tests.stand_in_hub import DatasetHandler, serving_datasets

ROWS = [{"text": f"Row {n} " + "x" * 40} for n in range(20_000)]


class Moody(DatasetHandler):
    def do_GET(self):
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


@pytest.fixture
def hub(monkeypatch, tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    repos = {
        "owner/name": {"train.parquet": file.getvalue()},
        "owner/lines": {"train.csv": table.to_pandas().to_csv(index=False).encode()},
    }
    with serving_datasets(monkeypatch, tmp_path, repos, Moody) as server:
        server.trouble, server.waited = lambda request: None, []
        monkeypatch.setattr(fsspec.spec.AbstractBufferedFile, "DEFAULT_BLOCK_SIZE", 2**14)
        monkeypatch.setattr(time, "sleep", server.waited.append)
        yield server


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
