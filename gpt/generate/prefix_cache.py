"""Keys and values of finished requests, kept for later ones that begin the same way."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from gpt.data.prefix_trees import common_prefix
from gpt.data.shards import Ids
from gpt.generate.request import Request

MIN_TOKENS = 16
MAX_BYTES, MAX_PREFIXES = 2**29, 256


@dataclass(frozen=True, eq=False)
class Prefix:
    adapter: Any
    """A weak reference to one version of it: an adapter that is replaced matches nothing."""
    cache_salt: str
    tokens: Ids
    memory: Tensor

    @classmethod
    def of(cls, request: Request, tokens: Sequence[int], memory: Tensor) -> Self:
        adapter = request.adapter and weakref.ref(request.adapter)
        return cls(adapter, request.cache_salt, np.array(tokens, np.uint32), memory)

    def shared_with(self, other: Self) -> int:
        if (self.adapter, self.cache_salt) != (other.adapter, other.cache_salt):
            return 0
        return common_prefix(self.tokens, other.tokens)


class PrefixStore:
    def __init__(self) -> None:
        self.kept: list[Prefix] = []
        """The one that was used last comes last."""

    def keep(self, prefix: Prefix) -> None:
        if len(prefix.tokens) < MIN_TOKENS or prefix.memory.nbytes > MAX_BYTES:
            return
        self.kept = [old for old in self.kept if old.shared_with(prefix) < len(old.tokens)]
        room = MAX_BYTES - prefix.memory.nbytes - sum(old.memory.nbytes for old in self.kept)
        while room < 0 or len(self.kept) >= MAX_PREFIXES:
            room += self.kept.pop(0).memory.nbytes
        self.kept.append(replace(prefix, memory=prefix.memory.clone()))

    def fill(self, wanted: Prefix, running: Iterable[Prefix]) -> int:
        """Copy as much of `wanted` as is known into its memory. Returns the number of tokens."""
        best = max((*running, *self.kept), key=wanted.shared_with, default=None)
        if best is None or (length := wanted.shared_with(best)) < MIN_TOKENS:
            return 0
        wanted.memory[..., :length, :] = best.memory[..., :length, :]
        self.kept.sort(key=lambda prefix: prefix is best)
        return length
