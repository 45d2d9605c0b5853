"""One seed and one global batch give one loss curve, however the work is spread."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from adapters.answering.assistant import Assistant
from launch.cli import app
from tests.helpers import (
    BIN,
    GRAFT,
    PRETRAIN_RECIPE,
    ROOT,
    SFT_RECIPE,
    curve,
    deepspeed,
    execute,
    free_port,
    last_tensors,
    torchrun,
)

pytestmark = pytest.mark.slow

STAGES = [
    f"zero.stage={stage}{extra}" for stage in range(4) for extra in ("", " train.micro_batch=1")
]
OFFLOADS = [
    "zero.stage=1 zero.offload_optimizer=true train.micro_batch=2",
    "zero.stage=2 zero.offload_optimizer=true train.micro_batch=2 "
    "train.activation_checkpointing=true",
    "zero.stage=3 zero.offload_optimizer=true zero.offload_parameters=true train.micro_batch=2 "
    "train.activation_checkpointing=true",
]
LAYOUTS = {
    "muon": STAGES + OFFLOADS,
    "even": ["zero.stage=1", "zero.stage=2", "zero.stage=3"],
    "galore": STAGES[1::2],
    "lora": STAGES + OFFLOADS[2:],
    "dora": ["zero.stage=2", "zero.stage=3 train.micro_batch=1"],
    "full": STAGES[1::2],
}
CASES = [(kind, layout) for kind, layouts in LAYOUTS.items() for layout in layouts]
BF16 = [f"train.precision=bfloat16 {layout}" for layout in STAGES + OFFLOADS]


@pytest.fixture(scope="module")
def command(tmp_path_factory, corpus, sft_keys):
    folder = tmp_path_factory.mktemp("ranks")
    pretrain, sft = (
        ["pretrain", "--config", PRETRAIN_RECIPE, corpus],
        ["sft", "--config", SFT_RECIPE, *sft_keys],
    )
    kinds = {
        "muon": pretrain,
        # Whole matrices in each slice, and a head that is the embedding.
        "even": [*pretrain, "model.layers=2", "model.width=24", "model.tied_head=true"],
        "galore": [*pretrain, "optimizer.name=galore", "optimizer.galore_rank=4"],
        "lora": sft,
        "dora": [*sft, "lora.variant=dora"],
        "full": [*sft, "method=full"],
    }

    def build(kind, name, layout=""):
        run = folder / f"{kind} {name} {layout}"
        return run, [*kinds[kind], f"run.dir={run}", *layout.split()]

    return build


@pytest.fixture(scope="module")
def reference(command):
    runs = {kind: command(kind, "reference", "zero.stage=0") for kind in LAYOUTS}
    for _, arguments in runs.values():
        app(arguments, standalone_mode=False)
    return {kind: run for kind, (run, _) in runs.items()}


@pytest.fixture(scope="module")
def two_ranks(command):
    runs = {case: command(case[0], "two", case[1]) for case in CASES + [("muon", b) for b in BF16]}
    execute(
        *torchrun(), "tests/many_runs.py", json.dumps([arguments for _, arguments in runs.values()])
    )
    return {case: run for case, (run, _) in runs.items()}


def assert_same_curve(run, expected):
    assert len(curve(run)) > 6
    assert curve(run) == pytest.approx(curve(expected), abs=1e-4)
    print(f"largest gap {np.abs(np.subtract(curve(run), curve(expected))).max():.1e}")


@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_two_ranks_match_one(reference, two_ranks, kind, layout):
    assert_same_curve(two_ranks[kind, layout], reference[kind])
    ours, expected = last_tensors(two_ranks[kind, layout]), last_tensors(reference[kind])
    if kind != "galore":  # the basis of a blank first gradient is arbitrary
        torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("layout", BF16)
def test_bf16_follows_fp32_and_keeps_fp32_masters(reference, two_ranks, layout):
    run = two_ranks["muon", layout]
    assert curve(run) == pytest.approx(curve(reference["muon"]), abs=0.02)
    weight = last_tensors(run)["lm_head.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


@pytest.mark.parametrize(
    ("kind", "layout"), [(k, layout) for k in ("muon", "lora") for layout in STAGES[1::2]]
)
def test_one_rank_matches_at_each_stage_with_accumulation(graft, command, reference, kind, layout):
    run, arguments = command(kind, "one", layout)
    assert graft(*arguments)[0] == 0
    assert_same_curve(run, reference[kind])


@pytest.mark.parametrize("kind", ["muon", "lora"])
@pytest.mark.parametrize("launcher", ["graft", "torchrun", "deepspeed"])
def test_each_launcher_matches(command, reference, launcher, kind):
    run, (name, *arguments) = command(kind, launcher)
    script = f"launch/{name}.py"
    start = {
        "graft": [GRAFT, name],
        "torchrun": [*torchrun(), script],
        "deepspeed": [*deepspeed(), script],
    }
    execute(*start[launcher], *arguments)
    assert_same_curve(run, reference[kind])


def test_two_agents_as_two_nodes_match_one(command, reference):
    run, (_, *arguments) = command("muon", "nodes", "zero.stage=2")
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    agents = [
        subprocess.Popen(
            [BIN / "torchrun", *meeting, f"--node-rank={node}", "launch/pretrain.py", *arguments],
            cwd=ROOT,
        )
        for node in range(2)
    ]
    assert [agent.wait(300) for agent in agents] == [0, 0]
    assert_same_curve(run, reference["muon"])


@torch.no_grad()
def test_an_adapter_saved_at_stage_3_on_two_ranks_is_whole(base, reference, two_ranks):
    assistant, tokens, logits = Assistant(base, "float32"), torch.arange(30)[None], []
    for run in (None, reference["lora"], two_ranks["lora", "zero.stage=3"]):
        assistant.multi_lora.select_for_all(assistant.load_adapter(run).adapter)
        logits.append(assistant.model(tokens))
    assert (logits[0] - logits[1]).abs().max() > 0.1
    torch.testing.assert_close(logits[1], logits[2], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("train.max_step=3", "unknown key"), ("model.context=2 data.max_tokens=2", "too few")],
)
def test_a_mistake_ends_all_ranks_with_one_line(command, mistake, message):
    _, (_, *arguments) = command("muon", "mistake", mistake)
    result = execute(*deepspeed(), "launch/pretrain.py", *arguments, check=False)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert result.stderr.count("error: ") == result.stderr.count(message) == 1


def test_training_imports_no_library_that_it_does_not_use(command):
    _, arguments = command("muon", "imports")
    code = f"import sys, launch.cli as c; c.app({arguments}, standalone_mode=False)"
    code += "; print(*sys.modules)"
    assert not {"gradio", "datasets", "wandb"} & set(
        execute(sys.executable, "-c", code).stdout.split()
    )
