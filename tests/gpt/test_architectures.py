"""Gemma 3 and sliding windows, in every kind of attention, against transformers."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from adapters.answering.assistant import Assistant
from gpt.data.batches import Padding, Row, collate
from gpt.errors import GraftError
from gpt.generate import decoding
from gpt.generate.engine import CHUNK_TOKENS, Engine
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.model import huggingface
from gpt.model.huggingface import import_shape, import_weights
from gpt.model.shape import Shape
from gpt.model.store import open_model, read_tensors
from gpt.storage.run_folder import read_metrics
from tests.architectures import OPTIONS, WINDOW, checkpoint, config_of
from tests.helpers import ASCII, UncapturedGraphs, run_pretrain, run_sft
from tests.simulated_card import kernels  # noqa: F401  (a CPU has no variable-length attention)

TOKENS = torch.randint(90, (2, 40), generator=torch.Generator().manual_seed(0))


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its folder, and the model in transformers."""
    folder = tmp_path_factory.mktemp("gemma")
    return folder, checkpoint(folder, "gemma3_text", tie_word_embeddings=False)


@pytest.mark.parametrize("family", [*OPTIONS, "gemma3"])
@torch.no_grad()
def test_logits_match_transformers_beyond_the_window(tmp_path, family):
    theirs, stored = checkpoint(tmp_path, family), open_model(tmp_path)
    for length in (WINDOW, WINDOW + 1, 2 * WINDOW, 40):
        assert_close(stored.load()(TOKENS[:, :length]), theirs(TOKENS[:, :length]).logits)
    published = {"model_type": family, "rms_norm_eps": 1e-6} | config_of(family)
    assert import_shape(published) == stored.shape
    assert stored.shape.context == 512


@torch.no_grad()
def test_a_window_that_is_long_enough_for_strips(tmp_path):
    theirs, tokens = (
        checkpoint(tmp_path, "mistral", sliding_window=260),
        torch.randint(90, (1, 540)),
    )
    assert_close(open_model(tmp_path).load()(tokens), theirs(tokens).logits)


def test_what_a_gemma_config_leaves_out_is_what_transformers_takes():
    written_out = transformers.Gemma3TextConfig().to_dict()
    assert import_shape({"model_type": "gemma3_text"}) == import_shape(written_out)


def test_the_vision_tower_is_left_out_a_tensor_at_a_time_and_that_is_said_once(tmp_path, capsys):
    in_memory = checkpoint(tmp_path, "gemma3").state_dict()
    huggingface._note_vision_tower.cache_clear()
    stored, _ = open_model(tmp_path), open_model(tmp_path)
    assert capsys.readouterr().err.count("vision tower is left out") == 1
    config = json.loads((tmp_path / "config.json").read_text())
    for weights in (read_tensors(tmp_path / "model.safetensors"), in_memory):
        names = {ours for item in weights.items() for ours in import_weights(config, dict([item]))}
        assert names - {"lm_head.weight"} == dict(stored.load().named_parameters()).keys()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma2"}, "a gemma2 model, only gpt2, llama, .*gemma3"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type = yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_anything_else_is_refused_by_name(config, message):
    with pytest.raises(GraftError, match=message):
        import_shape({"model_type": "gemma3_text"} | config)


@pytest.mark.parametrize(
    "keys",
    [{"global_layers": [0]}, {"local_rope_theta": 9}, {"sliding_window": 4, "global_layers": [12]}],
)
def test_a_window_key_without_effect_is_refused(keys):
    with pytest.raises(ValueError, match=list(keys)[-1]):
        Shape(**keys)


@torch.no_grad()
def test_bf16_is_as_accurate_as_in_transformers(tmp_path):
    checkpoint(tmp_path, "gemma3_text").bfloat16().save_pretrained(tmp_path)
    exact, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
        for dtype in ("float32", "bfloat16")
    )
    ours, tokens = open_model(tmp_path).load(torch.bfloat16), torch.randint(90, (16, 40))
    errors = [(x - exact(tokens).logits).norm() for x in (ours(tokens), theirs(tokens).logits)]
    assert errors[0] < 1.05 * errors[1]
    x = torch.randn(50, 32).bfloat16()
    assert torch.equal(ours.model.norm(x), theirs.model.norm(x))


@settings(max_examples=20)
@given(
    shared=st.integers(0, 12),
    endings=st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=16), min_size=1, max_size=5),
)
def test_packed_examples_count_the_window_in_their_own_positions(gemma, shared, endings):
    model, texts = open_model(gemma[0]).load(), [[*range(shared), *ending] for ending in endings]
    rows = [Row(np.array(text, np.uint32), np.ones(len(text), bool)) for text in texts]
    alone = torch.cat([gemma[1](torch.tensor([text[:-1]])).logits[0] for text in texts])
    batch, padded = collate(rows), collate(rows, Padding(512, 28))
    packed = model(batch.tokens, **batch.layout)
    assert_close(packed, alone)
    varlen = model.half()(padded.tokens, **padded.layout)[: len(alone)]
    assert (varlen - alone).norm() < 0.02 * alone.norm()


