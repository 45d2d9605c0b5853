"""Quantized and sharded models on the simulated card."""

import pytest

from adapters.answering.assistant import Assistant
from gpt.generate.request import Request
from gpt.generate.sampling import Sampling
from gpt.generate.weights import Int8Linear
from gpt.model.loading.compressed import Nf4Linear
from gpt.model.store import open_model
from tests.cuda import running
from tests.cuda.conftest import process_with
from tests.cuda.test_counts import peak_and_plan
from tests.cuda.test_training import BF16, FELL_BACK
from tests.helpers import SFT_RECIPE, curve, greedy_without_cache, run_sft
from tests.published_shapes import write_config


@pytest.mark.parametrize("name", ["qwen2.5-7b", "qwen3-8b"])
def test_qlora_trains_7b_and_8b_at_context_4096_within_11_gib(on_card, tmp_path, name):
    line = f"qlora-7b model.base={write_config(tmp_path, name)} train.batch_tokens=8192"
    assert 7 < peak_and_plan(on_card, line, "3080ti", 1) <= 11


def test_a_32b_model_trains_lora_under_zero_3_on_eight_24_gb_cards(tmp_path):
    line = f"lora-instruction model.base={write_config(tmp_path, 'qwen2.5-32b')} zero.stage=3"
    line += " train.activation_checkpointing=true data.max_length=4096 train.batch_tokens=32768"
    with process_with("3090", 8) as call:
        assert 8 < peak_and_plan(call, f"{line} train.sample_tokens=0", "3090", 8) <= 23


def test_qlora_in_a_compiled_graph_learns_what_the_cpu_does(on_card, tmp_path, sft_keys):
    keys = [*sft_keys, "model.quantize=nf4"]
    command = ["sft", "--config", SFT_RECIPE, f"run.dir={tmp_path / 'card'}", *keys]
    outcome = on_card(running.graft, [*command, BF16, "train.compile=true"])
    assert FELL_BACK not in outcome.errors
    assert min(step["launches"] for step in outcome.steps) < 100
    expected = curve(run_sft(tmp_path / "cpu", *keys))
    assert curve(tmp_path / "card") == pytest.approx(expected, abs=0.02)


def answer(base, quantize, prompt):
    engine = Assistant(base, "float32", quantize=quantize).engine
    engine.decode.compile()
    (generation,) = engine.complete([Request(prompt, Sampling(8, 0))])
    return generation.tokens, engine.decode.is_compiled, len(engine.decode._graphs.graphs)


@pytest.mark.parametrize(("quantize", "linear"), [("nf4", Nf4Linear), ("int8", Int8Linear)])
def test_quantized_decoding_is_one_graph(on_card, base, quantize, linear):
    expected = greedy_without_cache(open_model(base).load(linear=linear), [5, 6, 7], 8)
    assert on_card(answer, base, quantize, [5, 6, 7]) == (expected, True, 1)
