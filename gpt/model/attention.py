"""Attention kernels and masks. The model is the same in every use; only this part is swapped."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

TO_THE_END = 2**31
FEW_SCORES = 2**19
"""Up to this, a CPU trains in bf16 several times faster by plain products than by its kernel."""


class Attend(Protocol):
    """Mixes values by query-key similarity. Tensors are (batch, time, heads, head size)."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor: ...


class SlidingAttend(Protocol):
    """An `Attend` that can keep each query to its last `window` keys, its own among them."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, *, window: int | None = None
    ) -> Tensor: ...


def within(window: int | None, attend: SlidingAttend) -> Attend:
    return partial(attend, window=window) if window else attend


def strip_count(length: int) -> int:
    """A CPU's kernel skips hidden keys in blocks of 512 only, so middling lengths go in strips."""
    return min(4, length // 128) if 256 <= length <= 1536 else 1


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    mask: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """Causal attention. `mask` may hide more, and is needed if there are earlier keys.

    A mask has to hold the sliding window itself.
    """
    if window and mask is None and window < q.size(1):
        return _sliding_attention(q, k, v, dropout, window)
    strips = strip_count(q.size(1)) if q.is_cpu else 1
    if strips == 1:
        return _kernel(q, k, v, dropout, mask)
    mixed, stop = [], 0
    for strip in q.tensor_split(strips, dim=1):
        start, stop = stop, stop + strip.size(1)
        keys = k.size(1) - q.size(1) + stop
        if mask is None:
            bias = q.new_full((stop - start, keys), -torch.inf).triu_(start + 1)
        else:
            bias = mask[..., start:stop, :keys]
        mixed.append(_kernel(strip, k[:, :keys], v[:, :keys], dropout, bias))
    return torch.cat(mixed, dim=1)


def _sliding_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int) -> Tensor:
    """A window of queries at a time, so that the work grows only in step with the length."""
    places = torch.arange(min(2 * window, q.size(1)), device=q.device)
    band = causal_bias(places[window:], places, window, q.dtype)
    mixed = [fused_attention(q[:, :window], k[:, :window], v[:, :window], dropout)]
    for start in range(window, q.size(1), window):
        strip, seen = q[:, start : start + window], slice(start - window, start + window)
        bias = band[: strip.size(1), : window + strip.size(1)]
        mixed.append(fused_attention(strip, k[:, seen], v[:, seen], dropout, bias))
    return torch.cat(mixed, dim=1)


def _by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Attention as it is written on paper."""
    if mask is None:
        mask = q.new_full((q.size(1), k.size(1)), -torch.inf).triu_(1)
    # What all keys share changes no weight, and would only make the scores too large to round.
    k = k - k.detach().mean(1, keepdim=True)
    # (batch, key heads, heads that share one, time, head size)
    q = (q * q.size(-1) ** -0.5).unflatten(2, (k.size(2), -1)).permute(0, 2, 3, 1, 4)
    scores = (q.flatten(2, 3) @ k.permute(0, 2, 3, 1)).unflatten(2, q.shape[2:4])
    mixed = (scores + mask.unsqueeze(-3)).softmax(-1).flatten(2, 3) @ v.transpose(1, 2)
    return mixed.unflatten(2, q.shape[2:4]).flatten(1, 2).transpose(1, 2)


def _kernel(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    is_short = q.size(1) * k.size(1) <= FEW_SCORES and not dropout
    if q.is_cpu and q.dtype == torch.bfloat16 and torch.is_grad_enabled() and is_short:
        return checkpoint(
            _by_products, q, k, v, mask, use_reentrant=False, preserve_rng_state=False
        )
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


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask in the form that the kernels take as it is: added to the scores, aligned on a GPU."""
    keys = visible.size(-1)
    bias = visible.new_zeros(
        (*visible.shape[:-1], keys + -keys % 16 * visible.is_cuda), dtype=dtype
    )
    return bias[..., :keys].masked_fill_(~visible, -torch.inf)


