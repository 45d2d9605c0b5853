from collections import Counter

import pytest
import torch
import transformers

from gpt.errors import GraftError
from gpt.generate.engine import Engine, Request
from gpt.generate.sampling import Sampler, Sampling
from tests.helpers import ASCII, random_model


@torch.no_grad()
def greedy_without_cache(model, prompt, count):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and tokens[-1] != ASCII.end_id:
        tokens.append(model(torch.tensor([tokens]))[0, -1, : ASCII.vocab_size].argmax().item())
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    "switches", [{"kv_heads": 2}, {"positions": "learned"}, {"positions": "sinusoidal"}]
)
def test_sequences_that_come_and_go_get_the_tokens_they_would_alone(switches):
    model = random_model(tied_head=False, **switches)
    sizes = [(1, 9), (60, 12), (7, 2), (30, 1), (12, 20), (3, 5)]
    requests = [Request(torch.randint(90, (n,)).tolist(), Sampling(new, 0)) for n, new in sizes]
    for request, result in zip(
        requests, Engine(model, ASCII, slots=3).complete(requests), strict=True
    ):
        assert result.tokens == greedy_without_cache(
            model, request.prompt, request.sampling.max_new_tokens
        )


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
    ("top_k", "top_p", "temperature"),
    [(5, 1, 1), (0, 0.7, 0.6), (9, 0.8, 2), (0, 0.9, 30), (0, 1, 0.5)],
)
def test_sampling_follows_the_distribution_of_transformers(top_k, top_p, temperature):
    torch.manual_seed(0)
    logits = 3 * torch.randn(400)
    expected = logits[None] / temperature
    expected = transformers.TopKLogitsWarper(top_k or 400)(None, expected)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected)[0].softmax(0)
    sampler = Sampler(Sampling(1, temperature, top_k, top_p, seed=0))
    counts = Counter(sampler.choose(logits, []) for _ in range(2000))
    assert expected[list(counts)].min() > 0
    assert max(abs(counts[token] / 2000 - expected[token]) for token in range(400)) < 0.04
