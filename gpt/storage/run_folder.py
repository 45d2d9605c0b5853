"""What is where in a run folder."""

import json
from pathlib import Path
from typing import Any

from gpt.errors import GraftError

IDENTITY_FILE = "run.json"
CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
PLOT_FILE = "loss.png"
CHECKPOINTS = "checkpoints"
RESULT = "result"


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08d}"


def checkpoint_steps(run: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    names = (path.name.removeprefix("step-") for path in (run / CHECKPOINTS).glob("step-*"))
    # A name of any other form, such as step-100, is the user's own copy.
    return sorted(int(name) for name in names if name.isdecimal() and name == f"{int(name):08d}")


def result_of(folder: Path) -> Path:
    """The finished model or adapter of a run, or else its newest checkpoint.

    Any other folder stands for itself.
    """
    if not (folder / IDENTITY_FILE).exists():
        return folder
    if (folder / RESULT).exists():
        return folder / RESULT
    if steps := checkpoint_steps(folder):
        return checkpoint_folder(folder, steps[-1])
    raise GraftError(f"the run in {folder} has not saved anything yet")


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path = run / METRICS_FILE
    lines = path.read_text().split("\n") if path.exists() else []
    return [json.loads(line) for line in lines[:-1]]  # a kill can leave the last one unfinished
