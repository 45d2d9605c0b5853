"""Rows that begin alike, such as five questions on one passage, with what they share held once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gpt.data.shards import Ids

MIN_SHARE = 0.125
"""A row must share this much of itself: less would not pay for the attention mask."""
MAX_GROWTH, MAX_EXTRA_TOKENS = 3, 512
"""How much longer than its newest row a tree gets. It is never split between passes, and its
attention grows with the square of its length."""

Places = NDArray[np.int64]


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


@dataclass
class PrefixTree:
    """A tree of tokens, laid out depth first. Each member is a path from its root."""

    members: list[int] = field(default_factory=list)
    paths: list[Places] = field(default_factory=list)
    length: int = 0

    def add(self, member: int, length: int, shared: int = 0) -> None:
        """A row whose first `shared` tokens are those of the row added before it."""
        own = np.arange(self.length, self.length + length - shared)
        self.members.append(member)
        self.paths.append(np.concatenate((self.paths[-1][:shared], own)) if shared else own)
        self.length += len(own)


def find_prefix_trees(inputs: Sequence[Ids]) -> list[PrefixTree]:
    """The longest first. Sorting puts each row beside the one that it shares the most with."""
    trees: list[PrefixTree] = []
    previous = np.zeros(0, np.uint32)
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        tokens = inputs[index]
        shared = common_prefix(previous, tokens)
        longest = min(MAX_GROWTH * len(tokens), len(tokens) + MAX_EXTRA_TOKENS)
        if shared < MIN_SHARE * len(tokens) or trees[-1].length + len(tokens) - shared > longest:
            trees.append(PrefixTree())
            shared = 0
        trees[-1].add(index, len(tokens), shared)
        previous = tokens
    return sorted(trees, key=lambda tree: -tree.length)