def test_gradients_match_transformers(gemma):
    ours, theirs = open_model(gemma[0]).load().train(), gemma[1]
    ours.model.recompute_activations = True
    losses = ours(TOKENS[:, :-1], TOKENS[:, 1:]) / 78, theirs(TOKENS, labels=TOKENS).loss
    names = [name for name, _ in ours.named_parameters()]
    found, wanted = (
        torch.autograd.grad(loss, [model.get_parameter(name) for name in names])
        for loss, model in zip(losses, (ours, theirs), strict=True)
    )
    assert_close(found, wanted)


def assert_greedy_as_in_transformers(engine, theirs):
    opening = list(range(25))
    prompts = [[3], opening + [7] * 9, TOKENS[0, :5].tolist(), [*opening, 8], TOKENS[1].tolist()]
    results = engine.complete(Request(prompt, Sampling(14, 0)) for prompt in prompts)
    for prompt, result in zip(prompts, results, strict=True):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=14, do_sample=False)
        assert prompt + result.tokens == expected[0].tolist()
    assert results[3].reused == 25


@pytest.mark.parametrize(("chunk", "graphed"), [(1, False), (4, True), (256, False)])
def test_the_engine_writes_the_greedy_text_of_transformers(monkeypatch, gemma, chunk, graphed):
    monkeypatch.setitem(CHUNK_TOKENS, "cpu", chunk)
    monkeypatch.setattr(decoding, "CudaGraphs", UncapturedGraphs)
    engine = Engine(open_model(gemma[0]).load(), ASCII, slots=3, graphed=graphed)
    assert_greedy_as_in_transformers(engine, gemma[1])


def test_one_traced_block_decodes_for_local_and_global_layers(monkeypatch, gemma):
    """The trace is what could bake a window in, so no kernels are generated from it."""
    trace = torch.compile

    def only_trace(run, options, **settings):
        unguarded = {"guard_filter_fn": options["guard_filter_fn"]}
        return trace(run, backend=lambda graph, *_, **__: graph, options=unguarded, **settings)

    monkeypatch.setattr(torch, "compile", only_trace)
    monkeypatch.setattr(decoding, "CudaGraphs", UncapturedGraphs)
    engine = Engine(open_model(gemma[0]).load(), ASCII, slots=3, graphed=True)
    engine.decode.compile()
    assert engine.decode.is_compiled
    assert_greedy_as_in_transformers(engine, gemma[1])


@pytest.mark.parametrize("method", ["lora", "full"])
def test_gemma_learns_in_bf16_and_its_result_runs_in_transformers(
    graft, tmp_path, gemma, sft_keys, method
):
    keys = [f"model.base={gemma[0]}", f"method={method}", "train.precision=bfloat16"]
    run = run_sft(tmp_path / "run", *sft_keys, *keys, "optimizer.lr=0.01")
    losses = [row["loss"] for row in read_metrics(run) if "loss" in row]
    assert losses[-1] < 0.9 * losses[0]
    if method == "lora":
        base = transformers.AutoModelForCausalLM.from_pretrained(gemma[0])
        theirs, ours = peft.PeftModel.from_pretrained(base, run / "result"), (gemma[0], run)
    else:
        graft("export", run, "--format=hf", "--out", tmp_path / "hf")
        theirs, ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), (run,)
    assert_close(logits_of(*ours), theirs(TOKENS).logits)


@torch.no_grad()
def logits_of(model, adapter=None):
    assistant = Assistant(model, "float32")
    assistant.multi_lora.select_for_all(assistant.load_adapter(adapter).adapter)
    return assistant.model(TOKENS)


@pytest.mark.parametrize("family", ["gemma3_text", "gemma3"])
def test_an_adapter_that_peft_made_for_gemma_loads(tmp_path, family):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(checkpoint(tmp_path / "base", family), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    assert_close(logits_of(tmp_path / "base", tmp_path / "adapter"), theirs(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")  # those of the vision tower
def test_our_adapter_runs_in_peft_on_the_model_with_the_vision_tower(tmp_path, sft_keys):
    whole = checkpoint(base := tmp_path / "base", "gemma3")
    run = run_sft(tmp_path / "run", *sft_keys, f"model.base={base}", "optimizer.lr=0.01")
    mapping = {"^model.layers": "model.language_model.layers"}
    theirs = peft.PeftModel.from_pretrained(whole, run / "result", key_mapping=mapping)
    assert_close(logits_of(base, run), theirs(TOKENS).logits)


def test_a_model_with_a_window_pretrains_and_resumes(tmp_path, corpus):
    keys = [corpus, "model.sliding_window=4", "model.global_layers=[1]"]
    for _ in range(2):
        run_pretrain(tmp_path / "run", *keys)
    assert open_model(tmp_path / "run").shape.windows == [4, None, 4]
