"""The KV cache: the keys and values of earlier tokens, so that a new one costs one position."""

import math
import mmap
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt.model.attention import Attend, causal_bias, fused_attention
from gpt.model.shape import Shape
from gpt.model.transformer import GPT


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def cache_bytes(shape: Shape, dtype: torch.dtype, slots: int, length: int) -> int:
    """What a cache takes once it has grown to hold `slots` sequences of `length`."""
    token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_size * dtype.itemsize
    return (power_of_two(slots) + 1) * power_of_two(length) * token_bytes


def _zeros(size: tuple[int, ...], like: Tensor) -> Tensor:
    """On the host, a page of them takes memory only once it is used."""
    if like.device.type != "cpu":
        return like.new_zeros(size)
    pages = mmap.mmap(-1, math.prod(size) * like.itemsize)
    return torch.frombuffer(pages, dtype=like.dtype).view(size)


@dataclass(frozen=True)
class ChunkAttention:
    """For the prefill of the next chunk of one sequence."""

    memory: Tensor
    """(keys and values, heads, time that the chunk sees, head size)"""
    mask: Tensor | None
    """None where the chunk sees only itself, and is plainly causal."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        self.memory[:, :, -q.size(1) :] = torch.cat((k, v)).transpose(1, 2)
        if self.mask is not None:
            k, v = self.memory.transpose(1, 2).split(1)
        return fused_attention(q, k, v, mask=self.mask)


@dataclass(frozen=True)
class DecodeAttention:
    """For one new token in each of the first slots."""

    keys: Tensor
    values: Tensor
    ends: Tensor
    mask: Tensor

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        count, length = q.size(0), self.mask.size(-1)
        slots = torch.arange(count, device=q.device)
        self.keys[slots, :, self.ends], self.values[slots, :, self.ends] = k[:, 0], v[:, 0]
        # Heads that share keys stand in for positions, so that the keys are read once.
        mixed = F.scaled_dot_product_attention(
            q[:, 0].unflatten(1, (k.size(2), -1)),
            self.keys[:count, :, :length],
            self.values[:count, :, :length],
            attn_mask=self.mask,
        )
        return mixed.reshape(q.shape)


class KVCache:
    """A slot for each sequence. What has not been reserved ahead grows in doublings."""

    def __init__(self, model: GPT) -> None:
        self.shape, self.like = model.shape, torch.zeros((), dtype=model.dtype, device=model.device)
        self.moves = 0
        """Counts the times that the memory has moved, which ends every CUDA graph."""
        self.release()

    def release(self) -> None:
        # (layers, keys and values, slots, heads, time, head size)
        size = (self.shape.layers, 2, 0, self.shape.kv_heads, 0, self.shape.head_size)
        self.memory, self.slots, self.length = self.like.new_zeros(size), 0, 0
        self._layers: list[list[Tensor]] = []

    def reserve(self, slots: int, length: int) -> None:
        if slots <= self.slots and length <= self.length:
            return
        old = self.memory
        layers, _, old_slots, heads, old_length, head_size = old.shape
        slots = max(self.slots, power_of_two(slots))
        length = max(self.length, 64, power_of_two(length))
        # With some to spare no slice is the whole, a case that the compiler would treat apart.
        self.memory = _zeros((layers, 2, slots + 1, heads, length + 8, head_size), old)
        self.memory[:, :, :old_slots, :, :old_length] = old
        self.slots, self.length, self.moves = slots, length, self.moves + 1
        self._layers = [[half.detach() for half in layer] for layer in self.memory]

    def bytes_for(self, slots: int, length: int) -> int:
        """Once it has grown to hold that too."""
        sizes = max(slots, self.slots), max(length, self.length)
        return cache_bytes(self.shape, self.like.dtype, *sizes)

    def part(self, slot: int, length: int | None = None) -> Tensor:
        """A view of one sequence: (layers, keys and values, heads, time, head size)."""
        return self.memory[:, :, slot, :, :length]

    def chunk(self, slot: int, positions: Tensor, end: int) -> list[Attend]:
        """Each layer's attention for a prefill of `positions`, up to `end`, in `slot`."""
        self.reserve(slot + 1, end)
        start, windows, seen = end - len(positions), self.shape.windows, {}
        for window in set(windows):
            first = max(0, start + 1 - (window or end))
            is_plain = first == start and len(positions) <= (window or end)
            seen[window] = first, None if is_plain else self._mask(positions, first, end, window)
        layers = zip(self.part(slot, end), (seen[window] for window in windows), strict=True)
        return [ChunkAttention(layer[:, :, first:], mask) for layer, (first, mask) in layers]

    def decode(self, ends: Tensor, length: int) -> list[Attend]:
        """Each layer's attention for tokens at `ends`, all of which are below `length`."""
        # Only the mask knows of a window, so that one compiled block serves every layer.
        windows = self.shape.windows
        masks = {one: self._mask(ends, 0, length, one)[:, None, None] for one in set(windows)}
        layers = zip(self._layers, windows, strict=True)
        return [DecodeAttention(keys, values, ends, masks[one]) for (keys, values), one in layers]

    def _mask(self, queries: Tensor, first: int, end: int, window: int | None) -> Tensor:
        keys = torch.arange(first, end, device=queries.device)
        return causal_bias(queries, keys, window, self.memory.dtype)
