"""Training on the simulated card gives the CPU's losses, and seldom waits for the device."""

import json
import shutil
from contextlib import nullcontext
from functools import partial
from statistics import median
from unittest.mock import patch

import pytest
import torch

from gpt.data.batches import Batch
from gpt.device import cuda_graphs
from gpt.model import loss, varlen
from gpt.storage.run_folder import checkpoint_folder, read_metrics
from launch.cli import app
from tests.cuda import running
from tests.helpers import PRETRAIN_RECIPE, SFT_RECIPE, curve, deepspeed, execute, last_tensors
from tests.simulated_card import environment

BF16, FP16 = "train.precision=bfloat16", "train.precision=float16"
TWO, OFFLOAD = "train.micro_batch=2", "zero.offload_optimizer=true"
MULTIPLES_OF_8 = ["model.width=24", "model.ffn_width=40"]
FELL_BACK = "running without it"
CASES = [
    *(("pretrain", f"zero.stage={stage} {TWO}") for stage in range(4)),
    *(("pretrain", f"zero.stage={stage} {TWO} {BF16}") for stage in (1, 2, 3)),
    *(("pretrain", f"zero.stage={stage} {TWO} {FP16}") for stage in (1, 3)),
    ("even", f"train.compile=true train.micro_batch=3 {BF16}"),
    ("pretrain", f"zero.stage=2 {OFFLOAD} {TWO} {BF16}"),
    ("pretrain", f"zero.stage=3 {OFFLOAD} zero.offload_parameters=true {TWO}"),
    ("lora", ""),
    ("lora", BF16),
    ("lora", f"{BF16} {TWO} train.compile=true train.activation_checkpointing=true"),
    ("lora", f"{BF16} zero.stage=3"),
    ("lora", f"{BF16} {OFFLOAD}"),
    ("dora", BF16),
    ("full", TWO),
    ("full", f"{BF16} zero.stage=2 {TWO}"),
]
ON_TWO_RANKS = [
    *(("pretrain", f"zero.stage={stage} {TWO}") for stage in range(4)),
    ("pretrain", f"zero.stage=1 {BF16}"),
    ("pretrain", f"zero.stage=2 {OFFLOAD} {TWO}"),
    ("lora", BF16),
    ("full", f"{BF16} zero.stage=2"),
]


@pytest.fixture(scope="module")
def command(tmp_path_factory, corpus, sft_keys):
    folder, sft = tmp_path_factory.mktemp("cuda"), ["sft", "--config", SFT_RECIPE, *sft_keys]
    kinds = {
        "pretrain": ["pretrain", "--config", PRETRAIN_RECIPE, corpus],
        "even": ["pretrain", "--config", PRETRAIN_RECIPE, corpus, *MULTIPLES_OF_8],
        "lora": sft,
        "dora": [*sft, "lora.variant=dora"],
        "full": [*sft, "method=full"],
    }

    def build(kind, name, keys=""):
        run = folder / f"{kind} {name} {keys}"
        return run, [*kinds[kind], f"run.dir={run}", *keys.split()]

    return build


@pytest.fixture(scope="module")
def on_cpu(command):
    runs = {kind: command(kind, "cpu") for kind in ("pretrain", "even", "lora", "dora", "full")}
    for _, arguments in runs.values():
        app(arguments, standalone_mode=False)
    return {kind: run for kind, (run, _) in runs.items()}


def assert_like_the_cpu(run, reference, keys):
    is_rounded = "float16" in keys
    assert curve(run) == pytest.approx(curve(reference), abs=0.02 if is_rounded else 1e-4)
    ours, expected = ([row["grad_norm"] for row in read_metrics(r)] for r in (run, reference))
    assert ours == pytest.approx(expected, rel=0.05 if is_rounded else 1e-3)


