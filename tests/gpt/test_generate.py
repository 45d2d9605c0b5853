import random
from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gpt.errors import GraftError
from gpt.generate import decoding, weights
from gpt.generate import prefix_cache as prefixes
from gpt.generate.engine import CHUNK_TOKENS, Engine
from gpt.generate.kv_cache import cache_bytes
from gpt.generate.request import Request
from gpt.generate.sampling import Sampler, Sampling, choose
from gpt.generate.text import before_stop
from gpt.generate.weights import PackedInt8Linear, PackedLinear
from tests.helpers import ASCII, UncapturedGraphs, greedy_without_cache, random_model


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize(
    "switches", [{"kv_heads": 2}, {"positions": "learned"}, {"positions": "sinusoidal"}]
)
def test_sequences_that_come_and_go_get_the_tokens_they_would_alone(monkeypatch, switches, graphed):
    monkeypatch.setitem(CHUNK_TOKENS, "cpu", 5)
    monkeypatch.setattr(decoding, "CudaGraphs", UncapturedGraphs)
    model, opening = random_model(tied_head=False, **switches), list(range(25))
    sizes = [(1, 9), (60, 12), (7, 2), (30, 1), (12, 20), (3, 5), (0, 4), (0, 6), (44, 30)]
    requests = [
        Request(opening * (n % 2 == 0) + torch.randint(90, (n,)).tolist(), Sampling(new, 0))
        for n, new in sizes
    ]
    results = Engine(model, ASCII, slots=3, graphed=graphed).complete(requests)
    for request, result in zip(requests, results, strict=True):
        expected = greedy_without_cache(model, request.prompt, request.sampling.max_new_tokens)
        assert result.tokens == expected
    assert [result.reused for result in results] == [0, 0, 0, 25, 25, 0, 24, 24, 25]


def test_a_long_prompt_is_read_in_chunks_between_the_tokens_of_others(monkeypatch):
    monkeypatch.setitem(CHUNK_TOKENS, "cpu", 10)
    engine = Engine(favouring(3), ASCII)
    talker = engine.submit(Request([1], Sampling(100, 0)))
    engine.step()
    reader = engine.submit(Request([2] * 100))
    while not reader.tokens:
        engine.step()
    assert len(talker.tokens) == 11


def test_a_next_turn_reuses_its_conversation_within_a_memory_limit(monkeypatch):
    engine = Engine(favouring(3), ASCII)
    monkeypatch.setattr(
        prefixes, "MAX_BYTES", 50 * cache_bytes(engine.model.shape, torch.float32, 1, 1)
    )
    first, *_ = engine.complete([Request([n] * 30, Sampling(10, 0)) for n in (1, 2)])
    (second,) = engine.complete([Request([*first.window, 7], Sampling(10, 0))])
    engine.complete([Request([n] * 30, Sampling(10, 0)) for n in (4, 5)])
    assert (second.reused, [p.tokens[0] for p in engine.prefixes.kept]) == (39, [5, 4])


@torch.no_grad()
def test_the_loss_of_a_reference_is_the_models_and_changes_no_answer():
    model, prompt, reference = random_model(tied_head=False), [4, 5, 6], [9, 8, 7, 6]
    (result,) = Engine(model, ASCII).complete(
        [Request(prompt, Sampling(8, 0), reference=reference)]
    )
    logits = model(torch.tensor([prompt + reference[:-1]]))[0, 2:]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(reference), reduction="sum")
    assert result.reference_loss == pytest.approx(expected.item(), rel=1e-5)
    assert result.tokens == greedy_without_cache(model, prompt, 8)


@torch.no_grad()
def test_an_overflow_fails_its_own_request_and_not_the_slots_next():
    model = random_model(tied_head=False)
    model.model.embed_tokens.weight[0] = torch.inf
    requests = [
        Request([1] * 30 + [0]),
        Request([2] * 40, Sampling(6, 0)),
        Request([3], Sampling(6, 0)),
    ]
    broken, *others = Engine(model, ASCII, slots=2).complete([requests[i] for i in (0, 2, 1)])
    assert [one.finish_reason for one in (broken, *others)] == ["error", "length", "length"]


