"""The ranks gather a checkpoint while the leader writes it."""

import sys

import pytest

from tests.helpers import PRETRAIN_RECIPE, execute, torchrun

FULL_DISK = """
import sys
from gpt.train.resuming import checkpoints
from launch.cli import main

def write_stream(path, stream):
    next(iter(stream.tensors))
    raise OSError("No space left on device")

checkpoints.write_stream = write_stream
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_disk_that_fills_up_half_way_ends_all_ranks_with_one_line(tmp_path, corpus):
    keys = [corpus, f"run.dir={tmp_path}", "zero.stage=3", "train.max_steps=1"]
    script = ["--no-python", sys.executable, "-c", FULL_DISK]
    result = execute(
        *torchrun(), *script, "pretrain", "--config", PRETRAIN_RECIPE, *keys, check=False
    )
    assert result.returncode != 0
    assert result.stderr.count("could not save step 1") == 1
    assert "Connection" not in result.stderr  # which gloo says of a peer that left a gather
