import math
import random

import numpy as np
import pytest

from benchmarks.memory import planned_and_measured
from gpt.device.hardware import CARDS, GIB, Card, choose_card, find_card
from gpt.model.shape import PRESETS, Shape
from gpt.model.store import describe_model
from gpt.recipes import read_recipe, shipped_recipes
from gpt.train.sizing.plan import Hardware, make_plan
from launch.planning import plan_recipe, size_recipe
from launch.toy_data import toy_records
from tests.helpers import ASCII, PRETRAIN_RECIPE, curve, write_jsonl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("recipe", ["3080ti-164m", "3080ti-500m"])
def test_the_3080_ti_recipes_fit(recipe):
    plan = plan_recipe(recipe, [], "3080ti", 1)
    assert plan.fits
    assert plan.peak_bytes <= 11 * GIB


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("size", ["164m", "500m"])
def test_the_3080_ti_fine_tuning_recipes_fit(tmp_path, size, method):
    describe_model(tmp_path, Shape(**PRESETS[size]), ASCII)
    plan = plan_recipe(f"3080ti-{size}-{method}", [f"model.base={tmp_path}"], "3080ti", 1)
    assert plan.parameters > int(size[:-1]) * 0.99e6
    assert plan.peak_bytes <= 11 * GIB


@pytest.mark.parametrize(
    ("recipe", "card"),
    [
        ("3080ti-500m", "6gb"),
        ("3080ti-500m-full", "4"),
        ("3080ti-500m-lora", "2.5 GiB"),
        ("h100-124m zero.stage=0 train.micro_batch=32", "3gb"),
    ],
)
def test_the_advice_can_be_followed_on_a_card_of_any_size(recipe, card):
    recipe, *keys = recipe.split()
    plan = plan_recipe(recipe, keys, card, 1)
    assert (plan.fits, plan.available_bytes) == (False, (float(card.rstrip("gbGiB")) - 1) * GIB)
    keys += plan.advice.removeprefix("it fits with ").split()
    followed = plan_recipe(recipe, keys, card, 1)
    assert followed.fits
    assert followed.peak_bytes <= followed.available_bytes


def test_a_model_too_large_for_any_key_and_an_unknown_card_are_told_so(graft):
    assert "smaller model" in plan_recipe("zero3-offload", [], "2gb", 1).advice
    assert "such as 20gb" in graft("plan", "--config=h100-124m", "--card=voodoo")[2]
    assert (
        "no bfloat16"
        in graft("plan", "--config=h100-124m", "--card=t4", "train.precision=bfloat16")[2]
    )
    assert choose_card("a100-80gb") == CARDS["a100"]
    assert choose_card("4090-48gb") == Card(48, CARDS["4090"].peak_tflops)


def test_offload_is_planned_in_the_hosts_memory():
    plan = plan_recipe("zero3-offload", [], "h100", 1)
    assert 18 < plan.host_bytes / plan.parameters < 24
    assert "host memory" in plan.report()
    workload, steps = size_recipe("zero3-offload", [])
    small_host = Hardware("h100", CARDS["h100"], 1, 16 * GIB)
    assert "the host needs more memory" in make_plan(workload, steps, small_host).advice


def test_fine_tuning_is_planned_before_its_base_is_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert plan_recipe("3080ti-500m-full", [], "3080ti", 1).parameters == pytest.approx(5e8, 0.01)
    (tmp_path / "begun").mkdir()
    (tmp_path / "begun" / "config.yaml").write_text("model: {preset: 164m}")
    plan = plan_recipe("sft-full", ["model.base=begun"], "3080ti", 1)
    assert plan.parameters == pytest.approx(164e6, 0.01)


def test_a_recipes_command_follows_from_its_keys_or_is_asked_for(graft, tmp_path, base):
    (recipe := tmp_path / "a.yaml").write_text(f"model: {{base: {base}}}\ndata: {{path: a.csv}}")
    assert plan_recipe(str(recipe), ["data.max_length=64"], "t4", 1).command == "sft"
    assert plan_recipe(str(recipe), ["data.val_fraction=0.1"], "t4", 1).command == "pretrain"
    assert "--for sft" in graft("plan", "--config", recipe)[2]
    assert "graft sft" in graft("plan", "--config", recipe, "--for=sft")[1]


def test_auto_takes_the_largest_micro_batch_that_fits(graft):
    chosen = plan_recipe("3080ti-164m", [], "3090", 1)
    for_one_pass_less = math.ceil(128 / (chosen.accumulation - 1))
    larger = plan_recipe("3080ti-164m", [f"train.micro_batch={for_one_pass_less}"], "3090", 1)
    assert chosen.peak_bytes <= 0.9 * chosen.available_bytes < larger.peak_bytes
    report = graft("plan", "--config=3080ti-164m", "--card=3080ti", "train.micro_batch=64")[1]
    assert "no; it fits with train.micro_batch=auto" in report
    assert "not a measurement" in report


@pytest.mark.parametrize(
    "keys",
    [
        "model.layers=4 train.batch_tokens=1024",
        "model.preset=gpt2-124m model.heads=2 optimizer.name=adamw "
        "zero.stage=2 train.batch_tokens=1024 train.micro_batch=2",
        "model.layers=8 train.batch_tokens=256 train.activation_checkpointing=true zero.stage=3",
    ],
)
def test_the_plan_is_within_a_tenth_of_the_measured_peak(tmp_path, keys):
    np.array(random.Random(0).choices(range(50_000), k=30_000), "<u2").tofile(
        tmp_path / "train.bin"
    )
    small = f"run.dir={tmp_path}/run data.path={tmp_path}/train.bin data.tokenizer=gpt2"
    small += " model.width=64 model.context=128"
    planned, measured = planned_and_measured(
        PRETRAIN_RECIPE, f"{small} model.ffn_width=256 {keys}".split()
    )
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("recipe", shipped_recipes())
def test_every_shipped_recipe_steps_at_reduced_size(graft, tmp_path, base, corpus, recipe):
    keys, command = read_recipe(recipe), "pretrain"
    small = [
        corpus,
        "model.layers=1",
        "model.width=24",
        "model.ffn_width=32",
        "model.context=16",
        "data.val_fraction=0.002",
    ]
    if keys.keys() & {"task", "lora"}:
        task = keys.get("task", "instruction")
        records = toy_records("qa" if task in ("rag", "tools", "classification") else task, 40)
        if task == "classification":
            records = [{"text": one["context"], "label": one["question"]} for one in records]
        if task == "tools":
            records = [{"question": f"{n} and {n}?", "answer": f"#### {2 * n}"} for n in range(40)]
        examples = write_jsonl(tmp_path / "a.jsonl", records)
        command, small = "sft", [f"data.path={examples}", f"model.base={base}"]
    small += [
        f"run.dir={tmp_path}/run",
        "train.max_steps=2",
        "train.batch_tokens=64",
        "train.sample_tokens=1",
    ]
    assert graft("plan", "--config", recipe, *small, "--card=h100", "--gpus=8")[0] == 0
    assert graft(command, "--config", recipe, *small)[0] == 0
    assert [math.isfinite(loss) for loss in curve(tmp_path / "run")] == [True] * 3


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA GeForce RTX 3080 Ti", "3080-ti"),
        ("NVIDIA GeForce RTX 3080 Ti Laptop GPU", None),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_card_is_known_by_its_drivers_name_or_not_at_all(name, key):
    assert find_card(name) == CARDS.get(key)
