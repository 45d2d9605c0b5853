"""For each line of tab-separated `graft` arguments, fork two ranks and print their process ids."""

import importlib
import os
import signal
import sys

import matplotlib.figure  # noqa: F401
import torch

import gpt.train.pretrain  # noqa: F401
from gpt.train.step import import_deepspeed
from launch.cli import main
from tests.helpers import free_port

output = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
import_deepspeed(torch.device("cpu"))
importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # or each rank would
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the ranks
for line in sys.stdin:
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    pids = []
    for rank in "01":
        pids.append(os.fork())
        if pids[-1] == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.environ.update(
                meeting, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"
            )
            main(line.rstrip("\n").split("\t"))
    print(*pids, file=output, flush=True)