def causal_bias(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """The mask for queries and keys at these positions."""
    visible = keys <= queries[:, None]
    return as_bias(visible & (keys > queries[:, None] - window) if window else visible, dtype)


def changing_shapes() -> AbstractContextManager[object]:
    """Rules out cuDNN's kernel, the default on an H100, which makes a new plan for every shape."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


@dataclass(frozen=True)
class PackedAttention:
    """Attention for examples laid end to end in one row, none of which sees another.

    For this one operation each example gets a row of its own, among others of like length. That
    keeps the fused kernels, and no linear layer sees padding. Examples that share a beginning
    share a row, in which a mask keeps their endings apart.
    """

    spread: Tensor
    """The packed token that goes to each place in the padded rows."""
    gather: Tensor
    """The reverse of `spread`."""
    blocks: tuple[tuple[int, int], ...]
    """The number and length of the padded rows in each call of the kernel."""
    masks: tuple[Tensor | None, ...]
    """For each of those calls; None where it is plainly causal."""
    _biases: dict[object, list[Tensor | None]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, lengths: list[int], reach: Tensor) -> Self:
        """`reach` counts the tokens that see each one, from itself on. Longest first is fastest."""
        blocks: list[tuple[int, int]] = []
        for length in lengths:
            if blocks and 0.7 * blocks[-1][1] <= length <= blocks[-1][1]:
                blocks[-1] = (blocks[-1][0] + 1, blocks[-1][1])
            else:
                blocks.append((1, length))
        sizes = torch.tensor(lengths)
        padded = torch.tensor([length for count, length in blocks for _ in range(count)])
        packed = torch.arange(sum(lengths))
        places = packed - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        gather = places + (padded.cumsum(0) - padded).repeat_interleave(sizes)
        # Padding repeats token 0. It comes last in its row, so no real token looks at it.
        spread = packed.new_zeros(int(padded.sum())).scatter_(0, gather, packed)
        reach = reach.masked_fill(places + reach == sizes.repeat_interleave(sizes), TO_THE_END)
        reach = torch.full_like(spread, TO_THE_END).scatter_(0, gather, reach)
        parts = reach.split([count * length for count, length in blocks])
        masks = (_mask(part.view(block)) for part, block in zip(parts, blocks, strict=True))
        return cls(spread, gather, tuple(blocks), tuple(masks))

    def map(self, move: Callable[[Tensor], Tensor]) -> Self:
        masks = tuple(mask if mask is None else move(mask) for mask in self.masks)
        return type(self)(move(self.spread), move(self.gather), self.blocks, masks)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, *, window: int | None = None
    ) -> Tensor:
        sizes = [count * length for count, length in self.blocks]
        is_padded = len(self.spread) > len(self.gather)
        rows = (x.squeeze(0) for x in (q, k, v))
        parts = ((x.index_select(0, self.spread) if is_padded else x).split(sizes) for x in rows)
        if (kind := (q.dtype, window)) not in self._biases:  # or each layer would keep a copy
            masks = (m if m is None else _narrowed(m, window) for m in self.masks)
            self._biases[kind] = [m if m is None else as_bias(m, q.dtype) for m in masks]
        mixed = []
        with changing_shapes():
            for block, bias, *qkv in zip(self.blocks, self._biases[kind], *parts, strict=True):
                q, k, v = (x.unflatten(0, block) for x in qkv)
                mixed.append(fused_attention(q, k, v, dropout, bias, window).flatten(0, 1))
        joined = torch.cat(mixed)
        return (joined.index_select(0, self.gather) if is_padded else joined)[None]


def _narrowed(visible: Tensor, window: int | None) -> Tensor:
    """Counts by position in the example, which is the number of tokens that one sees."""
    if not window:
        return visible
    positions = visible.sum(-1, keepdim=True)
    return visible & (positions.mT > positions - window)


def _mask(reach: Tensor) -> Tensor | None:
    if (reach == TO_THE_END).all():
        return None
    places = torch.arange(reach.size(1))
    distance = places[:, None] - places
    return (distance >= 0) & (distance < reach[:, None, None])
