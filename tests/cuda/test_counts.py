"""Full-size recipes on the simulated card: launches, and memory beside `graft plan`."""

import json
import sys
from unittest.mock import patch

import pytest

from benchmarks.simulate import random_rows, simulate
from launch.planning import plan_recipe
from tests.helpers import execute

OFFLOAD = "zero.offload_optimizer=true"
ON_A_3080_TI = [
    *(f"3080ti-{size}{method}" for size in ("164m", "500m") for method in ("", "-lora", "-full")),
    "shakespeare-gpu",
    "sft-full",
    "lora-rag",
    "lora-qa lora.variant=dora train.activation_checkpointing=true",
    "h100-124m model.preset=gpt2-124m optimizer.name=adamw train.precision=float32",
    f"3080ti-164m model.layers=5 model.width=1536 model.kv_heads=2 zero.stage=2 {OFFLOAD}",
]
ON_EIGHT = ["h100-124m", "8gpu-zero2", "zero3-offload", "8gpu-zero2 zero.stage=3 model.layers=6"]


def peak_and_plan(call, line, card, ranks):
    """More than two passes would only repeat the second."""
    recipe, *keys = line.split()
    whole = plan_recipe(recipe, keys, card, ranks)
    if whole.accumulation > 2 and whole.command == "pretrain":
        context = {"h100-124m": 1024}.get(recipe, 2048)
        keys += [f"train.micro_batch={whole.micro_batch}"]
        keys += [f"train.batch_tokens={2 * whole.micro_batch * context * ranks}"]
    found = call(simulate, recipe, keys, card, ranks, False)
    assert found["plan_gib"] == pytest.approx(whole.peak_bytes / 2**30)
    assert found["peak_gib"] <= found["plan_gib"] <= 1.25 * found["peak_gib"]
    assert found["waits"] <= 1 or OFFLOAD in line or "offload" in recipe
    return found["peak_gib"]


@pytest.mark.parametrize("line", ON_A_3080_TI)
def test_on_a_3080_ti_the_plan_is_just_above_the_peak_and_that_is_within_11_gib(on_card, line):
    assert peak_and_plan(on_card, line, "3080ti", 1) <= 11


@pytest.mark.parametrize("line", ON_EIGHT)
def test_on_eight_h100s_the_plan_is_just_above_the_peak(on_eight_cards, line):
    assert peak_and_plan(on_eight_cards, line, "h100", 8) <= 78


def test_a_lora_step_makes_fewer_launches_than_pefts(on_card):
    command = [sys.executable, "-m", "benchmarks.simulate", "lora-qa", "--json"]
    captured = json.loads(execute(*command).stdout)
    assert captured["waits"] == 0
    assert captured["peak_gib"] <= captured["plan_gib"] <= 1.25 * captured["peak_gib"]
    assert captured["launches"] <= captured["peer_launches"] / 2
    plain = on_card(simulate, "lora-qa", ["train.compile=false"], "3080ti", 1, False)
    assert 10 * captured["launches"] < plain["launches"] <= captured["peer_launches"]


def with_shared_passages(own_tokens, *arguments):
    def sharing(workload, plan):
        rows = random_rows(workload, plan)
        for number, row in enumerate(rows):
            row.tokens[:-own_tokens] = rows[number // 8 * 8].tokens[:-own_tokens]
        return rows

    with patch("benchmarks.simulate.random_rows", sharing):
        return simulate(*arguments)


@pytest.mark.parametrize("own_tokens", [10, 100])
def test_examples_that_share_passages_stay_within_the_plan(on_card, own_tokens):
    keys = ["data.max_length=256", "train.micro_batch=1", "train.compile=false"]
    found = on_card(
        with_shared_passages,
        own_tokens,
        "3080ti-164m-lora",
        [*keys, "train.batch_tokens=2048"],
        "3080ti",
        1,
        False,
    )
    assert found["peak_gib"] <= found["plan_gib"]
