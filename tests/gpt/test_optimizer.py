"""Training through DeepSpeed against plain PyTorch loops that share no code with the trainer."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from gpt.config import PretrainConfig, ScheduleConfig
from gpt.recipes import load_config
from gpt.storage.run_folder import checkpoint_folder
from gpt.train.objectives import NextTokenObjective
from gpt.train.optim.rules import Arithmetic, Muon
from gpt.train.optim.schedule import rate_factor
from gpt.train.pretrain import pretraining_job
from tests.helpers import PRETRAIN_RECIPE, curve, last_tensors, run_pretrain, stored_weights

RATES = [
    "optimizer.lr=0.02",
    "optimizer.head_lr=0.01",
    "optimizer.vector_lr=0.01",
    "optimizer.betas=[0.8,0.95]",
]


class SvdMuon(torch.optim.Optimizer):
    """Newton-Schulz is a polynomial in the singular values; here it is applied to them directly."""

    def __init__(self, matrices):
        super().__init__(matrices, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        lr = self.param_groups[0]["lr"]
        for weight in self.param_groups[0]["params"]:
            velocity = self.state[weight]["v"] = 0.95 * self.state[weight].get("v", 0) + weight.grad
            u, s, vh = torch.linalg.svd(
                (weight.grad + 0.95 * velocity).double(), full_matrices=False
            )
            s = s / s.norm().clamp(min=1e-12)
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            scale = max(1, weight.size(0) / weight.size(1)) ** 0.5
            weight -= lr * (0.05 * weight + scale * ((u * s) @ vh).float())


class PlainGaLore(torch.optim.Optimizer):
    """Rank 4; the subspace is chosen at steps 1, 2, 4 and 8."""

    def __init__(self, matrices):
        super().__init__(matrices, {"lr": 0.02})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        lr = self.param_groups[0]["lr"]
        for weight in self.param_groups[0]["params"]:
            state, tall = self.state[weight], weight.size(0) > weight.size(1)
            grad, weight = (weight.grad.T, weight.T) if tall else (weight.grad, weight)
            if self.steps in (1, 2, 4, 8):
                columns = torch.linalg.svd(grad).U.T[:4]
                state["p"] = torch.stack([c * c[c.abs().argmax()].sign() for c in columns])
            small = state["p"] @ grad
            state["m"] = 0.8 * state.get("m", 0) + 0.2 * small
            state["v"] = 0.95 * state.get("v", 0) + 0.05 * small**2
            ratio = (
                state["m"]
                / (1 - 0.8**self.steps)
                / ((state["v"] / (1 - 0.95**self.steps)).sqrt() + 1e-10)
            )
            weight -= lr * (0.05 * weight + state["p"].T @ ratio)


REFERENCES = {
    "muon": SvdMuon,
    "galore": PlainGaLore,
    "adamw": lambda matrices: torch.optim.AdamW(matrices, 0.02, (0.8, 0.95), 1e-10, 0.05),
}


def plain_loop(name, keys):
    job = pretraining_job(load_config(PretrainConfig, PRETRAIN_RECIPE, ["run.dir=unused", *keys]))
    model, losses, norms = job.model, [], []
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    vectors = [p for p in model.parameters() if p.ndim == 1]
    others = [{"params": [embedding], "lr": 0.05}, {"params": [head, *vectors], "lr": 0.01}]
    optimizers = [
        REFERENCES[name]([p for p in model.model.layers.parameters() if p.ndim == 2]),
        torch.optim.AdamW(others, betas=(0.8, 0.95), eps=1e-10, weight_decay=0),
    ]
    factors = [1 / 3, 2 / 3, 1, *((8 - step) / 5.6 for step in range(3, 9))]
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, factors.__getitem__) for o in optimizers]
    for step in range(8):
        tokens = torch.tensor([row.tokens.tolist() for row in job.feed.rows(step)])
        loss = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        model.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        losses.append(loss.item())
        for part in optimizers + schedules:
            part.step()
    assert max(norms) > 0.5, "clipping must take part"
    return losses, dict(model.named_parameters())


@pytest.mark.parametrize("name", REFERENCES)
def test_every_stage_matches_a_plain_loop_with_clipping(tmp_path, corpus, name):
    keys = [corpus, f"optimizer.name={name}", "optimizer.galore_rank=4", "model.init=gpt2", *RATES]
    losses, weights = plain_loop(name, keys)
    for stage in range(4):
        run = run_pretrain(
            tmp_path / str(stage), *keys, f"zero.stage={stage}", "train.micro_batch=3"
        )
        assert curve(run)[:8] == pytest.approx(losses, abs=1e-5)
        saved = last_tensors(run)
        torch.testing.assert_close({key: saved[key] for key in weights}, weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(24, 24), (16, 40), (40, 16)])
def test_muon_in_bf16_moves_weights_as_torch_does(shape):
    torch.manual_seed(0)
    theirs, ours = torch.nn.Parameter(torch.zeros(shape)), torch.zeros(shape)
    optimizer = torch.optim.Muon([theirs], lr=1, weight_decay=0)
    state = {"momentum": torch.zeros(1, *shape)}
    for step in range(1, 5):
        theirs.grad = torch.randn(shape)
        grads, rule = theirs.grad[None].clone(), Muon(0.95, torch.bfloat16)
        ours -= rule.direction(grads, state, step, torch.tensor(1.0), Arithmetic())[0]
        optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.slow
def test_compiling_changes_no_loss(tmp_path, caplog, corpus):
    keys = [
        corpus,
        "train.micro_batch=3",  # of 7 windows, so that two passes are filled up
        "train.eval_every=4",
        "train.activation_checkpointing=true",
    ]
    torch._dynamo.utils.counters.clear()
    compiled = curve(run_pretrain(tmp_path / "compiled", *keys, "train.compile=true"))
    assert compiled == pytest.approx(curve(run_pretrain(tmp_path / "eager", *keys)), abs=1e-4)
    assert "running without it" not in caplog.text
    # One for all blocks, one for the loss, two for Muon, and none for their trials alone.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 4


@pytest.mark.parametrize("name", ["muon", "adamw", "galore"])
def test_a_step_whose_gradient_overflows_in_bf16_moves_no_weight(
    tmp_path, monkeypatch, corpus, name
):
    keys = [
        corpus,
        f"optimizer.name={name}",
        "train.precision=bfloat16",
        "train.checkpoint_every=1",
    ]
    original, calls = NextTokenObjective.loss, []

    def overflowing(*arguments):
        calls.append(loss := original(*arguments))
        if len(calls) == 3:
            loss.register_hook(lambda grad: grad * torch.inf)
        return loss

    monkeypatch.setattr(NextTokenObjective, "loss", overflowing)
    run = run_pretrain(tmp_path, *keys, "train.max_steps=4", "train.keep_checkpoints=4")
    before, skipped, after = (stored_weights(checkpoint_folder(run, n)) for n in (2, 3, 4))
    torch.testing.assert_close(skipped, before, atol=0, rtol=0)
    assert all(value.isfinite().all() for value in after.values())
    assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"])


def test_schedules():
    hold = ScheduleConfig(warmup_steps=3, decay_fraction=0.5)
    assert [rate_factor(hold, step, 100) for step in (0, 3, 50, 75, 99)] == pytest.approx(
        [0.25, 1, 1, 0.5, 0.02]
    )
    cosine = ScheduleConfig(name="cosine", warmup_steps=0, final_fraction=0.1)
    assert [rate_factor(cosine, step, 100) for step in (0, 50, 100)] == pytest.approx(
        [1, 0.55, 0.1]
    )
