"""Many clients at once, with adapters changing under them and some of them leaving."""

import asyncio
import json
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from adapters.answering.assistant import Assistant
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.model.store import open_model
from serve import worker as worker_module
from serve.hot_swap import AdapterWatcher
from serve.worker import GenerationError, QueueFullError, Worker
from tests.helpers import ASCII, execute, greedy_without_cache
from tests.serving import peft_adapter, serving, wait_until

# The warning is of the client's /v1/completions.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.fixture(scope="module")
def served(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("served")
    models = {
        "small": peft_adapter(base, folder / "small", 1, rank=2),
        "dora": peft_adapter(base, folder / "dora", 2, rank=7, use_dora=True),
        "base": open_model(base).load(),
    }
    with serving(base, "--adapters", folder, "--no-page", "--dtype=float32") as server:
        yield server, folder, models


def test_greedy_answers_under_load_and_swaps_are_those_of_peft_alone(tmp_path, served, base):
    server, folder, models = served
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    prompts = [f"A prompt that all begin with, number {n * 997}" for n in range(4)]

    def answers(model):
        found = (greedy_without_cache(model, ASCII.encode(prompt), 12) for prompt in prompts)
        return [ASCII.decode([token for token in ids if token != ASCII.end_id]) for ids in found]

    def ask(name, number):
        body = {"model": name, "prompt": prompts[number], "max_tokens": 12, "temperature": 0}
        return (
            client.completions.create(**body, extra_body={"repetition_penalty": 1}).choices[0].text
        )

    expected = {name: answers(model) for name, model in models.items()}
    versions = [answers(peft_adapter(base, tmp_path / str(n), 3 + n, rank=3 + n)) for n in range(3)]
    asked, checked = list(models), []

    def keep_asking(seed):
        chance = random.Random(seed)
        while asked:
            name, number = chance.choice([*asked] or ["base"]), chance.randrange(len(prompts))
            allowed = [expected[name]] if name in expected else versions
            checked.append(ask(name, number) in [texts[number] for texts in allowed])

    with ThreadPoolExecutor(8) as clients:
        running = [clients.submit(keep_asking, seed) for seed in range(8)]
        try:
            for number, texts in enumerate(versions):
                shutil.copytree(tmp_path / str(number), folder / "hot", dirs_exist_ok=True)
                wait_until(lambda: "hot" in [model.id for model in client.models.list()])
                asked.append("hot")
                wait_until(lambda texts=texts: ask("hot", 0) == texts[0])
        finally:
            asked.clear()
        for one in running:
            one.result()
    assert len(checked) > 30
    assert all(checked)
    assert len({tuple(texts) for texts in (*expected.values(), *versions)}) == 6


async def one_request(address, chance):
    """Returns the status, or None after hanging up."""
    kind, name = chance.random(), chance.choice(["small", "dora", "base", "auto"])
    text = "".join(chance.choices("abc ", k=chance.randrange(1, 60))) + "?"
    fields = {"model": name, "messages": [{"role": "user", "content": text}], "max_tokens": 4}
    fields |= {"stream": chance.random() < 0.5} | ({"max_tokens": 4000} if kind < 0.1 else {})
    body = json.dumps(fields).encode()
    if 0.1 <= kind < 0.2:
        broken = fields | {
            chance.choice(list(fields)): chance.choice([[[]], {"a": 1}, "\ud800", -1e9])
        }
        body = chance.choice([body[:-5], b"\xff\xfe", b"[" * 5000, json.dumps(broken).encode()])
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    with closing(writer):
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        )
        message = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        writer.write(message[:-9] if kind < 0.02 else message)
        if kind < 0.1:
            return await asyncio.sleep(chance.random() / 5)
        return int((await reader.read()).split()[1])


