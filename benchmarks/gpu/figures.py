"""The speeds and sizes that Graft is held to on a GPU."""

import json
from functools import partial
from typing import Any

import numpy as np
import torch

from adapters.answering.assistant import Assistant
from adapters.config import SftConfig
from adapters.publish.export import export
from adapters.tuning.sft import fine_tune, fine_tuning_job, open_tuning
from benchmarks import pretraining
from benchmarks.common import native_dtype, random_adapters
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.checks import Results
from benchmarks.peers.attention import least_seconds, seconds
from gpt.device.hardware import GIB, default_device
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.recipes import load_config
from gpt.storage.run_folder import read_metrics
from launch.planning import plan_recipe

CAP_GIB = 11


def speed(bench: Bench) -> Results:
    yield from pretraining.speed(bench.folder, bench.random_tokens(), bench.small)


def time_to_loss(bench: Bench) -> Results:
    if not (bench.wikipedia or bench.small):
        yield {"run": "time to a loss", "skipped": "give --wikipedia, a folder from graft prepare"}
        return
    tokens = [f"data.path={bench.wikipedia}"] if bench.wikipedia else bench.random_tokens()
    yield from pretraining.time_to_loss(bench.folder, tokens, bench.small)


def characters(bench: Bench) -> Results:
    if not bench.shakespeare:
        yield {"run": "characters", "skipped": "give --shakespeare"}
        return
    yield from pretraining.characters(bench.folder, bench.shakespeare, bench.small)


def capped(bench: Bench) -> Results:
    """The 3080 Ti recipes, at the micro-batch planned for that card, under a cap on this one."""
    if bench.on_gpu:
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1, CAP_GIB * GIB / total))
    for recipe in ("3080ti-164m", "3080ti-500m"):
        keys = [*pretraining.sizes(pretraining.SMALL), "train.batch_tokens=256"] * bench.small
        plan = plan_recipe(recipe, keys, "3080ti", 1)
        micro_tokens = plan.batch_tokens // plan.accumulation
        keys += [
            *bench.random_tokens(),
            f"train.micro_batch={plan.micro_batch}",
            "train.max_steps=2",
        ]
        context = 64 if bench.small else 2048
        keys += [
            f"train.batch_tokens={3 * plan.micro_batch * context}",
            f"train.eval_tokens={micro_tokens}",
        ]
        peak = pretraining.ours(recipe, bench.folder / recipe, *keys)[-1]["memory_gib"]
        peak = torch.cuda.max_memory_allocated() / GIB if bench.on_gpu else peak
        yield {"run": f"{recipe}, capped", "peak GiB": peak, "planned GiB": plan.peak_bytes / GIB}


def _peer_with_adapters(bench: Bench, count: int) -> tuple[Any, list[str]]:
    from benchmarks.peers.peft_server import load_with_adapters

    stock, folder = bench.folder / "stock", bench.folder / f"adapters-{count}"
    if not stock.exists():
        export(str(bench.random_base()), None, "hf", stock, "float32", merge=True)
    names = random_adapters(bench.random_base(), folder, count)
    return load_with_adapters(str(stock), folder, native_dtype()), names


def fine_tuning(bench: Bench) -> Results:
    """Random questions, five to a passage, and random instructions. Both take the same steps."""
    chance, scale = np.random.default_rng(0), 0.1 if bench.small else 1

    def text(usual: int) -> str:
        return "".join(
            map(chr, chance.integers(97, 123, 1 + int(scale * usual * chance.gamma(4, 0.25))))
        )

    passages = [text(160) for _ in range(int(500 * scale))]
    tasks = {
        "qa": [{"context": p, "question": text(12), "answer": text(4)} for p in passages * 5],
        "instruction": [{"instruction": text(25), "output": text(100)} for _ in passages * 5],
    }
    peer, _ = _peer_with_adapters(bench, 1)
    trained = [p.requires_grad_() for name, p in peer.train().named_parameters() if "lora_" in name]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)

    def peer_step(rows: Any) -> None:
        for start in range(0, len(rows), 32):
            part = rows[start : start + 32]
            ids = [torch.tensor(row.tokens.tolist()) for row in part]
            labels = [
                i.where(torch.tensor(row.trained), -100) for i, row in zip(ids, part, strict=True)
            ]
            inputs, wanted = (
                torch.nn.utils.rnn.pad_sequence(x, True, pad).to(default_device())
                for x, pad in ((ids, 0), (labels, -100))
            )
            peer(input_ids=inputs, labels=wanted, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for task, records in tasks.items():
        (path := bench.folder / f"{task}.json").write_text(json.dumps(records))
        keys = [
            f"data.path={path}",
            f"model.base={bench.random_base()}",
            f"run.dir={bench.folder / task}",
        ]
        keys += ["train.max_steps=12", f"train.batch_tokens={512 if bench.small else 16_384}"]
        config = load_config(SftConfig, f"lora-{task}", [*keys, "train.sample_tokens=0"])
        fine_tune(config)
        row, feed = (
            pretraining.summary(f"LoRA, {task}", read_metrics(config.run.dir)),
            fine_tuning_job(open_tuning(config)).feed,
        )
        steps = [sorted(feed.rows(step), key=lambda row: row.length) for step in range(12)]
        theirs = least_seconds(lambda steps=steps: [peer_step(rows) for rows in steps[1:]])
        yield {"run": row["run"], "tokens/s": row["tokens/s"], "speed-up": theirs / row["seconds"]}


def serving(bench: Bench) -> Results:
    """The engine itself, since such a machine may have no web server installed."""
    from benchmarks.peers.peft_server import generate

    (peer, names), tokens = _peer_with_adapters(bench, 16), 8 if bench.small else 128
    assistant = Assistant(bench.random_base())
    adapters = {n: assistant.load_adapter(bench.folder / "adapters-16" / n).adapter for n in names}
    assistant.engine.slots = 64
    assistant.engine.cache.reserve(64, 256)
    compiling = seconds(assistant.engine.decode.compile)
    for streams in (1, 64):
        asked, ids = (names * 4)[:streams], torch.randint(200, (streams, 24))
        inputs = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        for warm_up in (ids.flip(1), ids):  # other prompts, or their prefixes would be reused
            requests = [
                Request(prompt, Sampling(tokens, 0), adapters[name], run_to_length=True)
                for prompt, name in zip(warm_up.tolist(), asked, strict=True)
            ]
            ours = seconds(partial(assistant.engine.complete, requests))
        theirs = least_seconds(
            partial(generate, peer, asked, input_ids=ids.to(peer.device), **inputs)
        )
        speed = {"tokens/s": streams * tokens / ours, "speed-up": theirs / ours}
        yield {"run": f"serving, {streams} streams", **speed, "compiling, s": compiling}
