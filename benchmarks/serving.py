"""`graft serve` beside transformers with peft, and beside llama.cpp, all through HTTP.

Answers are greedy, with random adapters of rank 16. A speed is all new tokens over the time from
sending the prompts to the last reply. llama.cpp must be on the PATH.
"""

import asyncio
import json
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any
from urllib.request import urlopen

import aiohttp

from benchmarks.common import GRAFT, data, native_dtype, options, random_adapters, report, timed
from benchmarks.untuned import base_model

SHORT, LONG = 15, 700
"""Words in a prompt."""


class Client:
    """Every server gets the same prompts, and none gets one twice: no cache can help."""

    def __init__(self, url: str) -> None:
        self.url, self.words = url, data("tinyshakespeare.txt").read_text().split()

    def prompts(self, label: str, count: int, words: int) -> list[str]:
        starts = random.Random(label).sample(range(len(self.words) - words), count)
        return [" ".join(self.words[start : start + words]) for start in starts]

    def ask(self, models: Sequence[str], prompts: Sequence[str], tokens: int) -> list[Any]:
        async def one(session: aiohttp.ClientSession, model: str, prompt: str) -> Any:
            body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
            async with session.post("/v1/completions", json=body | {"repetition_penalty": 1}) as r:
                return await r.json()

        async def together() -> list[Any]:
            async with aiohttp.ClientSession(self.url, raise_for_status=True) as session:
                return await asyncio.gather(*map(one, [session] * len(models), models, prompts))

        return asyncio.run(together())

    def speed(self, models: Sequence[str], tokens: int, repeats: int = 1) -> float:
        speeds = []
        for repeat in range(repeats):
            prompts = self.prompts(
                f"{len(set(models))} of {len(models)}, {repeat}", len(models), SHORT
            )
            started = time.perf_counter()
            made = sum(
                reply["usage"]["completion_tokens"] for reply in self.ask(models, prompts, tokens)
            )
            speeds.append(made / (time.perf_counter() - started))
        return statistics.median(speeds)

    def first_token_ms(self, model: str, words: int, repeats: int) -> float:
        times = []
        for prompt in self.prompts(f"{words} words", repeats, words):
            started = time.perf_counter()
            self.ask([model], [prompt], 1)
            times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times)

    def health(self) -> Any:
        with suppress(OSError), urlopen(f"{self.url}/health") as reply:
            return json.load(reply)
        return None


@contextmanager
def server(*command: object) -> Iterator[tuple[Client, dict[str, float]]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client, words = Client(f"http://127.0.0.1:{port}"), [str(w).format(port=port) for w in command]
    started = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        try:
            while client.health() is None:
                if process.poll() is not None:
                    sys.exit(f"{words} ended")
                time.sleep(0.1)
            client.ask(["a00"], ["Hello"], 1)
            row = {"first answer, s": time.perf_counter() - started}
            while client.health().get("compiled") is False:
                if time.perf_counter() - started > 600:
                    sys.exit("the server has not compiled in ten minutes")
                time.sleep(0.5)
            yield client, row
        finally:
            process.terminate()


def measure(client: Client, names: Sequence[str]) -> dict[str, float]:
    client.ask(names[:3], ["Warm", "Up", "Now"], 4)
    row = {
        "1 stream": client.speed(names[:1], 64, repeats=3),
        "12 streams": client.speed([*names[:3]] * 4, 64),
        "first token, ms": client.first_token_ms(names[0], SHORT, 5),
        "150 words, ms": client.first_token_ms(names[0], 150, 3),
        f"{LONG} words, ms": client.first_token_ms(names[0], LONG, 2),
    }
    print(row, flush=True)
    return row


@contextmanager
def swapping(adapters: Path) -> Iterator[None]:
    """Adapters in use are written again, and others come and go."""
    done = Event()

    def swap() -> None:
        while not done.is_set():
            shutil.copytree(adapters / "a05", adapters / "passing")
            (adapters / "a01" / "adapter_model.safetensors").touch()
            done.wait(1.2)
            shutil.rmtree(adapters / "passing")

    (thread := Thread(target=swap)).start()
    yield
    done.set()
    thread.join()


def texts(replies: Sequence[Any]) -> list[str]:
    return [reply["choices"][0]["text"] for reply in replies]


def main(folder: Path, untuned: bool) -> None:
    base = base_model(folder, untuned)
    adapters, dtype, rows = folder / "adapters", native_dtype(), {}
    names = random_adapters(base, adapters, 32)
    for name in names[:3]:  # the peer starts with only those that it is asked for
        shutil.copytree(adapters / name, folder / "three" / name)
    ours, mixed = [GRAFT, "serve", base, "--no-page", "--port={port}"], names[:3] * 3
    peft = [sys.executable, "-m", "benchmarks.peers.peft_server", base, folder / "three"]
    with server(*peft, "{port}", dtype) as (client, row):
        rows["transformers + peft"] = row | measure(client, names)
        prompts = client.prompts("alike", len(mixed), SHORT)
        alone = [texts(client.ask([m], [p], 24))[0] for m, p in zip(mixed, prompts, strict=True)]
    with server(*ours, "--adapters", adapters, "--dtype", dtype) as (client, row):
        rows["Graft"] = row | measure(client, names)
        client.ask(names, ["Load"] * 32, 1)
        rows["Graft"] |= {
            "32 on one": client.speed(names[:1] * 32, 48),
            "32 on 32": client.speed(names, 48),
        }
        with swapping(adapters):
            same = sum(map(str.__eq__, texts(client.ask(mixed, prompts, 24)), alone))
        rows["Graft"]["as peft alone"] = f"{same} of {len(alone)}"
    if untuned:  # whose weights have 32 bits, which the default rounds
        with server(*ours, "--adapters", folder / "three") as (client, row):
            rows["Graft, dtype auto"] = row | measure(client, names)
    with server(*ours, "--adapters", folder / "three", "--int8") as (client, row):
        rows["Graft, int8"] = row | measure(client, names)
        rows["Graft, int8, no adapter"] = measure(client, ["base"] * 3)
    if shutil.which("llama-server"):
        timed(GRAFT, "export", base, "--format=gguf", "--dtype=float16", "--out", folder / "f16")
        quantize = ["llama-quantize", folder / "f16", folder / "q8", "Q8_0"]
        subprocess.run(quantize, check=True, capture_output=True)
        llama = ["llama-server", "-m", folder / "q8", "-np", 12, "-c", 24576, "--log-disable"]
        with server(*llama, "--port", "{port}") as (client, row):
            rows["llama.cpp Q8_0, no adapter"] = row | measure(client, names)
    peer = dict(rows["transformers + peft"])
    for row in rows.values():
        row |= {f"{name} / peft": row[name] / peer[name] for name in ("1 stream", "12 streams")}
    report("serving", [{"server": name} | row for name, row in rows.items()], untuned)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options(__doc__).parse_args().untuned)
