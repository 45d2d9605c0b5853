"""The validation loss of a short LoRA run at each of several learning rates."""

import argparse
import contextlib
import sys
import tempfile

import graft
from benchmarks.common import SMOLLM, data, report
from benchmarks.fine_tuning import FILES
from gpt.storage.run_folder import read_metrics

RATES = (5e-4, 1e-3, 2e-3, 4e-3)
SETTINGS = {
    "train.batch_tokens": 512,
    "train.eval_tokens": 6000,
    "train.eval_every": 10**6,
    "train.checkpoint_every": 10**6,
    "train.sample_tokens": 0,
    "data.limit": 1000,
    "data.max_length": 512,
    "data.split": [0.7, 0.3, 0],
}


def validation_loss(base: str, task: str, rate: float, steps: int) -> float:
    keys = {"model.base": base, "data.path": data(FILES[task][0]), "optimizer.lr": rate}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        keys |= {"run.dir": folder, "train.max_steps": steps}
        return read_metrics(graft.sft(f"lora-{task}", SETTINGS | keys))[-1]["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bases", nargs="+", default=[SMOLLM, "openai-community/gpt2"])
    parser.add_argument("--tasks", nargs="+", default=["qa", "summarization", "classification"])
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    parser.add_argument("--steps", type=int, default=50)
    given, rows = parser.parse_args(), []
    for base in given.bases:
        for task in given.tasks:
            losses = {f"{r:g}": validation_loss(base, task, r, given.steps) for r in given.rates}
            rows.append({"base": base, "task": task} | losses)
            print(rows[-1], flush=True)
    report("rates", rows)


if __name__ == "__main__":
    main()
