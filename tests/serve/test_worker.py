import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from adapters.assistant import Assistant
from gpt.errors import GraftError
from gpt.generate.engine import Request
from gpt.generate.sampling import Sampling
from serve.server import load_adapters
from serve.worker import Worker


@pytest.fixture
def assistant(demo):
    assistant = Assistant(demo[0] / "base", "float32")
    load_adapters(assistant, demo[0] / "adapters", pytest.fail)
    return assistant


def test_concurrent_requests_get_what_they_would_alone(assistant):
    text, greedy = "Ada: Hello. I want tea.\nWhich drink?", Sampling(20, temperature=0)
    requests = [
        assistant.request(voice, voice.parse(text), greedy) for voice in assistant.voices.values()
    ]
    alone = [assistant.engine.complete([request])[0].text for request in requests]
    assert len(set(alone)) == 4
    with closing(Worker(assistant.engine)) as worker, ThreadPoolExecutor(24) as visitors:
        assert (
            list(visitors.map(lambda request: [*worker.stream(request)][-1].text, requests * 10))
            == alone * 10
        )


def test_a_reader_that_leaves_frees_its_slot_and_a_failed_step_ends_no_server(assistant):
    with closing(Worker(assistant.engine)) as worker:
        with closing(
            worker.stream(Request([5], Sampling(10**6), slide=True, run_to_length=True))
        ) as stream:
            abandoned = next(stream)
        assert [*worker.stream(Request([5], Sampling(3, 0)))][-1].finish_reason == "length"
        assert abandoned.finish_reason == "cancelled"
        with pytest.raises(GraftError, match="could not answer"):
            [*worker.stream(Request([10**6]))]
        assert [*worker.stream(Request([5], Sampling(3, 0)))][-1].finish_reason == "length"


def test_a_broken_adapter_is_reported_and_the_rest_are_served(tmp_path, demo):
    for name in ("v1.0", "train", "broken", "base"):
        shutil.copytree(demo[0] / "adapters" / "qa" / "result", tmp_path / name)
    (tmp_path / "broken" / "adapter_model.safetensors").write_bytes(b"half a file")
    assistant, reports = Assistant(demo[0] / "base"), []
    load_adapters(assistant, tmp_path, reports.append)
    assert list(assistant.voices) == ["base", "train", "v1.0"]
    assert ["reserved" in reports[0], "damaged" in reports[1]] == [True, True]
