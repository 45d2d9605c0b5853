import math
import re
import shutil
from functools import partial
from types import MethodType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch._inductor.utils import run_and_get_code

from adapters.config import LoraConfig
from adapters.lora.layers import add_lora
from gpt.data.batches import Padding, Row, collate, most_uneven_rows, split_evenly
from gpt.device.fast_paths import matches_plain
from gpt.errors import GraftError
from gpt.model import loss
from gpt.model.attention import as_bias, fused_attention
from gpt.model.positions import sinusoids
from gpt.model.shape import PRESETS, Shape
from gpt.model.store import open_model
from gpt.model.transformer import GPT, Block, count_parameters, empty_model
from gpt.train.objectives import NextTokenObjective
from tests.helpers import random_model, save_model
from tests.simulated_card import kernels  # noqa: F401  (a CPU has no variable-length attention)

SWITCHES = [
    {},
    {"kv_heads": 2, "tied_head": False, "head_size": 6},
    {"positions": "learned", "norm": "layer", "ffn": "gelu", "bias": True, "qkv_bias": True},
    {"positions": "sinusoidal", "ffn": "relu", "qk_norm": False},
]


def relative_error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("gpt2-124m", 124_439_808),
        ("classic-164m", 163_795_968),
        ("124m", pytest.approx(124e6, rel=0.01)),
        ("164m", pytest.approx(164e6, rel=0.01)),
        ("500m", pytest.approx(500e6, rel=0.01)),
    ],
)
def test_presets_have_their_size(preset, count):
    assert count_parameters(empty_model(Shape(**PRESETS[preset]))) == count


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
@pytest.mark.slow
def test_logits_match_transformers_on_published_weights(name):
    stored = open_model(name)
    text = "Grafting joins two plants,  so that 1,234 of them grow as one 🌱.\n\n" * 3
    ids = stored.tokenizer.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(stored.folder).encode(text)
    reference = transformers.AutoModelForCausalLM.from_pretrained(stored.folder, dtype="float32")
    tokens = torch.tensor([ids])
    error = relative_error(stored.load()(tokens), reference(tokens).logits)
    print(f"{name}: relative error {error:.1e}")
    assert error < 1e-4


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("mistral", {}),
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
    ],
)
@torch.no_grad()
def test_logits_match_transformers_in_each_family(tmp_path, family, options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 90}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **options)
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in reference.parameters():
        parameter.normal_(0, 0.4)
    reference.save_pretrained(tmp_path, max_shard_size="30KB")
    tokens = torch.randint(90, (2, 50))
    assert relative_error(open_model(tmp_path).load()(tokens), reference(tokens).logits) < 1e-5


def test_what_cannot_be_loaded_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(GraftError, match="cannot load a bert model"):
        open_model(tmp_path)
    transformers.GPT2Config().save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"a pickle")
    with pytest.raises(GraftError, match="pickles are never loaded"):
        open_model(tmp_path).load()


def test_a_newer_format_is_refused(tmp_path):
    folder = save_model(random_model(), tmp_path / "model")
    (folder / "graft-model.json").write_text('{"format_version": 99}')
    with pytest.raises(GraftError, match="upgrade Graft"):
        open_model(folder)


@pytest.mark.parametrize("switches", SWITCHES)
@given(texts=st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=12), min_size=1, max_size=8))
@torch.no_grad()
def test_packed_examples_see_their_own_beginning_and_nothing_else(switches, texts):
    model = random_model(layers=2, **switches)
    batch = collate([Row(np.array(text, np.uint32), np.ones(len(text), bool)) for text in texts])
    alone = torch.cat([model(torch.tensor([text[:-1]]))[0] for text in texts])
    torch.testing.assert_close(model(batch.tokens, **batch.layout), alone, atol=1e-4, rtol=1e-4)
    assert batch.targets.tolist() == [token for text in texts for token in text[1:]]


@pytest.mark.parametrize(
    ("length", "earlier", "masked"),
    [(256, 0, False), (601, 0, False), (390, 0, True), (300, 77, True)],
)
def test_attention_in_strips_is_attention(length, earlier, masked):
    torch.manual_seed(0)
    q = torch.randn(2, length, 4, 8, requires_grad=True)
    k, v = torch.randn(2, 2, earlier + length, 2, 8, requires_grad=True)
    visible = torch.ones(length, earlier + length, dtype=torch.bool).tril(earlier)
    if masked:
        visible[:, 1:] &= torch.rand(length, earlier + length - 1) < 0.7
    ours = fused_attention(q, k, v, mask=as_bias(visible, q.dtype) if masked else None)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)) / math.sqrt(8)
    weights = scores.where(visible, -torch.inf).softmax(-1)
    plain = torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(2, 2))
    found, wanted = ((x, *torch.autograd.grad(x.square().sum(), (q, k, v))) for x in (ours, plain))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_passage_is_computed_once_for_its_questions_on_one_rank():
    texts = [[passage] * 50 + [question] * 10 for question in range(5) for passage in (7, 8)]
    rows = [Row(np.array(text, np.uint32), np.arange(60) > 55) for text in texts]
    assert [collate(hand).tokens.numel() for hand in split_evenly(rows, 2)] == [50 + 5 * 9] * 2


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("switches", SWITCHES)
def test_chunked_loss_has_the_value_and_gradients_of_cross_entropy(
    monkeypatch, switches, recompute
):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 128 * 7)
    model = random_model(**switches).train()
    tokens, targets = torch.randint(90, (2, 3, 20))
    plain = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    expected = torch.autograd.grad(plain, list(model.parameters()))
    model.model.recompute_activations = recompute
    chunked = model(tokens, targets) / targets.numel()
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(torch.autograd.grad(chunked, list(model.parameters())), expected)


