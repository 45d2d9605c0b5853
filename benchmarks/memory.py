"""`graft plan` beside the measured peak of tensor memory, on the CPU."""

import contextlib
import gc
import io
import random
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import numpy as np
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import report
from gpt.config import PretrainConfig
from gpt.recipes import load_config
from gpt.train.pretrain import pretrain
from launch.planning import plan_recipe

BYTE_PAIRS = "model.layers=4 model.width=256 model.context=256 train.batch_tokens=1024"
CASES = {
    "modern 29M, ZeRO-1": f"164m {BYTE_PAIRS} model.ffn_width=704",
    "GPT-2 16M, AdamW, ZeRO-2, accumulation": f"gpt2-124m {BYTE_PAIRS} model.heads=4 "
    "optimizer.name=adamw zero.stage=2 train.micro_batch=2",
    "modern 64M, recomputed, ZeRO-3": "124m model.layers=12 model.width=512 model.context=256 "
    "train.batch_tokens=512 train.activation_checkpointing=true zero.stage=3",
}


def planned_and_measured(recipe: str, overrides: list[str]) -> tuple[int, int]:
    """Bytes by the plan, and by the allocator's record of two steps, evaluation and saving."""
    overrides = ["train.max_steps=2", "train.eval_tokens=256", "train.sample_tokens=2", *overrides]
    planned = plan_recipe(recipe, overrides, "cpu", 1).peak_bytes
    gc.collect()
    recording = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with recording, contextlib.redirect_stdout(io.StringIO()):
        pretrain(load_config(PretrainConfig, recipe, overrides))
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return planned, max(accumulate(event.nbytes() for event in events))


def main() -> None:
    rows = []
    for name, keys in ({case: case for case in sys.argv[1:]} or CASES).items():
        with tempfile.TemporaryDirectory() as folder:
            tokens, recipe = Path(folder, "train.bin"), Path(folder, "empty.yaml")
            np.array(random.Random(0).choices(range(50_000), k=100_000), "<u2").tofile(tokens)
            recipe.touch()
            overrides = f"run.dir={folder}/run data.path={tokens} model.preset={keys}".split()
            planned, measured = planned_and_measured(str(recipe), overrides)
        sizes = {"plan MiB": planned / 2**20, "measured MiB": measured / 2**20}
        rows.append({"model": name, **sizes, "ratio": planned / measured})
    report("memory", rows)


if __name__ == "__main__":
    main()
