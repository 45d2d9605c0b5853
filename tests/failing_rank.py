"""`launch/pretrain.py` in which, if FAULT is set, the second rank raises in its fifth step."""

import os
import sys
import time
from itertools import count
from pathlib import Path

from gpt.train.step import TrainingEngine
from launch.cli import main

step, calls = TrainingEngine.step, count(1)


def failing(*arguments):
    if next(calls) == 5 and os.environ["RANK"] == "1":
        Path(os.environ["FAULT_TIME"]).touch()
        raise ZeroDivisionError
    return step(*arguments)


def deaf(*arguments):
    """As in NCCL, whose waits no dead peer and no signal ends."""
    try:
        return failing(*arguments)
    except RuntimeError:
        time.sleep(600)


if fault := os.environ.get("FAULT"):
    TrainingEngine.step = deaf if fault == "hears nothing" else failing
main(["pretrain", *sys.argv[1:]])
