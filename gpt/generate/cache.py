"""The keys and values of tokens already read, so that each new token costs one position."""

from functools import partial

import torch
from torch import Tensor

from gpt.model.attention import Attend, fused_attention
from gpt.model.shape import Shape


class KVCache:
    """A slot for each sequence. It grows in doublings, so a long context costs only when used."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        # (layers, keys and values, slots, heads, time, head size)
        size = (shape.layers, 2, 0, shape.key_heads, 0, shape.head_width)
        self.memory = torch.zeros(size, dtype=dtype, device=device)

    def _reserve(self, slots: int, length: int) -> None:
        old = self.memory
        layers, _, old_slots, heads, old_length, head_width = old.shape
        if slots > old_slots or length > old_length:
            slots = max(old_slots, 1 << (slots - 1).bit_length())
            length = max(old_length, 64, 1 << (length - 1).bit_length())
            self.memory = old.new_zeros(layers, 2, slots, heads, length, head_width)
            self.memory[:, :, :old_slots, :, :old_length] = old

    def move(self, source: int, target: int, length: int) -> None:
        self.memory[:, :, target, :, :length] = self.memory[:, :, source, :, :length]

    def prefill(self, slot: int, length: int) -> list[Attend]:
        """Each layer's attention for reading one whole prompt into `slot`."""
        self._reserve(slot + 1, length)

        def attend(layer: Tensor, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
            layer[:, slot, :, :length] = torch.cat((k, v)).transpose(1, 2)
            return fused_attention(q, k, v)

        return [partial(attend, layer) for layer in self.memory]

    def decode(self, lengths: list[int]) -> list[Attend]:
        """Each layer's attention for one new token in each of the first slots."""
        count, longest = len(lengths), max(lengths) + 1
        self._reserve(count, longest)
        device = self.memory.device
        slots, ends = torch.arange(count, device=device), torch.tensor(lengths, device=device)
        visible = (torch.arange(longest, device=device) <= ends[:, None])[:, None, None]

        def attend(layer: Tensor, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
            layer[0, slots, :, ends], layer[1, slots, :, ends] = k[:, 0], v[:, 0]
            keys, values = layer[:, :count, :, :longest].transpose(2, 3)
            return fused_attention(q, keys, values, mask=visible)

        return [partial(attend, layer) for layer in self.memory]
