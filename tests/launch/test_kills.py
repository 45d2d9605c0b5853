"""Two real ranks, killed without warning."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from gpt.storage.run_folder import checkpoint_steps, read_metrics
from tests.helpers import (
    PRETRAIN_RECIPE,
    ROOT,
    curve,
    deepspeed,
    execute,
    last_tensors,
    run_pretrain,
    torchrun,
)
from tests.serving import wait_until

pytestmark = pytest.mark.slow

ENDLESS = ["train.max_steps=1000000", "train.checkpoint_every=1000000"]


@pytest.fixture(scope="module")
def ranks():
    """Starts two ranks by forking a process that has done its imports, to save their time."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.rank_forker"],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as forker:

        def start(run, *keys):
            print(
                "pretrain",
                "--config",
                PRETRAIN_RECIPE,
                f"run.dir={run}",
                *keys,
                sep="\t",
                file=forker.stdin,
                flush=True,
            )
            return [psutil.Process(int(pid)) for pid in forker.stdout.readline().split()]

        yield start


def wait_for_exit(processes):
    assert not psutil.wait_procs(processes, 200)[1]


def test_twenty_kills_change_not_one_bit(tmp_path, ranks, corpus):
    keys = [corpus, "train.max_steps=100", "train.checkpoint_every=2", "train.eval_every=50"]
    keys += ["model.dropout=0.1", "model.layers=1", "zero.stage=2"]
    wait_for_exit(ranks(tmp_path / "unbroken", *keys))
    run, draw, during_a_save = tmp_path / "killed", random.Random(0), 0
    for kill in range(20):
        reached = max(checkpoint_steps(run), default=0)
        processes = ranks(run, *keys)
        wait_until(lambda: max(checkpoint_steps(run), default=0) > reached)  # noqa: B023
        if kill % 3 == 0:
            wait_until(lambda: any(run.glob("checkpoints/.*.partial")))
        else:
            time.sleep(draw.uniform(0, 0.08))
        for process in processes:
            process.kill()
        wait_for_exit(processes)
        during_a_save += any(run.glob("checkpoints/.*.partial"))
    assert during_a_save >= 2
    assert not (run / "result").exists()
    wait_for_exit(ranks(run, *keys))
    assert len(curve(run)) == 102
    assert curve(run) == curve(tmp_path / "unbroken")
    torch.testing.assert_close(
        last_tensors(run), last_tensors(tmp_path / "unbroken"), atol=0, rtol=0
    )
    print(f"{during_a_save} kills fell during a save")


def test_two_ranks_at_stage_3_resume_on_one_at_stage_1(tmp_path, ranks, corpus):
    keys = [corpus, "train.max_steps=12", "train.checkpoint_every=6"]
    wait_for_exit(ranks(tmp_path / "two", *keys, "zero.stage=3"))
    run = shutil.copytree(
        tmp_path / "two", tmp_path / "one", ignore=shutil.ignore_patterns("*12", "result")
    )
    assert checkpoint_steps(run) == [6]
    run_pretrain(run, *keys, "zero.stage=1", "train.micro_batch=2")
    assert curve(run) == pytest.approx(curve(tmp_path / "two"), abs=1e-5)
    torch.testing.assert_close(last_tensors(run), last_tensors(tmp_path / "two"), atol=1e-5, rtol=0)


def test_a_dead_rank_ends_the_other_even_with_no_launcher(tmp_path, ranks, corpus):
    first, second = ranks(tmp_path / "run", corpus, *ENDLESS)
    wait_until(lambda: read_metrics(tmp_path / "run"))
    second.kill()
    wait_for_exit([first, second])


@pytest.mark.parametrize(
    ("launcher", "number"), [(torchrun, signal.SIGTERM), (deepspeed, signal.SIGINT)]
)
def test_a_signal_to_the_launcher_saves_the_last_step(tmp_path, corpus, launcher, number):
    run = tmp_path / "run"
    command = [
        *launcher(),
        "launch/pretrain.py",
        "--config",
        PRETRAIN_RECIPE,
        corpus,
        f"run.dir={run}",
        *ENDLESS,
    ]
    process = subprocess.Popen(command, cwd=ROOT, start_new_session=True)
    wait_until(lambda: read_metrics(run))
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)  # as a terminal or a scheduler does
    assert process.wait(100) != 0
    wait_until(
        lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family)
    )
    assert checkpoint_steps(run) == [read_metrics(run)[-1]["step"]]


@pytest.mark.parametrize(
    ("launcher", "peer"), [(torchrun, "waits in gloo"), (deepspeed, "hears nothing")]
)
def test_a_rank_that_raises_ends_the_job_and_the_same_command_resumes(
    tmp_path, corpus, launcher, peer
):
    run, keys = tmp_path / "run", [corpus, "train.checkpoint_every=2", "zero.stage=3"]
    arguments = ["tests/failing_rank.py", "--config", PRETRAIN_RECIPE, f"run.dir={run}", *keys]
    fault = os.environ | {"FAULT": peer, "FAULT_TIME": str(tmp_path / "when")}
    failed = execute(*launcher(), *arguments, check=False, env=fault)
    assert time.time() - (tmp_path / "when").stat().st_mtime < 30
    assert failed.returncode != 0
    assert "ZeroDivisionError" in failed.stderr
    assert checkpoint_steps(run)[-1] == 4
    assert "resuming from step 4" in execute(*launcher(), *arguments).stdout
    unbroken = run_pretrain(tmp_path / "unbroken", *keys)
    assert curve(run) == pytest.approx(curve(unbroken), abs=1e-4)
