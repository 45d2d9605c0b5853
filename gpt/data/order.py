"""The order of training data: shuffled without replacement, a function of seed and position.

Nothing here has state, so any rank of any world size can find any step's data, and a checkpoint
need only hold the step.
"""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def draw(*key: int | str) -> int:
    """A 63-bit number that depends on `key` alone, on any machine and in any release."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def shuffled(indices: Indices, size: int, seed: int) -> Indices:
    """Where a permutation of range(size) sends `indices`, without building the permutation.

    A Feistel network permutes the next power of four; what lands outside goes through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(draw(seed, turn)) for turn in range(6)]
    values = indices.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            noise = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            noise = (noise ^ (noise >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (noise >> np.uint64(32)) & mask
        values[outside] = left << half | right
        outside = values >= size
    return values.astype(np.int64)


class Mix:
    """Interleaves sources evenly, in proportion to their weights."""

    PERIOD = 10_000

    def __init__(self, weights: Sequence[float]) -> None:
        self.counts = np.array([max(1, round(self.PERIOD * w / sum(weights))) for w in weights])
        sources = np.repeat(np.arange(len(weights)), self.counts)
        turns = np.concatenate([np.arange(count) for count in self.counts])
        order = np.argsort((turns + 0.5) / self.counts[sources], kind="stable")
        self.sources, self.turns = sources[order], turns[order]

    def locate(self, positions: Indices) -> tuple[Indices, Indices]:
        """For each position: its source, and how often that source was drawn before it."""
        periods, offsets = np.divmod(positions, len(self.sources))
        sources = self.sources[offsets]
        return sources, periods * self.counts[sources] + self.turns[offsets]
