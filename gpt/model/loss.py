"""Cross-entropy of the output layer, without ever holding all logits.

The logits of a batch (tokens x vocabulary) are by far the largest tensor of a small GPT. The loss
is the last thing computed, so each chunk's gradient can be taken at once and its logits dropped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Logits in a chunk. A CPU is fastest on blocks that its allocator reuses; a GPU wants large ones.
CHUNK_LOGITS = {"cpu": 2**23 - 2**16, "cuda": 2**27}

Score = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]


class Shortlist(NamedTuple):
    """The part of the vocabulary that a sampled softmax runs over."""

    tokens: Tensor
    """In ascending order, and including every target."""
    offsets: Tensor
    """Added to each one's logit: the log of the number of tokens that it stands for."""


def chunk_rows(vocabulary: int, device_type: str) -> int:
    return max(1, CHUNK_LOGITS[device_type] // vocabulary)


def score_logits(logits: Tensor, targets: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | None]:
    """The summed loss, and its slope in the logits: softmax minus one-hot. Overwrites `logits`."""
    scores = logits.float()
    scores -= scores.amax(dim=1, keepdim=True)
    chosen = scores.gather(1, targets[:, None])
    total = scores.exp_().sum(dim=1, keepdim=True)
    loss = (total.log() - chosen).sum()
    if not with_slope:
        return loss, None
    slope = scores.div_(total).scatter_add_(1, targets[:, None], torch.full_like(total, -1.0))
    return loss, slope.to(logits.dtype)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        targets: Tensor,
        score: Score,
        learning: bool,
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden) if learning else None
        weight_grad = None
        if learning and ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        rows = chunk_rows(len(weight), hidden.device.type)
        for start in range(0, len(hidden), rows):
            part = slice(start, start + rows)
            chunk_loss, slope = score(
                F.linear(hidden[part], weight, offsets), targets[part], learning
            )
            loss += chunk_loss
            if slope is None or hidden_grad is None:
                continue
            torch.mm(slope, weight, out=hidden_grad[part])
            if weight_grad is not None and slope.dtype == weight_grad.dtype:
                weight_grad.addmm_(slope.T, hidden[part])
            elif weight_grad is not None:
                weight_grad += slope.T @ hidden[part]
            del slope  # or two chunks would be alive during the next product
        ctx.grads = hidden_grad, weight_grad
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_grad, weight_grad), ctx.grads = ctx.grads, None
        if weight_grad is not None:
            weight_grad = weight_grad.mul_(scale).to(hidden_grad.dtype)
        return hidden_grad.mul_(scale), weight_grad, None, None, None, None


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, shortlist: Shortlist | None, score: Score
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, targets, reduction="sum")` for (tokens, width) `hidden`."""
    offsets = None
    if shortlist is not None:
        weight, offsets = weight.index_select(0, shortlist.tokens), shortlist.offsets.to(weight)
        targets = torch.searchsorted(shortlist.tokens, targets)
    return _HeadLoss.apply(hidden, weight, offsets, targets, score, torch.is_grad_enabled())


def judge(head: nn.Linear, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and whether it was the first choice."""
    rows, scores, hits = chunk_rows(head.out_features, hidden.device.type), [], []
    for part, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
        chances = head(part).log_softmax(1, dtype=torch.float32)
        scores.append(chances.gather(1, wanted[:, None])[:, 0])
        hits.append(scores[-1] == chances.amax(1))
    return torch.cat(scores), torch.cat(hits)
