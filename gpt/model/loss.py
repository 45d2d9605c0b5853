"""The output layer's logits and cross-entropy, without ever holding all logits.

The logits of a batch (tokens x vocabulary) are by far the largest tensor of a small GPT. The loss
is the last thing computed, so each chunk's gradient can be taken at once and its logits dropped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Logits in a chunk. A CPU is fastest on blocks that its allocator reuses; a GPU wants large ones.
CHUNK_LOGITS = {"cpu": 2**23 - 2**16, "cuda": 2**27}
IGNORED = -1
"""The target of a padding token."""

Logits = Callable[[Tensor], Tensor]
CrossEntropy = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From logits and a column of targets to their log-probabilities, and the loss's gradient."""


class Shortlist(NamedTuple):
    """The part of the vocabulary that a sampled softmax runs over."""

    tokens: Tensor
    """In ascending order, and including every target."""
    offsets: Tensor
    """Added to each one's logit: the log of the number of tokens that it stands for."""


def chunk_rows(tokens: int, vocabulary: int, device_type: str) -> int:
    """The size of the fewest equal chunks that are small enough."""
    chunks = -(-tokens // max(1, CHUNK_LOGITS[device_type] // vocabulary))
    return -(-tokens // chunks) if chunks else 1


def float32_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """Never rounded to 16 bits: GPT-2's lie near -100, where bf16 has steps of 0.5."""
    if hidden.is_cuda and weight.dtype != torch.float32 and not torch.is_grad_enabled():
        logits = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32)
        return logits.unflatten(0, hidden.shape[:-1])
    return F.linear(hidden.float(), weight.float())


def _minus_one_hot(softmax: Tensor, targets: Tensor, log_probabilities: Tensor) -> Tensor:
    """Taken from the fp32 figures, since a rounded probability near 1 would leave only noise."""
    return softmax.scatter_(1, targets, log_probabilities.expm1().to(softmax.dtype))


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Works in place, which is fastest without a compiler."""
    scores = logits.float()
    chosen = scores.sub_(scores.amax(1, keepdim=True)).gather(1, targets)
    total = scores.exp_().sum(1, keepdim=True)
    chosen -= total.log()
    return chosen, _minus_one_hot(scores.div_(total).to(logits.dtype), targets, chosen)


def fusable_cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Compiles into kernels that keep no fp32 copy of the logits."""
    scores = logits.log_softmax(1, dtype=torch.float32)
    chosen = scores.gather(1, targets)
    return chosen, _minus_one_hot(scores.exp_().to(logits.dtype), targets, chosen)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        targets: Tensor,
        function: CrossEntropy,
    ) -> Tensor:
        is_padding, targets = targets[:, None] == IGNORED, targets[:, None].clamp(min=0)
        hidden = hidden.masked_fill(is_padding, 0)  # which then adds nothing to `weight_grad`
        hidden_grad, weight_grad, chosen = torch.empty_like(hidden), None, []
        if ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        rows = chunk_rows(len(hidden), len(weight), hidden.device.type)
        for start in range(0, len(hidden), rows):
            part = slice(start, start + rows)
            found, grad = function(F.linear(hidden[part], weight, offsets), targets[part])
            chosen.append(found)
            torch.mm(grad, weight, out=hidden_grad[part])
            if weight_grad is not None and grad.dtype == weight_grad.dtype:
                weight_grad.addmm_(grad.T, hidden[part])
            elif weight_grad is not None:
                weight_grad += grad.T @ hidden[part]
            del grad  # or two chunks would be alive during the next product
        ctx.grads = hidden_grad.masked_fill_(is_padding, 0), weight_grad
        if not chosen:
            return hidden.new_zeros((), dtype=torch.float32)
        return -torch.cat(chosen).masked_fill_(is_padding, 0).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_grad, weight_grad), ctx.grads = ctx.grads, None
        if weight_grad is not None:
            weight_grad = weight_grad.mul_(scale).to(hidden_grad.dtype)
        return hidden_grad.mul_(scale), weight_grad, None, None, None


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    shortlist: Shortlist | None,
    function: CrossEntropy,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, targets, reduction="sum")` for (tokens, width) `hidden`."""
    if not torch.is_grad_enabled():
        weight = weight if weight.is_cuda else weight.float()  # once, not for each chunk
        scores, _ = log_probabilities(
            partial(float32_logits, weight=weight), len(weight), hidden, targets
        )
        return -scores.masked_fill_(targets == IGNORED, 0).sum()
    offsets = None
    if shortlist is not None:
        weight, offsets = weight.index_select(0, shortlist.tokens), shortlist.offsets.to(weight)
        targets = torch.searchsorted(shortlist.tokens, targets).where(targets != IGNORED, IGNORED)
    return _HeadLoss.apply(hidden, weight, offsets, targets, function)


def _score_chunk(head: Logits, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = head(hidden)
    best, first = logits.detach().max(1)  # of several that tie, greedy decoding takes just this one
    chosen = logits.sub_(best[:, None])[torch.arange(len(targets), device=best.device), targets]
    return chosen - logits.exp_().sum(1).log(), first == targets


def log_probabilities(
    head: Logits, vocabulary: int, hidden: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """With gradients, each chunk's logits are computed again in the backward pass."""
    rows = chunk_rows(len(hidden), vocabulary, hidden.device.type)
    score = (
        partial(checkpoint, _score_chunk, use_reentrant=False)
        if torch.is_grad_enabled()
        else _score_chunk
    )
    chunks = zip(hidden.split(rows), targets.clamp(min=0).split(rows), strict=True)
    scores, hits = zip(*(score(head, *chunk) for chunk in chunks), strict=True)
    return torch.cat(scores), torch.cat(hits)
