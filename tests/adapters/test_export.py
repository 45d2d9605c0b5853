import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from tokenizers import Regex, pre_tokenizers

from adapters.answering.assistant import Assistant
from gpt.chat.messages import Message
from gpt.chat.tags import TagTemplate
from gpt.export.pre_tokenizers import LLAMA3_PATTERN
from gpt.generate.engine import Engine
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.model.shape import GPT2_SWITCHES
from gpt.model.store import open_model
from gpt.tokenizer import CharTokenizer, ImportedTokenizer, load_tokenizer
from tests.architectures import OPTIONS, checkpoint
from tests.helpers import ASCII, execute, random_model, run_sft, save_model, stored_weights
from tests.llama_cpp import continuation, llama_server, needs_llama_cpp
from tests.serving import peft_adapter

FAMILIES = {
    "qwen3": {"kv_heads": 2, "head_size": 16},
    "qwen2": {"qk_norm": False, "qkv_bias": True, "tied_head": False},
    "llama": {"qk_norm": False, "kv_heads": 2},
    "gpt2": GPT2_SWITCHES | {"qkv_bias": False, "tied_head": False},
}
TOKENS = torch.arange(40)[None]
TEXT = "IT'S 1234567 o'clock,  (they) say:\n\n\tthe café's 漢 sign <think>.\n"


def tokenizer_like(name):
    """A small byte-level vocabulary, whose merges cross every border between two ways to split."""
    if name == "char":
        return CharTokenizer.fit([TEXT])
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, max_token_length=4)
    backend.train_from_iterator([TEXT], trainer)
    backend.decoder = tokenizers.decoders.ByteLevel()
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    llama3 = [pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"), backend.pre_tokenizer]
    qwen2 = transformers.Qwen2Tokenizer().backend_tokenizer
    steps = {
        "gpt-2": [words],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), words],
        "qwen2": [qwen2.pre_tokenizer],
        "llama-bpe": llama3,
        "dbrx": llama3,
        "whole numbers": [pre_tokenizers.Digits(), words],
        "punctuation": [pre_tokenizers.Punctuation(), words],
        "prefix space": [pre_tokenizers.ByteLevel(add_prefix_space=True)],
        "unsplit": [backend.pre_tokenizer],
    }
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps[name])
    backend.normalizer = qwen2.normalizer if name == "qwen2" else None
    backend.model.ignore_merges = name == "llama-bpe"
    backend.add_tokens(["<think>"])
    backend.add_special_tokens(["<|endoftext|>"])
    return ImportedTokenizer(backend.to_str(), backend.token_to_id("<|endoftext|>"))


def model_with(tokenizer, folder, family="qwen3"):
    model = random_model(**FAMILIES[family], vocab_size=tokenizer.vocab_size)
    return save_model(model, folder, tokenizer)


@torch.no_grad()
def logits_of(model, adapter=None):
    assistant = Assistant(model, "float32")
    assistant.multi_lora.select_for_all(assistant.load_adapter(adapter).adapter)
    return assistant.model(TOKENS)[..., : assistant.tokenizer.vocab_size]


