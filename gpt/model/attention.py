"""Who may look at whom. The model is the same in every use; only this part is swapped."""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class Attend(Protocol):
    """Mixes values by query-key similarity. Tensors are (batch, time, heads, head size)."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor: ...


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, mask: Tensor | None = None
) -> Tensor:
    """Causal attention, unless `mask` says which keys each query sees."""
    mixed = F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        enable_gqa=q.size(2) != k.size(2),
    )
    return mixed.transpose(1, 2)


@dataclass(frozen=True)
class PackedAttention:
    """Attention for examples laid end to end in one row, none of which sees another.

    Each example gets a row of its own for this one operation. That keeps the fused causal kernel,
    which a mask would rule out, while every linear layer still runs without padding.
    """

    spread: Tensor
    """(examples, longest): where each example's tokens are in the packed row."""
    gather: Tensor
    """(tokens,): where each packed token is in the flattened rows."""

    @classmethod
    def of(cls, lengths: list[int]) -> Self:
        sizes = torch.tensor(lengths)[:, None]
        offsets = torch.arange(max(lengths))
        real = offsets < sizes
        # Padding repeats the first token; coming last in its row, no real token looks at it.
        spread = sizes.cumsum(0) - sizes + offsets * real
        return cls(spread, real.flatten().nonzero()[:, 0])

    def positions(self) -> Tensor:
        return (self.gather % self.spread.size(1))[None]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        index = self.spread.flatten()
        q, k, v = (x[0].index_select(0, index).unflatten(0, self.spread.shape) for x in (q, k, v))
        return fused_attention(q, k, v, dropout).flatten(0, 1).index_select(0, self.gather)[None]