def check(on_card, command, on_cpu, kind, keys, *fault):
    run, arguments = command(kind, f"card {fault}".replace("/", ""), keys)
    outcome = on_card(running.graft, arguments, *fault)
    assert "on 1 x cuda" in outcome.output
    assert "WARNING" not in outcome.output
    assert_like_the_cpu(run, on_cpu[kind], keys)
    return outcome


@pytest.mark.parametrize(("kind", "keys"), CASES)
def test_the_card_learns_what_the_cpu_does(on_card, command, on_cpu, kind, keys):
    assert FELL_BACK not in check(on_card, command, on_cpu, kind, keys).errors


@pytest.mark.parametrize(("kind", "keys"), [case for case in CASES if OFFLOAD not in case[1]])
def test_a_step_between_logs_waits_once_at_most(on_card, command, kind, keys):
    _, arguments = command(kind, "waits", f"{keys} train.log_every=100 train.max_steps=5")
    *_, third, fourth, _ = on_card(running.graft, arguments).steps
    is_usual = BF16 in keys and "stage=3" not in keys
    assert min(third["waits"], fourth["waits"]) <= (0 if is_usual else 1)  # a new shape is checked


def test_an_adapters_pass_is_one_launch_and_learns_exactly_what_it_does_uncaptured(
    on_card, command
):
    runs, launches = [], []
    for keys in ("", "train.compile=false"):
        run, arguments = command("lora", "graph", f"{BF16} lora.dropout=0.2 {keys}")
        launches.append(min(step["launches"] for step in on_card(running.graft, arguments).steps))
        runs.append(run)
    assert launches[0] < launches[1] / 4
    torch.testing.assert_close(*map(last_tensors, runs), atol=0, rtol=0)


def test_an_adapter_in_fp16_skips_steps_until_its_scale_fits(on_card, command, on_cpu):
    run, arguments = command("lora", "fp16", f"{FP16} train.max_steps=12")
    assert FELL_BACK not in on_card(running.graft, arguments).errors
    norms = [row.get("grad_norm") for row in read_metrics(run)]
    assert norms[0] is None
    usual = median(row["grad_norm"] for row in read_metrics(on_cpu["lora"]))
    assert median(filter(None, norms)) == pytest.approx(usual, rel=0.3)  # and so it was unscaled
    assert curve(run)[-2] < curve(run)[0]


@pytest.mark.parametrize(("kind", "keys"), [("pretrain", f"{BF16} {TWO}"), ("lora", BF16)])
def test_a_run_resumes_exactly(on_card, command, tmp_path, kind, keys):
    run, arguments = command(kind, "resumed", f"{keys} train.max_steps=6 train.checkpoint_every=3")
    on_card(running.graft, arguments)
    unbroken = shutil.copytree(run, tmp_path / "unbroken")
    for later in (checkpoint_folder(run, 6), run / "result"):
        shutil.rmtree(later)
    assert "resuming from step 3" in on_card(running.graft, arguments).output
    assert curve(run) == curve(unbroken)
    torch.testing.assert_close(last_tensors(run), last_tensors(unbroken), atol=0, rtol=0)


def test_two_ranks_learn_what_one_cpu_does(command, on_cpu):
    runs = {case: command(case[0], "two", case[1]) for case in ON_TWO_RANKS}
    commands = json.dumps([arguments for _, arguments in runs.values()])
    result = execute(*deepspeed(), "tests/many_runs.py", commands, env=environment())
    assert result.stdout.count("on 2 x cuda") == len(runs)
    assert FELL_BACK not in result.stderr
    for (kind, keys), (run, _) in runs.items():
        assert_like_the_cpu(run, on_cpu[kind], keys)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_gradients_are_sent_beside_the_backward_pass_without_a_wait(on_eight_cards, command, stage):
    keys = f"{BF16} zero.stage={stage} train.log_every=100 train.batch_tokens=512 {TWO}"
    step = on_eight_cards(running.graft, command("pretrain", "eight", keys)[1], valueless).steps[3]
    assert step["collectives beside the main stream"] > 0
    assert step["waits"] <= (stage == 3)