def test_sinusoids_follow_the_paper():
    angle = 5 / 10_000 ** (2 / 8)
    assert sinusoids(torch.tensor(5), 8)[2:4].tolist() == pytest.approx(
        [math.sin(angle), math.cos(angle)]
    )


def test_a_new_model_starts_as_the_identity_with_a_uniform_guess():
    model = GPT(Shape(layers=2, width=32, vocab_size=100, tied_head=False)).initialise()
    tokens = torch.randint(100, (2, 9))
    assert model(tokens, tokens).item() / 18 == pytest.approx(math.log(128))
    assert not model.model.layers[1].mlp.down_proj.weight.any()


def loss_and_gradients(model, batch):
    total = NextTokenObjective().loss(model, batch)
    return total.detach(), *torch.autograd.grad(total, list(model.parameters()))


@given(texts=st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=40), min_size=1))
def test_padding_and_variable_length_attention_change_no_loss_or_gradient(texts):
    model = random_model(layers=1, kv_heads=2, tied_head=False).half()
    rows = [Row(np.array(text, np.uint32), np.arange(len(text)) % 3 == 1) for text in texts]
    padded, plain = collate(rows, Padding(512, 40)), collate(rows)
    assert padded.tokens.numel() % 64 == 0
    assert padded.tokens.numel() < plain.tokens.numel() + 64  # what is shared is still there once
    fast, slow = (partial(loss_and_gradients, model, batch) for batch in (padded, plain))
    assert matches_plain("padding", fast, slow, torch.float16, model.device)


@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=25),
    hands=st.integers(1, 6),
    spare=st.integers(0, 9),
)
def test_no_hand_is_fuller_than_the_plan_expects(lengths, hands, spare):
    rows = [Row(np.zeros(length + 1, np.uint32)) for length in lengths]
    count, length = most_uneven_rows(sum(lengths) + spare, hands, max(lengths))
    fullest = max(sum(row.length for row in hand) for hand in split_evenly(rows, hands))
    assert fullest <= -(-count // hands) * (length + 1)  # lengths are whole, and rounded down


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_compiled_loss_keeps_no_fp32_copy_of_the_logits():
    logits, targets = torch.randn(30, 500).bfloat16(), torch.randint(500, (30, 1))
    found, (code,) = run_and_get_code(torch.compile(loss.fusable_cross_entropy), logits, targets)
    torch.testing.assert_close(found, loss.cross_entropy(logits, targets))
    assert re.findall(r"empty_strided_cpu\(\(30, 500\).*torch\.(\w+)", code) == ["bfloat16"]


@pytest.mark.slow
def test_an_adapters_block_traces_whole_and_once_for_all_padded_sizes():
    model = random_model(kv_heads=2)
    add_lora(model, LoraConfig(rank=2), "base")
    model.bfloat16().model.embed_tokens.register_forward_hook(lambda _, __, x: x.requires_grad_())
    torch.compiler.reset()
    forward = torch.compile(Block.forward, backend="aot_eager", dynamic=True, fullgraph=True)
    for block in model.model.layers:
        block.forward = MethodType(forward, block)
    for shared in (0, 50):
        for count in (3, 9, 20, 40):
            ids = [np.array([1] * shared + [n + 2] * 30, np.uint32) for n in range(count)]
            batch = collate([Row(row, row > 1) for row in ids], Padding(1024, 80))
            with torch.compiler.set_stance("default" if count == 3 else "fail_on_recompile"):
                assert NextTokenObjective().loss(model, batch).isfinite()
    torch.compiler.reset()


def test_log_probabilities_in_chunks_have_the_values_and_gradients_of_a_log_softmax(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 128 * 7)
    model, (tokens, targets), weights = random_model(), torch.randint(90, (2, 40)), torch.randn(40)
    plain = model(tokens[None])[0].log_softmax(1)[range(40), targets]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        chunked, _ = model.log_probabilities(model.hidden_states(tokens[None])[0], targets)
    assert all(shape[-1:] != (128,) for shape in kept), "no logits wait for the backward pass"
    found, wanted = (
        (x, *torch.autograd.grad(x @ weights, list(model.parameters()))) for x in (chunked, plain)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
