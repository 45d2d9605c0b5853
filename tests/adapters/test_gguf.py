"""Exports for a laptop, run by llama.cpp and, where it is installed, by Ollama."""

import json
import os
import shutil
import subprocess
import time

import gguf
import httpx
import peft
import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from adapters.manifest import Manifest
from adapters.tasks.parsing.chats import read_functions, read_messages
from adapters.tasks.tools import with_functions
from gpt.chat.calls import Function
from gpt.chat.messages import Message
from gpt.chat.tags import TagTemplate
from gpt.errors import GraftError
from gpt.export.ollama import go_template
from gpt.tokenizer import ImportedTokenizer
from launch.toy_data import python_documents
from tests.architectures import checkpoint
from tests.chat_models import chat_model, published_template
from tests.helpers import ASCII, execute, free_port, random_model, save_model
from tests.llama_cpp import continuation, llama_server, needs_llama_cpp

PROSE = "\n".join(python_documents())[:20_000]
TEXT = f"IT'S 1234567 o'clock,  (they)   say:\n\n\tthe café's 漢 🌱 <think>.\n{PROSE[-1500:]}"
PROMPT = list(range(30, 50))


def pieces_like(name):
    """A small SentencePiece vocabulary, with the steps that each family's tokenizer.json has."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = blanks = normalizers.Replace(" ", "▁")
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, special_tokens=fixed)
    backend.train_from_iterator([*PROSE.splitlines(), *["    "] * 99], trainer)
    vocabulary = backend.get_vocab()
    # As in converted vocabularies, every way to make a piece of two others is a merge.
    splits = ((p[:n], p[n:]) for p in sorted(vocabulary, key=vocabulary.get) for n in range(len(p)))
    merges = [split for split in splits if all(part in vocabulary for part in split)]
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    if name == "llama2":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), blanks])
    elif name == "gemma":
        backend.normalizer = blanks
        backend.pre_tokenizer = transformers.GemmaTokenizer().backend_tokenizer.pre_tokenizer
        backend.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in ("▁▁", "\n\n")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first", split=name == "split")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([*fixed[:3], "[INST]"])
    return ImportedTokenizer(backend.to_str(), 2, [1])


def export(graft, model, out, *options):
    code, _, errors = graft("export", model, "--format=gguf", "--out", out, *options)
    assert code == 0, errors
    return out


def distance(post, theirs, prompt=PROMPT):
    """The largest difference between the log-probabilities of the ten likeliest next tokens."""
    (reply,) = post("/completion", prompt=prompt, n_predict=1, n_probs=10, logit_bias=[[40, 99]])[
        "completion_probabilities"
    ]
    expected = theirs(torch.tensor([prompt])).logits[0, -1].log_softmax(0).tolist()
    return max(abs(top["logprob"] - expected[top["id"]]) for top in reply["top_logprobs"])


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "is_chat"), [("llama2", True), ("mistral", False), ("mistral", True), ("gemma", True)]
)
def test_sentencepiece_gives_the_same_ids_and_text(graft, tmp_path, name, is_chat):
    tokenizer = pieces_like(name)
    model = save_model(random_model(vocab_size=tokenizer.vocab_size), tmp_path / "model", tokenizer)
    text, theirs = TEXT, tokenizers.Tokenizer.from_str(tokenizer.definition)
    if is_chat:
        Manifest().write(model)
        text = f"[INST] {TEXT}</s>[INST]again"
    with llama_server(export(graft, model, tmp_path / "a.gguf")) as post:
        ids = post("/tokenize", content=text, add_special=True)["tokens"]
        assert ids == theirs.encode(text).ids
        assert TEXT in post("/detokenize", tokens=ids)["content"]


def test_pieces_that_are_split_into_words_first_are_refused(graft, tmp_path):
    tokenizer = pieces_like("split")
    model = save_model(random_model(vocab_size=tokenizer.vocab_size), tmp_path / "model", tokenizer)
    errors = graft("export", model, "--format=gguf", "--out", tmp_path / "a.gguf")[2]
    assert "would split text differently" in errors


@needs_llama_cpp
@pytest.mark.parametrize("layers", [5, 62])  # llama.cpp scales attention by the number of layers
def test_gemma_runs_beyond_its_window(graft, tmp_path, layers):
    tokenizer = pieces_like("gemma")
    theirs = checkpoint(tmp_path / "model", "gemma3_text", tokenizer, num_hidden_layers=layers)
    with llama_server(export(graft, tmp_path / "model", tmp_path / "a.gguf")) as post:
        assert distance(post, theirs) < 0.02


@needs_llama_cpp
def test_mistrals_context_is_its_window_there(graft, tmp_path):
    linear = {"rope_type": "linear", "factor": 4.0}
    theirs = checkpoint(tmp_path / "m", "mistral", sliding_window=32, rope_scaling=linear)
    errors = graft("export", tmp_path / "m", "--format=gguf", "--out", tmp_path / "a.gguf")[2]
    assert "its context is 32 there" in errors
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["llama.context_length"].contents() == 32
    with llama_server(tmp_path / "a.gguf") as post:
        assert distance(post, theirs) < 0.01


def test_unevenly_spaced_global_layers_are_refused(graft, tmp_path):
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    checkpoint(tmp_path / "m", "gemma3_text", layer_types=kinds)
    errors = graft("export", tmp_path / "m", "--format=gguf", "--out", tmp_path / "a.gguf")[2]
    assert "evenly spaced" in errors


@needs_llama_cpp
@pytest.mark.parametrize(
    ("dtype", "block", "head", "odd", "error"),
    [
        ("bfloat16", "BF16", "BF16", "BF16", 0.1),
        ("Q8_0", "Q8_0", "Q8_0", "F16", 0.2),
        ("q4_0", "Q4_0", "Q8_0", "F16", 1.5),
    ],
)
def test_smaller_types(graft, tmp_path, dtype, block, head, odd, error):
    theirs = checkpoint(tmp_path / "m", "qwen3", intermediate_size=40, use_sliding_window=False)
    path = export(graft, tmp_path / "m", tmp_path / "a.gguf", f"--dtype={dtype}")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    names = ("blk.0.ffn_up", "output", "blk.0.ffn_down", "output_norm")
    assert [kinds[f"{name}.weight"] for name in names] == [block, head, odd, "F32"]
    with llama_server(path) as post:
        assert distance(post, theirs) < error


def with_adapter(folder, family, **settings):
    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules="all-linear", **settings)
    model = peft.get_peft_model(checkpoint(folder / "m", family, sliding_window=32), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder / "adapter")
    return model.eval(), ["--adapter", folder / "adapter", "--separate"]


@needs_llama_cpp
@pytest.mark.parametrize(("family", "is_rslora"), [("mistral", True), ("gemma3_text", False)])
def test_a_separate_adapter_gives_what_it_does_in_peft(graft, tmp_path, family, is_rslora):
    theirs, options = with_adapter(tmp_path, family, use_rslora=is_rslora)
    path = export(graft, tmp_path / "m", tmp_path / "a.gguf", *options)
    with llama_server(path, "--lora", tmp_path / "a-lora.gguf") as post:
        assert distance(post, theirs) < 0.02
        with theirs.disable_adapter():
            assert distance(post, theirs) > 0.2
    assert "\nADAPTER ./a-lora.gguf\n" in (tmp_path / "a.Modelfile").read_text()


def test_dora_must_be_merged(graft, tmp_path):
    _, options = with_adapter(tmp_path, "mistral", use_dora=True)
    command = ["export", tmp_path / "m", "--format=gguf", "--out", tmp_path / "a.gguf"]
    assert "no DoRA adapters" in graft(*command, *options)[2]


def test_the_files_beside_a_model_replace_none_of_the_users(graft, tmp_path):
    _, options = with_adapter(tmp_path, "mistral")
    for name in ("a-lora.gguf", "a.Modelfile"):
        (tmp_path / name).write_text("mine")
    command = ["export", tmp_path / "m", "--format=gguf", "--out", tmp_path / "a.gguf"]
    assert "a-lora.gguf exists already" in graft(*command, *options)[2]
    assert "Graft's version is a.new.Modelfile" in graft(*command)[2]
    assert {(tmp_path / name).read_text() for name in ("a-lora.gguf", "a.Modelfile")} == {"mine"}


@needs_llama_cpp
def test_every_end_id_and_the_sampling_defaults_are_carried_over(graft, tmp_path):
    theirs = checkpoint(tmp_path / "m", "qwen3", use_sliding_window=False)
    tokens = theirs.generate(torch.tensor([PROMPT]), max_new_tokens=3)[0, len(PROMPT) :].tolist()
    own = {"eos_token_id": [tokens[-1], ASCII.end_id], "temperature": 0.5, "top_k": 7}
    (tmp_path / "m" / "generation_config.json").write_text(json.dumps(own | {"do_sample": True}))
    with llama_server(export(graft, tmp_path / "m", tmp_path / "a.gguf")) as post:
        reply = continuation(post, PROMPT, 20)
        assert (reply["stop_type"], reply["tokens"]) == ("eos", tokens)
        assert reply["generation_settings"]["top_k"] == 7
    lines = (tmp_path / "a.Modelfile").read_text().splitlines()
    stops = [f'stop "{ASCII.decode([end])}"' for end in own["eos_token_id"]]
    for parameter in (*stops, "temperature 0.5", "top_k 7", "repeat_penalty 1.0"):
        assert f"PARAMETER {parameter}" in lines
    graft("export", tmp_path / "m", "--format=hf", "--out", tmp_path / "hf")
    config = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert set(config.eos_token_id) == set(own["eos_token_id"])
    assert (config.do_sample, config.temperature, config.top_k) == (True, 0.5, 7)


def renderer(name):
    """One of the published templates that come with TRL, as transformers renders it."""
    backend = tokenizers.Tokenizer.from_str(ASCII.definition)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    template = published_template(name)

    def render(messages):
        if name == "gemma" and messages[0].role == "system":
            raise GraftError("System role not supported")
        chat = [message._asdict() for message in messages]
        return tokenizer.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=True, tokenize=False
        )

    return render


def test_the_go_template_has_what_surrounds_each_role():
    template = go_template(renderer("mistral_7b_v0_3"), "<s>")
    assert '$.System $last }}{{ "</s>[INST] " }}{{ $.System }}{{ "\\n\\n" }}\n' in template
    assert "<s>" not in template
    folded = '{{ "<start_of_turn>user\\n" }}{{ $.System }}{{ "\\n\\n" }}\n'
    assert folded in go_template(renderer("gemma"), "<s>")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A server of its own on loopback: its address, and the environment that names it."""
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    home, host = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=env, stderr=subprocess.DEVNULL) as server:
        try:
            while execute("ollama", "list", env=env, check=False).returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield f"http://{host}", env
        finally:
            server.terminate()


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "mistral_7b_v0_3", "gemma3"])
def test_ollama_renders_what_transformers_does(graft, ollama, tmp_path, name):
    (address, env), folder = ollama, chat_model(tmp_path / "model", name)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    export(graft, folder, tmp_path / "a.gguf")
    execute("ollama", "create", "probe", "-f", tmp_path / "a.Modelfile", env=env)
    turns = [Message(("user", "assistant")[n % 2], f'turn "{n}"') for n in range(5)]
    system = Message("system", "Be brief.")
    for chat in (turns[:1], turns, [system, turns[0]], [system, *turns]):
        body = {"model": "probe", "messages": [m._asdict() for m in chat], "stream": False}
        body["_debug_render_only"] = True
        reply = httpx.post(f"{address}/api/chat", json=body, timeout=60, trust_env=False).json()
        text = theirs.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False
        )
        assert reply["_debug_info"]["rendered_template"] == text.removeprefix(
            theirs.bos_token or ""
        )


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_a_published_chat_model_answers_and_stops_in_llama_cpp(graft, tmp_path, dtype):
    path = export(
        graft, "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "a.gguf", f"--dtype={dtype}"
    )
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with llama_server(path) as post:
        (choice,) = post("/v1/chat/completions", messages=chat, temperature=0)["choices"]
    assert choice["message"]["content"] == "The capital of France is Paris."
    assert choice["finish_reason"] == "stop"


@needs_llama_cpp
def test_llama_cpp_writes_tools_and_calls_as_grafts_own_template_does(graft, tmp_path):
    folder = save_model(random_model(qk_norm=False, context=1024), tmp_path / "model")
    Manifest().write(folder)
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tools = [Function("half", "Halves a number.", schema).as_tool()]
    call = {"id": "1", "type": "function", "function": {"name": "half", "arguments": '{"n": 8}'}}
    chat = [
        {"role": "user", "content": "Halve 8."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "4"},
    ]
    with llama_server(export(graft, folder, tmp_path / "a.gguf")) as post:
        text = post("/apply-template", messages=chat, tools=tools)["prompt"]
    messages = with_functions(read_messages(chat), read_functions(tools))
    assert text == ASCII.decode(TagTemplate().prompt(messages, ASCII))
