"""Correctness on the device: each way of training and decoding against its plainest form."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from adapters.answering.assistant import Assistant
from adapters.config import SftConfig
from adapters.tuning.sft import fine_tune
from benchmarks.common import random_adapters, timed
from benchmarks.gpu.bench import Bench
from benchmarks.pretraining import ours, start_afresh, summary
from gpt.data.batches import Row, collate
from gpt.device.hardware import default_device, pick_dtype
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.model.store import open_model
from gpt.recipes import load_config
from gpt.storage.run_folder import RESULT, checkpoint_folder, read_metrics
from gpt.train.objectives import NextTokenObjective
from launch.toy_data import toy_records

Results = Iterator[dict[str, Any]]
TINY = shlex.split(
    "model.layers=2 model.width=128 model.context=64 train.batch_tokens=1024 train.micro_batch=2 "
    "train.max_steps=6 train.log_every=1 train.eval_tokens=512 train.checkpoint_every=3 "
    "train.sampled_softmax=false schedule.warmup_steps=2 data.max_tokens=null "
    "train.precision=float32 train.sample_tokens=2"
)
OFFLOAD = ["zero.offload_optimizer=true"]


def verdict(name: str, gap: float, allowed: float) -> dict[str, Any]:
    return {
        "check": name,
        "gap": f"{gap:.1e}",
        "allowed": f"{allowed:.0e}",
        "passed": bool(gap <= allowed),
    }


def curve_gap(first: Any, second: Any) -> float:
    return max(abs(a["loss"] - b["loss"]) for a, b in zip(first, second, strict=True))


def training(bench: Bench) -> Results:
    keys, folder = [*bench.learnable_tokens(), *TINY], bench.folder / "training"
    ways = {f"stage {stage}": ([f"zero.stage={stage}"], 1e-3) for stage in (1, 2, 3)}
    ways["offloaded optimizer"] = ["zero.stage=2", *OFFLOAD], 1e-3
    ways["offloaded weights"] = ["zero.stage=3", *OFFLOAD, "zero.offload_parameters=true"], 1e-3
    ways["compiled"] = ["train.compile=true"], 1e-3
    if bench.on_gpu:
        ways["bf16"] = ["train.precision=bfloat16"], 0.05
        ways["compiled, bf16"] = ["train.precision=bfloat16", "train.compile=true"], 0.05
        # It skips steps while it finds its scale, so its curve is its own.
        rows = ours(
            "h100-124m", folder / "fp16", *keys, "train.precision=float16", "train.max_steps=30"
        )
        yield verdict("fp16: last loss over first", rows[-1]["loss"] / rows[0]["loss"], 0.7)
    plain = ours("h100-124m", folder / "plain", *keys, "zero.stage=0")
    yield verdict("last loss over first", plain[-1]["loss"] / plain[0]["loss"], 0.8)
    for name, (changes, allowed) in ways.items():
        yield verdict(
            name, curve_gap(plain, ours("h100-124m", folder / name, *keys, *changes)), allowed
        )
    for later in (checkpoint_folder(folder / "plain", 6), folder / "plain" / RESULT):
        shutil.rmtree(later)
    resumed = ours("h100-124m", folder / "plain", *keys, "zero.stage=2")
    yield verdict("resumed at another stage", curve_gap(plain, resumed), 1e-3)


def packing(bench: Bench) -> Results:
    device, chance = default_device(), np.random.default_rng(0)
    passages = [chance.integers(200, size=size) for size in (90, 61, 7)]
    texts = [np.append(one, chance.integers(200, size=n)) for one in passages for n in (9, 14, 30)]
    rows = [Row(text.astype(np.uint32), np.arange(len(text)) > len(text) - 8) for text in texts]
    for dtype in {torch.float32, pick_dtype("auto", device)}:
        model, found = open_model(bench.random_base()).load(dtype).to(device), []
        for batches in ([rows], [[row] for row in rows]):
            loss = sum(
                NextTokenObjective().loss(model, collate(batch).to(device)) for batch in batches
            )
            found.append(
                torch.autograd.grad(loss, model.model.layers[0].mlp.up_proj.weight)[0].float()
            )
        gap = float((found[0] - found[1]).norm() / found[1].norm())
        yield verdict(f"packed gradients, {dtype}", gap, 1e-3 if dtype == torch.float32 else 0.1)


def adapters(bench: Bench) -> Results:
    """Variable-length attention, CUDA graphs and compiling, against plain packing in fp32."""
    path = bench.folder / "questions.json"
    path.write_text(json.dumps(toy_records("qa", 300)))
    keys = [f"data.path={path}", f"model.base={bench.random_base()}", "train.max_steps=8"]
    keys += ["train.log_every=1", "train.sample_tokens=0", "train.batch_tokens=1024"]

    def run(*changes: str) -> Any:
        start_afresh()
        where = bench.folder / f"adapter {changes}"
        fine_tune(load_config(SftConfig, "lora-qa", [*keys, f"run.dir={where}", *changes]))
        return read_metrics(where)

    plain = run("train.precision=float32", "train.compile=false")
    ways = {"variable-length": "false", "CUDA graphs": "auto", "compiled": "true"}
    for name, setting in ways.items() if bench.on_gpu else [("default", "auto")]:
        yield verdict(f"LoRA, {name}", curve_gap(plain, run(f"train.compile={setting}")), 0.1)


def decoding(bench: Bench) -> Results:
    """Before compiling, in graphs alone; then with both."""
    folder, chance = bench.folder / "checked-adapters", np.random.default_rng(0)
    names, assistant = (
        random_adapters(bench.random_base(), folder, 3),
        Assistant(bench.random_base(), "float32"),
    )
    adapters = [assistant.load_adapter(name and folder / name).adapter for name in (None, *names)]
    requests = [
        Request(chance.integers(200, size=5 + 23 * n).tolist(), Sampling(6 + n, 0), adapters[n % 4])
        for n in range(7)
    ]
    in_fp32, decode, answers = assistant.engine, assistant.engine.decode, []
    for way in ("eager", "CUDA graphs", "compiled")[:: 1 if bench.on_gpu else 2]:
        decode.graphed = bench.on_gpu and way != "eager"
        if way == "compiled":
            decode.compile()
        answers.append([answer.tokens for answer in assistant.engine.complete(requests)])
        if way != "eager":
            differing = sum(a != b for a, b in zip(answers[0], answers[-1], strict=True))
            yield verdict(f"{way}: answers unlike eager's", differing, 0)
    if bench.on_gpu:  # rounding may change a choice, so here the measure is the loss
        assistant = Assistant(bench.random_base(), "auto")
        scored = [Request(r.prompt, r.sampling, reference=r.prompt[:4]) for r in requests]
        exact, rounded = (engine.complete(scored) for engine in (in_fp32, assistant.engine))
        gaps = (
            abs(a.reference_loss / b.reference_loss - 1)
            for a, b in zip(exact, rounded, strict=True)
        )
        yield verdict(
            "16-bit engine", max(gaps) + sum(b.finish_reason == "error" for b in rounded), 0.02
        )


def several_cards(bench: Bench) -> Results:
    if (cards := 2 if bench.small and not bench.on_gpu else torch.cuda.device_count()) < 2:
        yield {"check": "several cards", "skipped": "there is one"}
        return

    def run(name: str, ranks: int, *keys: str) -> Any:
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        ]
        where = bench.folder / f"{name}-{ranks}"
        command = ["-m", "launch.pretrain", "--config=h100-124m", f"run.dir={where}"]
        timed(*launcher, f"--nproc-per-node={ranks}", *command, *keys)
        return read_metrics(where)

    curves = [
        run("equal", ranks, *bench.learnable_tokens(), *TINY, "zero.stage=2")
        for ranks in (1, cards)
    ]
    yield verdict(f"{cards} ranks against one", curve_gap(*curves), 1e-3)
    if not bench.small:
        keys = [
            "data.max_tokens=null",
            "train.max_steps=8",
            "train.log_every=2",
            "train.compile=true",
        ]
        curves = [
            run("scaling", ranks, *bench.random_tokens(), *keys, "train.eval_tokens=65536")
            for ranks in (1, cards)
        ]
    one, many = (summary("", rows)["tokens/s"] for rows in curves)
    yield {"run": f"{cards} ranks", "tokens/s": many, "scaling efficiency": many / one / cards}
