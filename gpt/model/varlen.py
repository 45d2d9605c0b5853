"""Flash attention over examples that are laid end to end, with shapes that need never change."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from gpt.model.shape import Shape

OPTIONS: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 needs no flag for it
    OPTIONS["enable_gqa"] = True
FEWEST_SEQUENCES = 16


def suits_varlen(shape: Shape, dtype: torch.dtype) -> bool:
    """What the kernel asks of a model. It also needs a card from the Ampere series on."""
    fits_heads = shape.head_size % 8 == 0 and shape.head_size <= 256
    return dtype.itemsize == 2 and fits_heads and not shape.dropout


@dataclass(frozen=True)
class VarlenAttention:
    """Each example is a sequence: its own tokens are the queries, and all its tokens the keys.

    So a passage that several examples share is computed once, among the queries of the first.
    """

    query_starts: Tensor
    key_starts: Tensor
    keys: Tensor | None
    """The packed token behind each key; None if nothing is shared."""
    longest: int

    @classmethod
    def of(
        cls, paths: Sequence[NDArray[np.int64]], tokens: int, longest: int, key_multiple: int
    ) -> Self:
        """`paths` are the places of the examples, in order, in a padded row of `tokens`."""
        used = 1 + max(int(path[-1]) for path in paths)
        # The kernel leaves what no sequence covers unwritten, so padding makes sequences too.
        padding = (np.arange(at, min(at + longest, tokens)) for at in range(used, tokens, longest))
        sequences, ends = [], [0]
        for path in (*paths, *padding):
            if path[-1] >= ends[-1]:  # a repeated example has no token of its own
                sequences.append(path)
                ends.append(int(path[-1]) + 1)
        count = max(FEWEST_SEQUENCES, 1 << (len(sequences) - 1).bit_length())
        query_starts, key_starts = (
            torch.tensor(np.pad(starts, (0, count - len(sequences)), "edge"), dtype=torch.int32)
            for starts in (ends, np.cumsum([0, *map(len, sequences)]))
        )
        keys = torch.from_numpy(np.concatenate(sequences))
        padded = F.pad(keys, (0, -len(keys) % key_multiple), value=tokens)
        return cls(query_starts, key_starts, padded if len(keys) > tokens else None, longest)

    def map(self, move: Callable[[Tensor], Tensor]) -> Self:
        starts = move(self.query_starts), move(self.key_starts)
        return type(self)(*starts, None if self.keys is None else move(self.keys), self.longest)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, *, window: int | None = None
    ) -> Tensor:
        q, k, v = (x.squeeze(0) for x in (q, k, v))
        if self.keys is not None:  # spare keys go to one more row, and their gradients with them
            k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(0, self.keys) for x in (k, v))
        sizes = self.query_starts, self.key_starts, self.longest, self.longest
        # The keys that a query sees before and after its own, which for the last is the last key.
        reach = (window - 1 if window else -1, 0)
        mixed: Any = varlen_attn(q, k, v, *sizes, window_size=reach, **OPTIONS)
        return mixed[None]