@given(st.text("abc", max_size=20), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_is_ever_shown(text, stops):
    shown, stopped, end = 0, False, 0
    while end < len(text) and not stopped:
        end += 1
        before, (shown, stopped) = shown, before_stop(text[:end], shown, stops)
        assert before <= shown
    found = [text[:end].index(stop) for stop in stops if stop in text[:end]]
    assert (stopped, shown if stopped else None) == (bool(found), min(found, default=None))
    assert stopped or not any(stop in text for stop in stops)


def test_penalties_act_on_the_answer_so_far():
    sampler = Sampler(Sampling(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25))
    for token in (0, 1, 1):
        sampler.accept(token)
    sampler.adjust(logits := torch.tensor([4.0, -1.0, 3.0]))
    assert logits.tolist() == [1.25, -3.0, 3.0]


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "error"),
    [
        (PackedLinear, 1e-5),
        (partial(PackedLinear, may_round=True), 1e-3),
        (PackedInt8Linear, 0.03),
    ],
)
@torch.no_grad()
def test_compact_weights_give_each_row_the_plain_product(kind, error, stored):
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("these kernels are for x86")
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(192, 40).to(stored).float(), torch.randn(3, 1, 192)
    x[0, 0, 5] = 1000  # as trained models have
    compact, expected = kind(linear), linear(x)
    assert ((compact(x) - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < error
    torch.testing.assert_close(compact(x)[1:], compact(x[1:]))
    torch.testing.assert_close(compact(x.repeat(9, 1, 1))[1:3], compact(x[1:]))  # another kernel
    assert (compact.weight - linear.weight).norm() / linear.weight.norm() < error


@pytest.mark.parametrize(
    "switches", [{"kv_heads": 2}, {"ffn": "gelu", "qkv_bias": True, "bias": True}]
)
@pytest.mark.parametrize(("int8", "error"), [(False, 1e-5), (True, 0.1)])
@torch.no_grad()
def test_a_compacted_model_gives_the_same_logits(monkeypatch, switches, int8, error):
    monkeypatch.setattr(weights, "SMALL_WIDTH", 0)
    model, tokens = random_model(**switches), torch.randint(90, (2, 9))
    expected = model(tokens)
    weights.compact_weights(model, int8)
    assert (model(tokens) - expected).norm() / expected.norm() < error


def test_a_seed_fixes_the_answer_whatever_else_is_in_the_batch():
    engine = Engine(random_model(), ASCII)
    first, second = (Request([5, 6], Sampling(20, 1.5, seed=seed)) for seed in (1, 2))
    other, together = engine.complete([second, first])
    assert engine.complete([first])[0].text == together.text != other.text


def favouring(token, **switches):
    model = random_model(tied_head=False, norm="layer", **switches)
    with torch.no_grad():
        model.model.norm.bias[0] = 100
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[token, 0] = 1
    return model


def test_padding_of_the_vocabulary_is_never_chosen():
    (result,) = Engine(favouring(127), ASCII).complete([Request([1], Sampling(30, seed=0))])
    assert max(result.tokens) < ASCII.vocab_size


def test_end_of_text_stops_and_is_not_shown():
    (result,) = Engine(favouring(ASCII.end_id), ASCII).complete([Request([1])])
    assert (result.text, result.finish_reason) == ("", "stop")


def test_the_window_slides_for_a_base_model_and_is_a_limit_otherwise():
    model = random_model(context=8, positions="learned", tied_head=False)
    engine, prompt = Engine(model, ASCII), list(range(20))
    (slid,) = engine.complete([Request(prompt, Sampling(30, 0), slide=True)])
    assert len(slid.tokens) == 30
    assert slid.tokens[:1] == greedy_without_cache(model, prompt[-8:], 1)
    assert slid.tokens[1:3] == greedy_without_cache(model, prompt[-6:] + slid.tokens[:1], 2)
    (stopped,) = engine.complete([Request(prompt[:5], Sampling(30, 0))])
    assert (len(stopped.tokens), stopped.finish_reason) == (4, "length")
    with pytest.raises(GraftError, match="20 tokens"):
        engine.submit(Request(prompt))


def test_cancelling_frees_the_slot_in_one_step():
    engine = Engine(favouring(3), ASCII, slots=1)
    first, second = engine.submit(Request([1])), engine.submit(Request([2]))
    engine.step()
    first.cancelled = True
    engine.step()
    assert (first.finish_reason, engine.running) == ("cancelled", [second])


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "temperature"),
    [
        (5, 1, 0, 1),
        (0, 0.7, 0, 0.6),
        (9, 0.8, 0.3, 2),
        (0, 0.9, 0, 30),
        (0, 1, 0, 0.5),
        (0, 1, 0.2, 3),
        (0, 0, 0, 1),
    ],
)
def test_sampling_follows_the_distribution_of_transformers(top_k, top_p, min_p, temperature):
    torch.manual_seed(0)
    logits = 3 * torch.randn(400)
    expected = logits[None] / temperature
    expected = transformers.TopKLogitsWarper(top_k or 400)(None, expected)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected)
    expected = transformers.MinPLogitsWarper(min_p)(None, expected)[0].softmax(0)
    sampler = Sampler(Sampling(1, temperature, top_k, top_p, min_p, seed=0))
    counts = Counter(choose(logits.repeat(2000, 1), [sampler] * 2000))
    assert expected[list(counts)].min() > 0
    assert max(abs(counts[token] / 2000 - expected[token]) for token in range(400)) < 0.04


@torch.no_grad()
def test_a_weight_past_the_range_of_fp16_is_not_rounded():
    linear, x = torch.nn.Linear(64, 8, bias=False), torch.randn(1, 64)
    linear.weight[0, 0] = 1e6
    torch.testing.assert_close(PackedLinear(linear, may_round=True)(x), linear(x))


def test_requests_wait_for_room_in_the_cache_and_still_get_their_tokens():
    model, chance = random_model(), random.Random(0)
    engine = Engine(model, ASCII, cache_budget=cache_bytes(model.shape, model.dtype, 4, 64))
    lengths = [5] * 9 + [100, 90] + [5] * 3
    prompts = [chance.choices(range(90), k=length) for length in lengths]
    answers = [engine.submit(Request(prompt, Sampling(6, 0))) for prompt in prompts]
    most = 0
    while engine.busy:
        engine.step()
        most = max(most, len(engine.running))
        assert engine.cache.bytes_for(1, 1) <= engine.cache_budget
    assert most == 4
    assert [a.tokens for a in answers] == [greedy_without_cache(model, p, 6) for p in prompts]


@pytest.mark.parametrize(("error", "is_trusted"), [(2**-7, True), (0.3, False)])
def test_a_deep_model_keeps_its_compiled_step_if_only_the_rounding_differs(
    monkeypatch, error, is_trusted
):
    def compiled(block, *inputs):
        out = block(*inputs)
        return out * (1 + error * torch.randn_like(out))

    monkeypatch.setattr("gpt.generate.decoding.AheadOfTime", lambda _: compiled)
    decode = Engine(random_model(layers=60).bfloat16(), ASCII).decode
    decode.compile()
    assert decode.is_compiled == is_trusted
