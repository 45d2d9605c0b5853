"""Rows of tokens, shared out among ranks and micro-batches and turned into the model's inputs."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gpt.data.prefix_trees import PrefixTree, find_prefix_trees
from gpt.data.shards import Ids
from gpt.model.attention import PackedAttention
from gpt.model.loss import IGNORED, Shortlist
from gpt.model.varlen import VarlenAttention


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
    packing: PackedAttention | VarlenAttention | None = None
    shortlist: Shortlist | None = None

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        keep, positions = (x if x is None else move(x) for x in (self.keep, self.positions))
        packing = self.packing and self.packing.map(move)
        shortlist = Shortlist(*map(move, self.shortlist)) if self.shortlist else None
        return Batch(move(self.tokens), move(self.targets), keep, positions, packing, shortlist)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    @property
    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        self.map(lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
        return found

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Batch":
        others = iter(tensors)
        return self.map(lambda _: next(others))

    def with_windows(self, count: int) -> "Batch":
        """Filled up to `count` stacked windows, with ones that add nothing to the loss."""
        tokens = F.pad(self.tokens, (0, 0, 0, count - len(self.tokens)))
        return replace(self, tokens=tokens, targets=_padded(self.targets, tokens.numel(), IGNORED))

    @property
    def layout(self) -> dict[str, Any]:
        packed = {"positions": self.positions, "attend": self.packing} if self.packing else {}
        return {"keep": self.keep, **packed}


@dataclass(frozen=True)
class Padding:
    """Rounds packed batches up to a few sizes, so that a compiled or captured pass is reused."""

    usual_tokens: int
    longest_row: int

    @property
    def multiple(self) -> int:
        return 64 * -(-self.usual_tokens // (16 * 64))

    def tokens(self, count: int) -> int:
        return count + -count % self.multiple

    def targets(self, count: int) -> int:
        """Coarser, since the head is the smaller part of the work."""
        return self.multiple << max(0, (count - 1) // self.multiple).bit_length()


def _padded(values: Tensor, length: int, filling: int = 0) -> Tensor:
    return F.pad(values, (0, length - len(values)), value=filling)


# A rank with nothing to do must still take part in each pass, or the others would wait for it.
_IDLE = Row(np.zeros(2, dtype=np.uint32), np.zeros(2, dtype=bool))


def _one_tree_each(rows: Sequence[Row]) -> Iterator[PrefixTree]:
    for index in sorted(range(len(rows)), key=lambda index: -rows[index].length):
        yield PrefixTree([index], [np.arange(rows[index].length)], rows[index].length)


def prefix_trees_of(rows: Sequence[Row]) -> list[PrefixTree]:
    """Examples that begin alike go together. Windows of text stay apart, to keep one shape."""
    if all(row.trained is None for row in rows):
        return list(_one_tree_each(rows))
    return find_prefix_trees([row.tokens[:-1] for row in rows])


def collate(rows: Sequence[Row], padding: Padding | None = None) -> Batch:
    """Windows of one length are stacked, and all else is packed end to end.

    Either way the targets are in the order of the rows.
    """
    rows = rows or [_IDLE]
    if all(row.trained is None and row.length == rows[0].length for row in rows):
        windows = torch.from_numpy(np.stack([row.tokens for row in rows], dtype=np.int64))
        return Batch(windows[:, :-1].contiguous(), windows[:, 1:].flatten())
    trees = prefix_trees_of(rows)
    lengths = [tree.length for tree in trees]
    tokens, positions, reach = np.zeros((3, sum(lengths)), np.int64)
    scored, paths, start = {}, [], 0
    for tree in trees:
        for member, path in zip(tree.members, tree.paths, strict=True):
            row, places = rows[member], start + path
            tokens[places], positions[places] = row.tokens[:-1], np.arange(row.length)
            reach[places] = np.maximum(reach[places], path[-1] + 1 - path)
            scored[member] = places[row.scored]
            paths.append(places)
        start += tree.length
    targets = np.concatenate([row.tokens[1:][row.scored] for row in rows], dtype=np.int64)
    keep = np.concatenate([scored[index] for index in range(len(rows))])
    size, kept = len(tokens), len(keep)
    packing: PackedAttention | VarlenAttention
    if padding:
        size = padding.tokens(size)
        kept = min(padding.targets(kept), max(size, padding.tokens(kept)))
        packing = VarlenAttention.of(paths, size, padding.longest_row, 4 * padding.multiple)
    else:
        packing = PackedAttention.of(lengths, torch.tensor(reach))
    return Batch(
        _padded(torch.tensor(tokens), size)[None],
        _padded(torch.tensor(targets), kept, IGNORED),
        _padded(torch.tensor(keep), kept),
        _padded(torch.tensor(positions), size)[None],
        packing,
    )


def split_evenly(rows: Sequence[Row], parts: int, most: float = math.inf) -> list[list[Row]]:
    """Into `parts` lists with nearly equal numbers of tokens to compute.

    Rows that share a prefix stay together, unless a part would then need the memory of over
    `most` tokens. A shared token still takes up to a fifth of that, for its keys and values.
    """
    for trees in (prefix_trees_of(rows), _one_tree_each(rows)):
        split: list[list[Row]] = [[] for _ in range(parts)]
        loads = [(0, part) for part in range(parts)]
        for tree in trees:
            load, part = loads[0]
            heapq.heapreplace(loads, (load + tree.length, part))
            split[part] += (rows[member] for member in tree.members)
        if all(4 * load + sum(r.length for r in split[part]) <= 5 * most for load, part in loads):
            break
    return split


def most_uneven_rows(tokens: int, parts: int, longest: int) -> tuple[int, int]:
    """The number and length of the rows, within `tokens`, that are split least evenly.

    That is when they are equal, and one is left over after a whole number of rounds.
    """
    rounds = max(0, tokens // longest - 1) // parts
    counts = (parts * number + 1 for number in (rounds, rounds + 1))
    options = (
        (count, min(longest, max(tokens // count, longest * (count == 1)))) for count in counts
    )
    return max(options, key=lambda option: -(-option[0] // parts) * option[1])


def passes_needed(tokens: int, micro_tokens: int, ranks: int = 1) -> int:
    return -(-tokens // (micro_tokens * ranks))
