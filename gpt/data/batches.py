"""Rows of tokens, dealt out to ranks and micro-batches and turned into the model's inputs."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gpt.data.families import Family, find_families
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
    positions: Tensor | None = None
    packing: PackedAttention | None = None
    shortlist: Shortlist | None = None

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        keep, positions = (x if x is None else move(x) for x in (self.keep, self.positions))
        packing = self.packing and self.packing.map(move)
        shortlist = Shortlist(*map(move, self.shortlist)) if self.shortlist else None
        return Batch(move(self.tokens), move(self.targets), keep, positions, packing, shortlist)

    def loss(self, model: nn.Module, device: torch.device) -> Tensor:
        """The sum, not the mean: only sums add up the same however a batch is cut."""
        batch = self.map(lambda tensor: tensor.to(device, non_blocking=True))
        return model(batch.tokens, batch.targets, batch.shortlist, **batch.layout)

    @property
    def layout(self) -> dict[str, Any]:
        packed = {"positions": self.positions, "attend": self.packing} if self.packing else {}
        return {"keep": self.keep, **packed}


# A rank with nothing to do must still take part in each pass, or the others would wait for it.
_IDLE = Row(np.zeros(2, dtype=np.uint32), np.zeros(2, dtype=bool))


def families_of(rows: Sequence[Row]) -> list[Family]:
    """Examples that begin alike go together. Windows of text stay apart, to keep one shape."""
    if all(row.trained is None for row in rows):
        alone = [Family([i], [np.arange(row.length)], row.length) for i, row in enumerate(rows)]
        return sorted(alone, key=lambda family: -family.length)
    return find_families([row.tokens[:-1] for row in rows])


def collate(rows: Sequence[Row]) -> Batch:
    """Windows of one length are stacked; all else is packed end to end, with no padding.

    Either way the targets are in the order of the rows.
    """
    rows = rows or [_IDLE]
    if all(row.trained is None and row.length == rows[0].length for row in rows):
        windows = torch.from_numpy(np.stack([row.tokens for row in rows], dtype=np.int64))
        return Batch(windows[:, :-1].contiguous(), windows[:, 1:].flatten())
    families = families_of(rows)
    lengths = [family.length for family in families]
    tokens, positions, reach = np.zeros((3, sum(lengths)), np.int64)
    scored, start = {}, 0
    for family in families:
        for member, path in zip(family.members, family.paths, strict=True):
            row, places = rows[member], start + path
            tokens[places], positions[places] = row.tokens[:-1], np.arange(row.length)
            reach[places] = np.maximum(reach[places], path[-1] + 1 - path)
            scored[member] = places[row.scored]
        start += family.length
    return Batch(
        torch.tensor(tokens)[None],
        torch.tensor(np.concatenate([row.tokens[1:][row.scored] for row in rows], dtype=np.int64)),
        torch.tensor(np.concatenate([scored[index] for index in range(len(rows))])),
        torch.tensor(positions)[None],
        PackedAttention.of(lengths, torch.tensor(reach)),
    )


def deal(rows: Sequence[Row], hands: int) -> list[list[Row]]:
    """Split rows into `hands` lists with nearly equal numbers of tokens to compute."""
    dealt: list[list[Row]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for family in families_of(rows):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + family.length, hand))
        dealt[hand] += (rows[member] for member in family.members)
    return dealt


def passes_needed(tokens: int, micro_tokens: int, ranks: int = 1) -> int:
    return -(-tokens // (micro_tokens * ranks))
