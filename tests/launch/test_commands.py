import json
import re
import sys

import pytest
import torch
import transformers

from gpt.config import PretrainConfig
from gpt.device import hardware
from gpt.recipes import load_config
from gpt.train.ranks.world import join_world
from tests.helpers import PRETRAIN_RECIPE, curve, execute, real_data


def test_the_demo_learns_its_tasks_and_says_what_it_is(demo):
    _, output = demo
    scores = re.findall(r"^(\w+) \(\w+\) +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    assert [name for name, _, _ in scores] == ["instruction", "summarization", "qa"]
    assert all(float(before) < 20 and float(after) > 80 for _, before, after in scores)
    assert "toy" in output
    assert "graft sft --config" in output


def test_generate_and_eval_use_an_adapter(graft, demo):
    base, run = demo[0] / "base", demo[0] / "adapters" / "summarization"
    assert (
        graft("generate", base, "Ada: Hey. I want tea.\nWaiter: Sure.", "--adapter", run)[1]
        == "Ada orders tea.\n"
    )
    output = graft(
        "eval",
        base,
        "--task=summarization",
        "--data",
        run / "test.jsonl",
        "--adapter",
        run,
        "--limit=20",
        "--json",
    )[1]
    scores = json.loads(output)
    assert (scores["examples"], scores["stopped"]) == (20, 100)
    assert scores["rouge_l"] > 90


def test_eval_replaces_only_its_own_scores(graft, base, tmp_path):
    text, scores = tmp_path / "text.txt", tmp_path / "scores.json"
    text.write_text("Some words to score.")
    command = ["eval", base, "--task=perplexity", "--data", text, "--out"]
    assert "is a folder" in graft(*command, tmp_path)[2]
    assert "holds no scores" in graft(*command, text)[2]
    assert text.read_text() == "Some words to score."
    assert graft(*command, scores)[0] == graft(*command, scores)[0] == 0
    assert json.loads(scores.read_text())["base"]["metrics"]["tokens"] > 10


@pytest.mark.slow
def test_gpt2_continues_and_scores_text_as_transformers_does(graft, tmp_path):
    name, text = "openai-community/gpt2", "The quick brown fox jumps over"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForCausalLM.from_pretrained(name),
    )
    ids = torch.tensor([tokenizer.encode(text)])
    expected = tokenizer.decode(
        model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.size(1) :]
    )
    assert (
        graft("generate", name, text, "--temperature=0", "--max-new-tokens=8", "--dtype=float32")[1]
        == expected + "\n"
    )
    (tmp_path / "a.txt").write_text(text)
    output = graft(
        "eval", name, "--task=perplexity", "--data", tmp_path / "a.txt", "--json", "--dtype=float32"
    )[1]
    assert json.loads(output)["perplexity"] == pytest.approx(
        model(ids, labels=ids).loss.exp().item(), rel=1e-4
    )


@pytest.mark.slow
def test_shakespeare_reaches_its_loss_within_its_tokens(graft, tmp_path):
    graft(
        "pretrain",
        "--config=shakespeare-cpu",
        f"data.path={real_data('tinyshakespeare.txt')}",
        f"run.dir={tmp_path}",
    )
    assert (
        json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["tokens"] <= 200_000
    )
    assert curve(tmp_path)[-1] <= 1.88


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("train.max_step=3", "unknown key train.max_step; did you mean train.max_steps?"),
        ("trian.max_steps=3", "unknown key trian; did you mean train?"),
        ("train.max_steps=many", "train.max_steps: Input should be a valid integer"),
        ("train.max_steps", "write a setting as key=value"),
        ("zero.stage=4", "zero.stage: Input should be less than or equal to 3"),
        ("model.heads=5", "does not divide into 5 heads"),
        ("model.preset=7b", "no preset 7b"),
        ("train.batch_tokens=100", "must be a multiple of model.context"),
        ("train.precision=float16", "needs a GPU"),
        ("data.path={tmp}/missing.txt", "missing.txt: no such file"),
        ("data.path={tmp}/empty.txt", "no text in"),
        ("data.path={tmp}/short.txt", "too few for a context of 16"),
        ("model.base={tmp}", "holds no model"),
        ("run.dir={tmp}/short.txt", "short.txt"),
    ],
)
def test_a_mistake_gets_one_line(graft, tmp_path, corpus, keys, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("Too short.")
    code, _, errors = graft(
        "pretrain",
        "--config",
        PRETRAIN_RECIPE,
        corpus,
        f"run.dir={tmp_path}/run",
        keys.format(tmp=tmp_path),
    )
    assert (code, errors.count("\n")) == (1, 1)
    assert message in errors


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run:\n  dir: a\nrun:\n  seed: 1\n", "line 3: run is set twice"),
        ("run:\n\tdir: a\n", "line 2"),
        ("- a list\n", "must hold sections"),
        ("run: {dir: a}\n", "data is not set"),
    ],
)
def test_a_broken_recipe_gets_one_line(graft, tmp_path, content, message):
    (tmp_path / "recipe.yaml").write_text(content)
    assert message in graft("pretrain", "--config", tmp_path / "recipe.yaml")[2]


def test_values_mean_what_was_typed(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "\ufeffrun: {dir: 2027-01-02}\r\ndata: {path: 010}\r\noptimizer: {lr: 3e-4}\r\nzero:\r\n"
    )
    config = load_config(
        PretrainConfig, str(tmp_path / "a.yaml"), ["train.max_steps=1_000", "train.compile=false"]
    )
    assert (str(config.run.dir), config.data.path, config.optimizer.lr) == (
        "2027-01-02",
        ["010"],
        3e-4,
    )
    assert (config.train.max_steps, config.train.compile) == (1000, False)


def test_help_imports_no_torch_and_inference_no_deepspeed(base):
    code = f"""
import sys, launch.cli
launch.cli.app(["--help"], standalone_mode=False)
assert not {{"torch", "numpy", "pydantic"}} & set(sys.modules)
launch.cli.app(["generate", "{base}", "a", "--max-new-tokens=2"], standalone_mode=False)
assert not {{"deepspeed", "gradio", "datasets", "transformers"}} & set(sys.modules)
"""
    assert "pretrain" in execute(sys.executable, "-c", code).stdout


@pytest.mark.parametrize(("built_for", "cause"), [("13.0", "driver"), (None, "without CUDA")])
def test_a_card_that_torch_cannot_use_is_an_error_unless_it_is_hidden(
    graft, monkeypatch, tmp_path, base, built_for, cause
):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(hardware, "DRIVER_CARDS", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("gpt.train.run.join_world", join_world.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    code, _, errors = graft("pretrain", "--config=3080ti-164m", f"run.dir={tmp_path}/run")
    assert (code, errors.count("\n")) == (1, 1)
    assert cause in errors
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert graft("generate", base, "a", "--max-new-tokens=1")[0] == 0