def assert_same_logits(theirs, ours):
    torch.testing.assert_close(theirs(TOKENS).logits.detach(), ours, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_stock_shape_gives_the_same_logits_in_transformers(graft, tmp_path, family):
    tokenizer = tokenizer_like("qwen2") if family == "qwen2" else ASCII
    model = model_with(tokenizer, tmp_path / "model", family)
    assert graft("export", model, "--format=hf", "--out", tmp_path / "hf")[0] == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert theirs.config.model_type == family
    assert_same_logits(theirs, logits_of(model))
    torch.testing.assert_close(logits_of(tmp_path / "hf"), logits_of(model))


@pytest.mark.parametrize("family", [*OPTIONS, "gemma3"])
def test_sliding_windows_survive_an_export(graft, tmp_path, family):
    tokenizer, out = tokenizer_like("qwen2" if family == "qwen2" else "smollm"), tmp_path / "hf"
    original = checkpoint(tmp_path / "model", family, tokenizer)
    assert graft("export", tmp_path / "model", "--format=hf", "--out", out)[0] == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same_logits(theirs, original(TOKENS).logits.detach())
    assert transformers.AutoTokenizer.from_pretrained(out).encode(TEXT) == tokenizer.encode(TEXT)
    assert open_model(out).shape == open_model(tmp_path / "model").shape


def test_weights_that_do_not_fit_their_shape_are_not_exported(graft, tmp_path):
    model, wider = (save_model(random_model(width=n), tmp_path / str(n)) for n in (32, 64))
    shutil.copy(wider / "model.safetensors", model)
    assert (
        "do not fit the shape" in graft("export", model, "--format=hf", "--out", tmp_path / "o")[2]
    )


@pytest.mark.parametrize("placing", ["--merge", "--separate"])
def test_a_model_pretrained_here_runs_with_its_adapter_and_template_elsewhere(
    graft, tmp_path, demo, placing
):
    base, adapter = demo[0] / "base", demo[0] / "adapters" / "qa"
    assert (
        graft("export", base, "--adapter", adapter, "--format=hf", placing, "--out", tmp_path)[0]
        == 0
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    if placing == "--separate":
        theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    assert_same_logits(theirs, logits_of(base, adapter))
    chat = [
        Message("system", "Hi"),
        Message("user", " a <|assistant|> {{ b }}\n"),
        Message("assistant", "c"),
        Message("user", "d"),
    ]
    rendered = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        [message._asdict() for message in chat], add_generation_prompt=True
    )
    assert rendered["input_ids"] == TagTemplate().encode(chat, open_model(base).tokenizer)[0]


@needs_llama_cpp
def test_a_model_pretrained_here_answers_the_same_in_llama_cpp(graft, tmp_path, demo):
    base, adapter, path = (
        demo[0] / "base",
        demo[0] / "adapters" / "instruction",
        tmp_path / "a.gguf",
    )
    assert graft("export", base, "--adapter", adapter, "--format=gguf", "--out", path)[0] == 0
    ours = graft(
        "generate", base, "Name the day after Friday.", "--adapter", adapter, "--temperature=0"
    )[1]
    prompt = "<|user|>\nName the day after Friday.\n<|assistant|>\n"
    with llama_server(path) as post:
        chat = [{"role": "user", "content": "Name the day after Friday."}]
        assert post("/apply-template", messages=chat)["prompt"] == prompt
        (reply,) = post("/v1/chat/completions", messages=chat, temperature=0)["choices"]
    assert reply["message"]["content"] == ours.strip() == "It is Saturday."
    assert reply["finish_reason"] == "stop"


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "vocabulary"),
    [
        ("qwen3", "gpt2"),
        ("llama", "HuggingFaceTB/SmolLM2-135M"),
        ("qwen2", "char"),
        ("gpt2", "char"),
    ],
)
def test_each_stock_shape_continues_the_same_in_llama_cpp(graft, tmp_path, family, vocabulary):
    prompt = "In 1984 the café's 漢 sign,  they say"
    tokenizer = CharTokenizer.fit([prompt]) if vocabulary == "char" else load_tokenizer(vocabulary)
    model = random_model(
        **FAMILIES[family] | {"vocab_size": tokenizer.vocab_size, "tied_head": False}
    )
    graft(
        "export",
        save_model(model, tmp_path / "model", tokenizer),
        "--format=gguf",
        "--out",
        tmp_path / "a.gguf",
    )
    (ours,) = Engine(model, tokenizer).complete(
        [Request(tokenizer.encode(prompt), Sampling(12, 0))]
    )
    assert len(set(ours.tokens)) > 1
    with llama_server(tmp_path / "a.gguf") as post:
        assert continuation(post, prompt, 12)["tokens"] == ours.tokens


def test_a_shape_with_no_stock_twin_says_so_and_nothing_is_overwritten(graft, tmp_path):
    odd = save_model(random_model(positions="sinusoidal"), tmp_path / "odd")
    assert "no stock model" in graft("export", odd, "--format=hf", "--out", tmp_path / "hf")[2]
    model = save_model(random_model(), tmp_path / "model")
    assert "exists already" in graft("export", model, "--format=hf", "--out", odd)[2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "odd"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_adapter_made_by_peft_elsewhere_loads(graft, tmp_path, family):
    model = save_model(random_model(**FAMILIES[family]), tmp_path / "model")
    graft("export", model, "--format=hf", "--out", tmp_path / "hf")
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2"
    )
    theirs = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), config
    ).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_logits(theirs, logits_of(model, tmp_path / "adapter"))


def test_merging_into_the_base_and_by_weight(graft, tmp_path, base, sft_keys):
    runs = {
        variant: run_sft(
            tmp_path / variant,
            *sft_keys,
            f"lora.variant={variant}",
            f"lora.rank={rank}",
            "optimizer.lr=0.01",
        )
        for variant, rank in (("lora", 2), ("rslora", 5), ("dora", 3))
    }
    for name, run in runs.items():
        graft("adapters", "merge", run, "--base", base, "--out", tmp_path / f"{name}-model")
        torch.testing.assert_close(
            logits_of(tmp_path / f"{name}-model"), logits_of(base, run), atol=1e-4, rtol=1e-4
        )
    both = ["adapters", "merge", runs["lora"], runs["rslora"], "--weight=0.7", "--weight=-0.2"]
    graft(*both, "--out", tmp_path / "sum")
    graft(*both, "--base", base, "--out", tmp_path / "sum-model")
    plain, first, second, summed = (
        stored_weights(m)
        for m in (base, *(tmp_path / f"{n}-model" for n in ("lora", "rslora", "sum")))
    )
    torch.testing.assert_close(
        summed, {n: 0.5 * w + 0.7 * first[n] - 0.2 * second[n] for n, w in plain.items()}
    )
    torch.testing.assert_close(
        logits_of(base, tmp_path / "sum"), logits_of(tmp_path / "sum-model"), atol=1e-4, rtol=1e-4
    )
    assert (
        "do not add up"
        in graft("adapters", "merge", runs["lora"], runs["dora"], "--out", tmp_path / "no")[2]
    )


