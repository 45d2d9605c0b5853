"""The pretraining baseline: GPT-2 in plain PyTorch, compiled, with fused attention and AdamW.

It takes its windows from a Graft feed, so that both sides see the same tokens.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt.data.batches import Feed, Row
from gpt.device.hardware import default_device, pick_dtype


@dataclass(frozen=True)
class Recipe:
    vocabulary: int
    steps: int
    micro_batch: int
    layers: int = 12
    width: int = 768
    context: int = 1024
    dropout: float = 0.0
    rate: float = 6e-4
    second_beta: float = 0.95
    eval_every: int = 10**9
    compile: bool = True


class Layer(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        width, self.dropout = recipe.width, recipe.dropout
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        dropout = self.dropout * self.training
        qkv = self.qkv(self.before_attention(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*qkv, dropout_p=dropout, is_causal=True)
        x = x + F.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)), dropout)
        inner = F.gelu(self.mlp_in(self.before_mlp(x)), approximate="tanh")
        return x + F.dropout(self.mlp_out(inner), dropout)


class Model(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.tokens = nn.Embedding(-(-recipe.vocabulary // 64) * 64, recipe.width)
        self.positions = nn.Embedding(recipe.context, recipe.width)
        layers = (Layer(recipe) for _ in range(recipe.layers))
        self.body = nn.Sequential(nn.Dropout(recipe.dropout), *layers, nn.LayerNorm(recipe.width))
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                depth = 2 * recipe.layers if "_out" in name else 1
                nn.init.normal_(parameter, std=0.02 / math.sqrt(depth))
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        hidden = self.body(self.tokens(inputs) + self.positions.weight[: inputs.size(1)])
        return F.cross_entropy(
            F.linear(hidden, self.tokens.weight).flatten(0, 1), targets.flatten()
        )


def train(recipe: Recipe, feed: Feed) -> Iterator[dict[str, float]]:
    """Yields rows like those of `metrics.jsonl`. The first step, which compiles, has its own."""
    torch.manual_seed(0)
    device = default_device()
    model, dtype = Model(recipe).to(device), pick_dtype("auto", device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, recipe.rate, (0.9, recipe.second_beta), fused=True)
    fast = torch.compile(model, disable=not recipe.compile)

    def losses(run: nn.Module, rows: Sequence[Row]) -> Iterator[Tensor]:
        windows = torch.from_numpy(np.stack([row.tokens for row in rows], dtype=np.int64))
        windows = windows.pin_memory() if device.type == "cuda" else windows
        for part in windows.to(device, non_blocking=True).split(recipe.micro_batch):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = run(part[:, :-1].contiguous(), part[:, 1:].contiguous())
            yield loss * len(part) / len(rows)

    warmup, tokens, mark = min(100, 1 + recipe.steps // 10), 0, (time.perf_counter(), 0)
    for step in range(1, recipe.steps + 1):
        cosine = (1 + math.cos(math.pi * max(0, step - warmup) / (recipe.steps + 1 - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = recipe.rate * min(step / warmup, 0.1 + 0.9 * cosine)
        for loss in losses(fast, rows := feed.rows(step - 1)):
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += len(rows) * recipe.context
        is_scored = step == recipe.steps or step % recipe.eval_every == 0
        if step == 1 or is_scored:
            row = {"step": step, "tokens": tokens, "loss": loss.item()}
            row["tokens_per_second"] = (tokens - mark[1]) / (time.perf_counter() - mark[0])
            if is_scored:
                with torch.no_grad():
                    whole = [one for one in feed.validation if one.length == recipe.context]
                    row["val_loss"] = float(sum(losses(model.eval(), whole)))
                model.train()
            yield row
            mark = time.perf_counter(), tokens
