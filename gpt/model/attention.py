"""Who may look at whom. The model is the same in every use; only this part is swapped."""

from collections.abc import Callable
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
    if q.is_cuda and q.size(2) != k.size(2) and (mask is not None or q.dtype != torch.bfloat16):
        # Of the GPU's fused kernels only flash attention shares heads, and it may not apply here.
        k, v = (x.repeat_interleave(q.size(2) // k.size(2), dim=2) for x in (k, v))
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

    For this one operation each example gets a row of its own, among others of like length. That
    keeps the fused causal kernel, which a mask would rule out, and no linear layer sees padding.
    """

    positions: Tensor
    """(1, tokens): each token's place in its own example."""
    spread: Tensor
    """The packed token that goes to each place in the padded rows."""
    gather: Tensor
    """The reverse of `spread`."""
    blocks: tuple[tuple[int, int], ...]
    """The number and length of the padded rows in each call of the kernel."""

    @classmethod
    def of(cls, lengths: list[int]) -> Self:
        """Fastest with the longest examples first."""
        blocks: list[tuple[int, int]] = []
        for length in lengths:
            if blocks and 0.7 * blocks[-1][1] <= length <= blocks[-1][1]:
                blocks[-1] = (blocks[-1][0] + 1, blocks[-1][1])
            else:
                blocks.append((1, length))
        sizes = torch.tensor(lengths)
        padded = torch.tensor([length for count, length in blocks for _ in range(count)])
        packed = torch.arange(sum(lengths))
        positions = packed - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        gather = positions + (padded.cumsum(0) - padded).repeat_interleave(sizes)
        # Padding repeats token 0. It comes last in its row, so no real token looks at it.
        spread = packed.new_zeros(int(padded.sum())).scatter_(0, gather, packed)
        return cls(positions[None], spread, gather, tuple(blocks))

    def map(self, move: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(move(self.positions), move(self.spread), move(self.gather), self.blocks)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        sizes = [count * length for count, length in self.blocks]
        parts = (x.squeeze(0).index_select(0, self.spread).split(sizes) for x in (q, k, v))
        mixed = []
        for block, *qkv in zip(self.blocks, *parts, strict=True):
            q, k, v = (x.unflatten(0, block) for x in qkv)
            mixed.append(fused_attention(q, k, v, dropout).flatten(0, 1))
        return torch.cat(mixed).index_select(0, self.gather)[None]