@pytest.mark.parametrize("vocabulary", ["char", "gpt-2", "smollm", "qwen2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_reads_text_the_same_in_transformers(graft, tmp_path, family, vocabulary):
    tokenizer, out = tokenizer_like(vocabulary), tmp_path / "hf"
    model = model_with(tokenizer, tmp_path / "model", family)
    graft("export", model, "--format=hf", "--out", out)
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert theirs.encode(TEXT) == tokenizer.encode(TEXT)
    assert theirs.decode(theirs.encode(TEXT)) == TEXT
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(out), logits_of(model))
    torch.testing.assert_close(logits_of(out), logits_of(model), atol=1e-4, rtol=1e-4)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["gpt-2", "smollm", "qwen2", "llama-bpe", "dbrx"])
def test_each_known_pre_tokenizer_gives_the_same_ids_in_llama_cpp(graft, tmp_path, name):
    tokenizer, out = tokenizer_like(name), tmp_path / "a.gguf"
    graft("export", model_with(tokenizer, tmp_path / "model"), "--format=gguf", "--out", out)
    ids = execute("llama-tokenize", "-m", out, "--stdin", "--ids", "--no-escape", input=TEXT)
    assert json.loads(ids.stdout) == tokenizer.encode(TEXT)


@pytest.mark.parametrize("name", ["whole numbers", "punctuation", "prefix space", "unsplit"])
def test_an_unknown_pre_tokenizer_is_refused_for_gguf(graft, tmp_path, name):
    model = model_with(tokenizer_like(name), tmp_path / "model")
    errors = graft("export", model, "--format=gguf", "--out", tmp_path / "a.gguf")[2]
    assert "would split text differently" in errors
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float16", 0.02)])
def test_a_separate_adapter_runs_on_the_export_and_on_the_original(
    graft, tmp_path, sft_keys, dtype, error
):
    base, out = save_model(random_model(), tmp_path / "base"), tmp_path / "hf"
    run = run_sft(tmp_path / "run", *sft_keys, f"model.base={base}", "optimizer.lr=0.01")
    placing = ["--separate", f"--dtype={dtype}", "--out", out]
    graft("export", base, "--adapter", run, "--format=hf", *placing)
    for model in (out, base):
        ours = logits_of(model, out / "adapter")
        torch.testing.assert_close(ours, logits_of(base, run), atol=error, rtol=0)
    other = save_model(random_model(seed=1), tmp_path / "other")
    graft("export", other, "--format=hf", "--out", tmp_path / "other-hf")
    shutil.copy(tmp_path / "other-hf" / "model.safetensors", out)
    assert "another base" in graft("generate", out, "a", "--adapter", run)[2]


@pytest.mark.filterwarnings("ignore:.*eva")
@pytest.mark.parametrize(
    "settings",
    [
        *({"init_lora_weights": how} for how in ("gaussian", "eva", "orthogonal", "mica", "nora")),
        {"layers_to_transform": [1], "lora_dropout": 0.1, "use_rslora": True},
    ],
)
def test_each_allowed_peft_setting_gives_the_logits_of_peft(tmp_path, base, settings):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], **settings)
    theirs = peft.get_peft_model(open_model(base).load(), config).eval()
    for name, parameter in theirs.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            torch.nn.init.normal_(parameter, std=0.2)
    theirs.save_pretrained(tmp_path)
    expected = theirs(TOKENS).detach()[..., : ASCII.vocab_size]
    torch.testing.assert_close(logits_of(base, tmp_path), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("init_lora_weights", how) for how in ("astra", "pissa_niter_4", "OLoRA", "next year's")),
        ("kasa_config", {"beta": 0.1}),
        ("alpha_pattern", {"q_proj": 2}),
        ("bias", "all"),
        ("use_something_new", True),
    ],
)
def test_any_other_peft_setting_is_refused_by_name(graft, tmp_path, base, key, value):
    peft_adapter(base, tmp_path, 0)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {key: value}))
    assert f"uses peft's {key}=" in graft("generate", base, "a", "--adapter", tmp_path)[2]


@pytest.mark.parametrize("weight", ["nan", "inf", "1e300"])
def test_a_merge_that_would_not_be_finite_is_refused(graft, tmp_path, base, weight):
    peft_adapter(base, tmp_path / "a", 0)
    errors = graft(
        "adapters", "merge", tmp_path / "a", "--weight", weight, "--out", tmp_path / "b"
    )[2]
    assert "finite" in errors
    assert not (tmp_path / "b").exists()
