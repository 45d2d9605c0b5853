"""Chat models through the commands: answering, fine-tuning, scoring and exporting."""

import json
import shutil

import pytest
import torch
import transformers

import graft as api
from adapters.config import SftConfig
from adapters.manifest import read_manifest
from gpt.chat.tags import TagTemplate
from gpt.model.shape import Shape
from gpt.model.store import open_model
from gpt.recipes import load_config
from tests.chat_models import chat_model, published_template
from tests.helpers import SFT_RECIPE, run_sft, write_jsonl

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_new_tokens": 12}


def their_answer(folder, chat, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    inputs = tokenizer.apply_chat_template(chat, return_tensors="pt", **options)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0]
    return tokenizer.decode(ids[inputs["input_ids"].size(1) :]).removesuffix(tokenizer.eos_token)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture
def examples(tmp_path):
    rows = [{"instruction": f"Say {n}.", "output": f"It is {n}."} for n in range(40)]
    return f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"


@pytest.mark.slow
def test_a_published_chat_model_answers_as_in_transformers():
    model, system = api.load(INSTRUCT, dtype="float32"), {"role": "system", "content": "Be terse."}
    assert model.generate(FRANCE[0]["content"], **GREEDY) == "The capital of France is Paris."
    assert model.chat([system, *FRANCE], **GREEDY) == their_answer(INSTRUCT, [system, *FRANCE])
    begun = [*FRANCE, {"role": "assistant", "content": "Well, I think"}]
    assert model.chat(begun, **GREEDY) == their_answer(INSTRUCT, begun, continue_final_message=True)


def test_raw_continues_the_prompt_as_it_is(graft, qwen):
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    model = transformers.AutoModelForCausalLM.from_pretrained(qwen)
    inputs = tokenizer("A class", return_tensors="pt")
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0]
    options = ["--temperature=0", "--max-new-tokens=12", "--dtype=float32"]
    _, out, _ = graft("generate", qwen, "A class", "--raw", *options)
    assert out == tokenizer.decode(ids[inputs["input_ids"].size(1) :]) + "\n"


def test_any_end_id_stops_and_the_sampling_defaults_hold(tmp_path):
    folder = chat_model(tmp_path, "gemma3", do_sample=True, top_k=1, max_new_tokens=6)
    model = api.load(folder, dtype="float32")
    answer = model.chat(FRANCE)
    assert answer == model.chat(FRANCE, temperature=0, max_new_tokens=6) != ""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(FRANCE, add_generation_prompt=True, return_tensors="pt")
    first = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(**prompt).logits[0, -1].argmax()
    )
    settings = json.loads((folder / "generation_config.json").read_text())
    settings["eos_token_id"].append(int(first))
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert api.load(folder, dtype="float32").chat(FRANCE) == ""


def test_the_dry_run_shows_the_models_own_template(graft, qwen, examples):
    keys = [f"model.base={qwen}", "task=instruction", "run.dir=unused", examples]
    _, out, _ = graft("sft", "--config", SFT_RECIPE, *keys, "--dry-run")
    assert "<|im_start|>assistant\n<think>\n\n</think>\n\n[[It is " in out
    assert out.endswith(".<|im_end|>]]\n")


@pytest.mark.parametrize(
    ("method", "name"), [("lora", "qwen3"), ("full", "qwen3"), ("lora", "mistral_7b_v0_3")]
)
def test_what_is_tuned_answers_the_same_once_exported(graft, tmp_path, examples, method, name):
    base = chat_model(tmp_path / "base", name)
    keys = [f"model.base={base}", "task=instruction", f"method={method}", examples]
    run = run_sft(tmp_path / "run", *keys)
    model, adapter = (base, run) if method == "lora" else (run, None)
    named = ["--adapter", run] * bool(adapter)
    assert not graft("export", model, *named, "--format=hf", "--out", tmp_path / "out")[0]
    ours = api.load(model, adapter, dtype="float32").chat(FRANCE, repetition_penalty=1, **GREEDY)
    assert ours == their_answer(tmp_path / "out", FRANCE)
    assert open_model(tmp_path / "out").tokenizer.end_ids == open_model(base).tokenizer.end_ids


def test_a_chat_that_the_template_refuses_is_counted_and_named(graft, tmp_path):
    turns = [[("user", f"Say {n}."), ("assistant", "No.")] for n in range(40)]
    turns[7].insert(0, ("user", "Twice"))
    chats = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns]
    keys = [f"model.base={chat_model(tmp_path / 'base', 'gemma3')}", "task=instruction"]
    keys += [f"data.path={write_jsonl(tmp_path / 'chats.jsonl', chats)}", "run.dir=unused"]
    _, out, errors = graft("sft", "--config", SFT_RECIPE, *keys, "--dry-run")
    assert ", 1 that the chat template refuses" in out
    assert "'Twice'" in errors


def test_a_base_that_is_exported_apart_keeps_its_own_template(graft, tmp_path, qwen, examples):
    run = run_sft(tmp_path / "run", f"model.base={qwen}", "task=instruction", examples)
    graft("export", qwen, "--adapter", run, "--format=hf", "--separate", "--out", tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == published_template("qwen3")
    assert "enable_thinking = false" in (tmp_path / "out/adapter/chat_template.jinja").read_text()


def test_the_rate_falls_with_width_but_a_resumed_run_keeps_its_own(tmp_path, sft_keys):
    config = load_config(SftConfig, "qlora-7b")
    assert config.with_rate_for(Shape(width=3584)).optimizer.lr == pytest.approx(2e-4, rel=0.1)
    run_sft(tmp_path, *sft_keys, "optimizer.lr=0.0123", "train.max_steps=2")
    run_sft(tmp_path, *sft_keys, "optimizer.lr=null", "train.max_steps=4")
    assert "lr: 0.0123" in (tmp_path / "config.yaml").read_text()


def test_a_run_keeps_the_template_that_it_began_with(tmp_path, qwen, examples):
    base = shutil.copytree(qwen, tmp_path / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    keys = [f"model.base={base}", "task=instruction", examples]
    run_sft(tmp_path / "run", *keys, "train.max_steps=2")
    (base / "chat_template.jinja").write_text(published_template("qwen3"))
    run = run_sft(tmp_path / "run", *keys, "train.max_steps=4")
    assert read_manifest(run / "result").template == TagTemplate()
    assert read_manifest(run_sft(tmp_path / "new", *keys) / "result").template != TagTemplate()
