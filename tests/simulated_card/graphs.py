"""CUDA graphs: operations that are recorded without being run, and replayed on the same memory.

Whatever Python decided during the capture stays decided, and a tensor that the program has since
replaced is still the one that is read.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tests.simulated_card.card import HOST, card, place_of, setting
from tests.simulated_card.shapes import tensors_in


class Pool:
    """A graph's memory is reused by the graphs that share its pool, and by nothing else."""

    def __init__(self):
        self.used = self.reserved = 0

    def take(self, size):
        card.take(max(0, self.used + size - self.reserved))
        self.used += size
        self.reserved = max(self.reserved, self.used)

    def __del__(self):
        card.take(-self.reserved)


class View:
    """A tensor in memory that the graph itself allocates."""

    def __init__(self, tensor):
        self.buffer = tensor.untyped_storage().buffer
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def on(self, storages):
        return torch.empty(0, dtype=self.dtype).set_(storages[self.buffer], *self.layout)


class Buffer(NamedTuple):
    graph: int
    number: int
    size: int


class CUDAGraph:
    def __init__(self):
        self.calls, self.kept, self.counts = [], weakref.WeakValueDictionary(), Counter()

    def _is_own(self, tensor):
        return self.kept.get(getattr(tensor.untyped_storage(), "buffer", None)) is not None

    def _recorded(self, tensor):
        if self._is_own(tensor):
            return View(tensor)
        return tensor.clone() if place_of(tensor) == HOST else tensor.detach()

    def record(self, func, args, kwargs, result):
        given = {id(t.untyped_storage()) for t in tensors_in((args, tuple(kwargs.values())))}
        made = {}
        for index, tensor in enumerate(tensors_in(result)):
            if id(storage := tensor.untyped_storage()) not in given:
                storage.buffer = Buffer(id(self), (len(self.calls), index), storage.nbytes())
                self.kept[storage.buffer], made[index] = storage, View(tensor)
        self.calls.append((func, tree_map_only(torch.Tensor, self._recorded, (args, kwargs)), made))

    def replay(self):
        card.counts.update(launches=1, bytes=self.counts["bytes"])
        if not card.computes:
            return
        storages = dict(self.kept)
        with setting("is_inside", True), torch.no_grad():
            for func, arguments, made in self.calls:
                args, kwargs = tree_map_only(View, lambda view: view.on(storages), arguments)
                results = tensors_in(func(*args, **kwargs))
                for index, view in made.items():
                    if view.buffer not in storages:
                        storages[view.buffer] = torch.UntypedStorage(view.buffer.size)
                    view.on(storages).copy_(results[index])


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    card.wait()
    graph.pool = pool or Pool()
    with setting("capture", graph):
        yield
