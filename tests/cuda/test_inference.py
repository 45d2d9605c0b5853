"""Evaluation and serving on the simulated card give the CPU's scores and tokens."""

import json
import random
from contextlib import nullcontext
from functools import partial

import openai
import pytest
import torch

from adapters.answering.assistant import Assistant
from gpt.device.hardware import GIB
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.model.shape import PRESETS, Shape
from gpt.model.store import StoredModel, open_model
from gpt.model.transformer import empty_model
from tests.cuda import running
from tests.cuda.test_training import FELL_BACK, graphs_that_do_nothing
from tests.helpers import ASCII, greedy_without_cache
from tests.serving import peft_adapter, serving
from tests.simulated_card import environment
from tests.simulated_card.card import card


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("adapters")
    models = {name: peft_adapter(base, folder / name, seed) for seed, name in enumerate("ab")}
    return folder, models | {None: open_model(base).load()}


def answer(base, folder, asked, compiled, fault=nullcontext):
    assistant = Assistant(base, "float32")
    assistant.engine.slots = 4
    models = {name: assistant.load_adapter(name and folder / name) for name, _, _ in asked}
    requests = [Request(p, Sampling(count, 0), models[name].adapter) for name, p, count in asked]
    with fault():
        if compiled:
            assistant.engine.decode.compile()
        tokens = [generation.tokens for generation in assistant.engine.complete(requests)]
    decode = assistant.engine.decode
    return tokens, decode.is_compiled, len(decode._graphs.graphs)


def wrong_step():
    def compile(function, **_):
        return lambda *inputs: function(*inputs) * torch.linspace(0.5, 1.5, 32, device="cuda")

    return running.patch.object(torch, "compile", compile)


@pytest.mark.parametrize(
    ("compiled", "fault", "expected"),
    [
        (False, nullcontext, (False, True)),
        (True, nullcontext, (True, True)),
        (True, wrong_step, (False, True)),
        (False, graphs_that_do_nothing, (False, False)),
    ],
)
def test_a_mixed_batch_gets_pefts_tokens_from_whichever_fast_paths_are_right(
    on_card, base, adapters, compiled, fault, expected
):
    (folder, models), chance = adapters, random.Random(0)
    asked = [
        (name, chance.choices(range(90), k=chance.randrange(1, 80)), chance.randrange(2, 9))
        for name in chance.choices(list(models), k=12)
    ]
    tokens, is_compiled, graphs = on_card(answer, base, folder, asked, compiled, fault)
    assert tokens == [greedy_without_cache(models[name], *request) for name, *request in asked]
    assert (is_compiled, graphs > 0) == expected


@pytest.mark.parametrize("task", ["qa", "perplexity"])
def test_evaluation_gives_the_cpus_scores(on_card, graft, base, adapters, sft_keys, corpus, task):
    data = (sft_keys[0] if task == "qa" else corpus).partition("=")[2]
    command = ["eval", base, "--task", task, "--data", data, "--limit=8", "--json"]
    command += ["--adapter", adapters[0] / "a"]
    outcome = on_card(running.graft, command)
    assert outcome.total["launches"] > 50
    assert FELL_BACK not in outcome.errors
    assert json.loads(outcome.output) == pytest.approx(json.loads(graft(*command)[1]), rel=1e-4)


def test_a_compiled_server_answers_as_the_cpu_does(graft, base, adapters):
    options = ["--adapters", adapters[0], "--dtype=float32", "--compile", "--no-page"]
    with serving(base, *options, **environment()) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        ask = partial(client.chat.completions.create, temperature=0, max_tokens=12)
        for name in "ab":
            reply = ask(model=name, messages=[{"role": "user", "content": "Hello"}])
            command = [
                "generate",
                base,
                "Hello",
                "--adapter",
                adapters[0] / name,
                "--temperature=0",
            ]
            expected = graft(*command, "--max-new-tokens=12", "--dtype=float32")[1]
            assert reply.choices[0].message.content.strip() == expected.strip()


def evaluate_long_prompts(base, preset):
    shape = Shape(**PRESETS[preset])

    def load(_, dtype, device, linear):
        return empty_model(shape).to(dtype).to_empty(device=device).eval()

    card.computes, card.peak = False, card.used
    valueless = running.patch("gpt.device.fast_paths._largest_error", lambda *_: 0.0)
    with running.patch.object(StoredModel, "load", load), valueless:
        engine = Assistant(base, "float32").engine
        prompts = (random.Random(n).choices(range(ASCII.end_id), k=2000) for n in range(18))
        answers = engine.complete(Request(prompt, Sampling(12, 0)) for prompt in prompts)
    return [len(generation.tokens) for generation in answers], card.peak


def test_the_500m_model_is_evaluated_on_long_prompts_within_11_gib(on_card, base):
    lengths, peak = on_card(evaluate_long_prompts, base, "500m")
    assert lengths == [12] * 18
    assert 3 * GIB < peak <= 11 * GIB


def little_memory():
    return running.patch("gpt.generate.weights.free_memory", lambda _: 1)


def test_a_model_too_large_for_fp32_weights_is_still_scored_in_fp32(on_card, graft, base, corpus):
    command = ["eval", base, "--task=perplexity", "--data", corpus.partition("=")[2], "--json"]
    command += ["--limit=4"]
    exact, rounded = (json.loads(graft(*command, *more)[1]) for more in ([], ["--dtype=bfloat16"]))
    narrow = json.loads(on_card(running.graft, command, little_memory).output)
    assert 0 < abs(narrow["loss"] - exact["loss"]) < min(2e-4, abs(rounded["loss"] - exact["loss"]))
