"""Gemma 3, whose layers differ in their sliding windows, on the simulated card."""

import pytest

from gpt.storage.run_folder import read_metrics
from tests.architectures import checkpoint
from tests.cuda import running
from tests.helpers import SFT_RECIPE, curve, run_sft


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_card_learns_what_the_cpu_does(on_card, tmp_path, sft_keys, method):
    checkpoint(tmp_path / "base", "gemma3_text")
    keys = [*sft_keys, f"model.base={tmp_path / 'base'}", f"method={method}", "train.max_steps=3"]
    cpu, card = run_sft(tmp_path / "cpu", *keys), tmp_path / "card"
    keys += [f"run.dir={card}", "train.precision=bfloat16", "train.compile=true"]
    outcome = on_card(running.graft, ["sft", "--config", SFT_RECIPE, *keys])
    assert "running without it" not in outcome.errors
    assert curve(card) == pytest.approx(curve(cpu), rel=0.01)
    ours, expected = ([row["grad_norm"] for row in read_metrics(run)] for run in (card, cpu))
    assert ours == pytest.approx(expected, rel=0.1)