def test_two_thousand_requests_leave_no_error_no_stuck_slot_and_flat_memory(served):
    server, memory, statuses = served[0], [], []

    async def client(seed, count):
        chance = random.Random(seed)
        for _ in range(count):
            statuses.append(await one_request(urlsplit(server.url), chance))

    async def crowd(first_seed):
        await asyncio.gather(*(client(first_seed + number, 16) for number in range(64)))

    for half in range(2):
        asyncio.run(crowd(64 * half))
        wait_until(lambda: server.metric(("graft_requests_running", "graft_requests_waiting")) == 0)
        memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
    assert (len(statuses), set(statuses)) == (2048, {200, 400, None})
    assert server.metric('graft_requests_total{adapter="base",reason="cancelled"}') > 0
    assert memory[1] - memory[0] < 10


def test_a_full_queue_refuses_leaving_frees_the_slot_and_a_failed_step_ends_no_server(
    monkeypatch, base
):
    async def finish(answer):
        return [answer.generation.finish_reason async for _ in answer.updates()][-1]

    async def story(worker):
        endless = Request([5], Sampling(4000), slide=True, run_to_length=True)
        with worker.start("base", endless) as first:
            await anext(first.updates())
            second = worker.start("base", Request([5], Sampling(3, 0)))
            with pytest.raises(QueueFullError):
                worker.start("base", endless)
        made = len(first.generation.tokens)
        assert (await finish(second), first.generation.finish_reason) == ("length", "cancelled")
        assert len(first.generation.tokens) <= made + 1
        for _ in range(4):
            assert worker.is_healthy
            with pytest.raises(GenerationError):
                await finish(worker.start("base", Request([10**6])))
        assert not worker.is_healthy
        assert await finish(worker.start("base", Request([5], Sampling(3, 0)))) == "length"
        wait_until(lambda: worker.is_healthy)

    monkeypatch.setattr(worker_module, "MAX_WAITING", 1)
    engine = Assistant(base).engine
    engine.slots = 1
    with closing(Worker(engine)) as worker:
        asyncio.run(story(worker))


def test_broken_adapters_are_reported_and_requests_under_way_keep_the_old_one(tmp_path, base):
    model = peft_adapter(base, tmp_path / "v1.0", 0)
    for name in ("train", "broken", "base"):
        shutil.copytree(tmp_path / "v1.0", tmp_path / name)
    (tmp_path / "broken" / "adapter_model.safetensors").write_bytes(b"half a file")
    assistant, reports = Assistant(base, "float32"), []
    with closing(AdapterWatcher(assistant, tmp_path, None, reports.append)) as watcher:
        assert watcher.catalog.names == ["auto", "train", "v1.0", "base"]
        assert ["reserved" in reports[0], "damaged" in reports[1]] == [True, True]
        old = watcher.catalog.models["v1.0"].adapter
        generation = assistant.engine.submit(Request([5, 6], Sampling(20, 0), old))
        assistant.engine.step()
        peft_adapter(base, tmp_path / "v1.0", 1)
        (tmp_path / "train" / "adapter_config.json").write_text("{")
        wait_until(lambda: watcher.catalog.models["v1.0"].adapter is not old and len(reports) == 3)
        assert "train" in watcher.catalog.names
        shutil.rmtree(tmp_path / "v1.0")
        wait_until(lambda: "v1.0" not in watcher.catalog.names)
    assistant.engine.complete([])
    assert generation.tokens == greedy_without_cache(model, [5, 6], 20)


@pytest.mark.skipif("libgomp" not in Path("/proc/self/maps").read_text(), reason="needs GNU OpenMP")
def test_a_thread_gives_its_workers_back_and_can_compute_again():
    script = """
import psutil, torch
from gpt.device.hardware import release_threads
from tests.serving import wait_until
torch.set_num_threads(3)
torch.ones(10**6).sum()
before = psutil.Process().num_threads()
release_threads()
wait_until(lambda: psutil.Process().num_threads() == before - 2, 10)
print(torch.ones(10**6).sum().item())
"""
    assert execute(sys.executable, "-c", script).stdout == "1000000.0\n"
