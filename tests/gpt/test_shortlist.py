import numpy as np
import pytest
import torch

from gpt.config import TrainConfig
from gpt.data.batches import Row
from gpt.data.sampled_softmax import draw_shortlist, shortlist_size
from gpt.model.shape import PRESETS, Shape
from tests.helpers import curve, random_model, run_pretrain


def test_the_estimate_of_the_denominator_is_unbiased():
    model, row = random_model(), Row(np.array([5, 70]))
    tokens, targets = torch.tensor([[5]]), torch.tensor([[70]])
    # For one target, exp(loss) is the denominator over the target's own term.
    estimates = [
        model(tokens, targets, shortlist=draw_shortlist([row], 128, 40, seed)).exp().item()
        for seed in range(400)
    ]
    assert np.mean(estimates) == pytest.approx(model(tokens, targets).exp().item(), rel=0.04)


def test_a_shortlist_of_everything_is_the_exact_loss():
    model, row = random_model(), Row(np.arange(9))
    tokens, shortlist = torch.arange(9)[None], draw_shortlist([row], 128, 128, 0)
    sampled, exact = (model(tokens[:, :-1], tokens[:, 1:], shortlist=s) for s in (shortlist, None))
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, model.lm_head.weight) for loss in (sampled, exact))
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_no_preset_is_sampled(preset):
    assert (
        shortlist_size(
            Shape(**PRESETS[preset] | {"vocab_size": 128 if preset == "character" else 50257}),
            TrainConfig(batch_tokens=2048),
        )
        is None
    )


def test_sampled_training_learns_the_same_however_the_batch_is_cut(tmp_path, corpus):
    keys = [corpus, "data.tokenizer=gpt2", "model.layers=1", "optimizer.head_lr=0.1"]
    whole = curve(run_pretrain(tmp_path / "whole", *keys))
    assert curve(
        run_pretrain(tmp_path / "cut", *keys, "train.micro_batch=2", "zero.stage=3")
    ) == pytest.approx(whole, abs=1e-4)
    exact = curve(run_pretrain(tmp_path / "exact", *keys, "train.sampled_softmax=false"))
    assert whole != exact
    assert whole[0] == pytest.approx(exact[0], abs=1e-4)  # with equal logits, no draw can matter
    assert whole[-1] < whole[0] - 0.1
