"""Rows of tokens, dealt out to ranks and micro-batches and turned into the model's inputs."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gpt.data.shards import Ids
from gpt.model.attention import PackedAttention
from gpt.model.loss import Shortlist


@dataclass(frozen=True)
class Row:
    """A window of text or one example. Each token but the last predicts the next."""

    tokens: Ids
    trained: NDArray[np.bool_] | None = None
    """Which tokens count towards the loss when they are predicted; None for all."""

    @property
    def length(self) -> int:
        return len(self.tokens) - 1

    @property
    def scored(self) -> NDArray[np.bool_]:
        """Which inputs have their prediction scored."""
        return np.ones(self.length, dtype=bool) if self.trained is None else self.trained[1:]

    @property
    def target_count(self) -> int:
        return self.length if self.trained is None else int(self.scored.sum())


class Feed(Protocol):
    """What a run trains on. Every rank sees the same rows and takes its share."""

    validation: list[Row]

    def rows(self, step: int) -> list[Row]:
        """The global batch of a step, counted from 0."""


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    targets: Tensor
    keep: Tensor | None = None
    packing: PackedAttention | None = None
    shortlist: Shortlist | None = None

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        keep = None if self.keep is None else move(self.keep)
        packing = self.packing and self.packing.map(move)
        shortlist = Shortlist(*map(move, self.shortlist)) if self.shortlist else None
        return Batch(move(self.tokens), move(self.targets), keep, packing, shortlist)

    def loss(self, model: nn.Module, device: torch.device) -> Tensor:
        """The sum, not the mean: only sums add up the same however a batch is cut."""
        batch = self.map(lambda tensor: tensor.to(device, non_blocking=True))
        return model(batch.tokens, batch.targets, batch.shortlist, **batch.layout)

    @property
    def layout(self) -> dict[str, Any]:
        packed = (
            {"positions": self.packing.positions, "attend": self.packing} if self.packing else {}
        )
        return {"keep": self.keep, **packed}


# A rank with nothing to do must still take part in each pass, or the others would wait for it.
_IDLE = Row(np.zeros(2, dtype=np.uint32), np.zeros(2, dtype=bool))


def collate(rows: Sequence[Row]) -> Batch:
    """Rows of one length are stacked; others are packed end to end, with no padding."""
    rows = rows or [_IDLE]
    tokens = torch.from_numpy(np.concatenate([row.tokens[:-1] for row in rows], dtype=np.int64))
    targets = torch.from_numpy(np.concatenate([row.tokens[1:] for row in rows], dtype=np.int64))
    keep = None
    if any(row.trained is not None for row in rows):
        keep = torch.from_numpy(np.concatenate([row.scored for row in rows]).nonzero()[0])
        targets = targets[keep]
    lengths = [row.length for row in rows]
    if len(set(lengths)) == 1:
        return Batch(tokens.view(len(rows), -1), targets, keep)
    return Batch(tokens[None], targets, keep, PackedAttention.of(lengths))


def deal(rows: Sequence[Row], hands: int) -> list[list[Row]]:
    """Split rows into `hands` lists with nearly equal numbers of tokens."""
    dealt: list[list[Row]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for row in sorted(rows, key=lambda row: -row.length):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + row.length, hand))
        dealt[hand].append(row)
    return dealt


def passes_needed(tokens: int, micro_tokens: int, ranks: int = 1) -> int:
    return -(-tokens // (micro_tokens * ranks))