def valueless():
    """The other seven ranks send nothing, so nothing worth saving is computed."""
    running.card.computes = False
    return patch.multiple("gpt.train.run.Checkpoints", save=lambda *_: None, publish=lambda *_: 0)


def targets_left_on_the_host():
    def move(batch, device, whole=Batch.to):
        return Batch(whole(batch, device).tokens, batch.targets.cpu())

    return patch.object(Batch, "to", move)


def stale_graph_input():
    def record(graph, inputs, outputs, whole=cuda_graphs._Graph):
        return whole(graph, [inputs[0], inputs[1].clone(), *inputs[2:]], outputs)

    return patch.object(cuda_graphs, "_Graph", record)


def test_a_tensor_left_on_the_host_is_caught(on_card, command, on_cpu):
    with pytest.raises(RuntimeError, match="on the same device"):
        check(on_card, command, on_cpu, "pretrain", "", targets_left_on_the_host)


def test_a_stale_graph_input_is_caught(on_card, command, on_cpu):
    with pytest.raises(AssertionError, match="comparison failed"):
        check(on_card, command, on_cpu, "lora", BF16, stale_graph_input)


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        return grad * 1.2


def wrong_compiler(name):
    def compile(function, **_):
        def wrong(*inputs):
            result = function(*inputs)
            if torch.is_tensor(result):
                return WrongGradient.apply(result)
            return *result[:-1], result[-1].mul_(1.2)

        return wrong if function.__name__ == name else function

    return patch.object(torch, "compile", compile)


def attention_that_sees_too_little():
    def attend(q, k, v, query_starts, key_starts, *sizes, whole=varlen.varlen_attn, **options):
        return whole(q, k, v, query_starts, query_starts, *sizes, **options)

    return patch.object(varlen, "varlen_attn", attend)


def graphs_that_do_nothing():
    return patch.object(torch.cuda.CUDAGraph, "replay", lambda _: None)


def graphs_with_a_wrong_gradient():
    def record(graph, inputs, outputs, whole=cuda_graphs._Graph):
        return whole(graph, inputs, [outputs[0], outputs[1] * 1.2])

    return patch.object(cuda_graphs, "_Graph", record)


def loss_without_softmax():
    def wrong(logits, targets):
        chosen, grad = loss.cross_entropy(logits, targets)
        return chosen, grad.clamp(max=0)

    return patch("gpt.train.compiling.fusable_cross_entropy", wrong)


def graphs_that_fail():
    return patch.object(torch.cuda, "graph", side_effect=RuntimeError("no\ncapture"))


@pytest.mark.parametrize(
    ("kind", "fault", "line"),
    [
        ("even", partial(wrong_compiler, "forward"), "the compiled block differs"),
        ("even", partial(wrong_compiler, "fusable_cross_entropy"), "the compiled loss differs"),
        ("even", partial(wrong_compiler, "descend"), "the compiled optimizer differs"),
        ("lora", attention_that_sees_too_little, "variable-length attention differs"),
        ("lora", graphs_that_do_nothing, "the CUDA graph of a training pass differs"),
        ("lora", graphs_with_a_wrong_gradient, "the CUDA graph of a training pass differs"),
        ("even", loss_without_softmax, "the compiled loss differs"),
        ("pretrain", nullcontext, "the compiled block needs sizes that are multiples of 8"),
        ("lora", graphs_that_fail, "training pass failed (RuntimeError: no capture)"),
    ],
)
def test_a_wrong_fast_path_gets_one_line_and_the_plain_one_runs(
    on_card, command, on_cpu, kind, fault, line
):
    errors = check(on_card, command, on_cpu, kind, f"{BF16} train.compile=true", fault).errors
    assert errors.count(FELL_BACK) == errors.count(line) == 1
