"""The pass that gives every sequence one more token: eager, compiled, or a CUDA graph."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpt.generate.cache import KVCache, power_of_two
from gpt.generate.compiling import AheadOfTime, NotBuiltError, just_in_time
from gpt.generate.weights import SMALL_WIDTH
from gpt.model.attention import changing_shapes
from gpt.model.transformer import GPT

MIN_GRAPH_LENGTH = 128


class Adapters:
    """How the engine tells the model whose weights each row uses. Here, all use the base."""

    moves = 0
    """Counts the times that the weights have moved in memory, which ends every CUDA graph."""

    def select_for_all(self, adapter: Any) -> None:
        """For the passes that follow."""

    def find(self, adapters: Sequence[Any]) -> Tensor:
        """A column of integers for each, on the host, that says where its weights are."""
        return torch.zeros(2, len(adapters), dtype=torch.int64)

    def select_by_row(self, places: Tensor) -> None:
        """`places` is the result of `find`, on the model's device."""


def capture(run: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """Record the kernels of `run`, to be replayed on the same memory with one launch."""
    warming = torch.cuda.Stream()
    warming.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warming):
        run()
    torch.cuda.current_stream().wait_stream(warming)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class DecodePass:
    def __init__(self, model: GPT, cache: KVCache, adapters: Adapters, graphed: bool) -> None:
        self.model, self.cache, self.adapters, self.graphed = model, cache, adapters, graphed
        self._eager_model, self.is_compiled = model, False
        self._graphs: dict[object, tuple[list[Tensor], Callable[[], Tensor]]] = {}
        self._recorded_on: object = None
        self._pool: Any = None

    def __call__(self, tokens: list[int], ends: list[int], adapters: list[Any]) -> Tensor:
        """Logits for `tokens`, one in each of the first slots, at the positions `ends`."""
        count, length, spare = len(tokens), max(ends) + 1, 0
        if self.graphed:  # a graph has one shape, so sizes are rounded up to a few
            length, spare = max(MIN_GRAPH_LENGTH, power_of_two(length)), power_of_two(count) - count
        self.cache.reserve(count + spare, length)
        inputs = [torch.tensor(values + [0] * spare) for values in (tokens, ends)]
        inputs.append(self.adapters.find(adapters + [None] * spare))
        if self.graphed:
            return self._replay(length, inputs)[:count]
        return self._run(length, *(values.to(self.model.device) for values in inputs))

    def _run(self, length: int, tokens: Tensor, ends: Tensor, places: Tensor) -> Tensor:
        self.adapters.select_by_row(places)
        attend = self.cache.decode(ends, length)
        return self.model(tokens[:, None], positions=ends[:, None], attend=attend)[:, 0]

    def _replay(self, length: int, inputs: list[Tensor]) -> Tensor:
        memory = self.cache.slots, self.cache.length, self.adapters.moves, self.is_compiled
        if memory != self._recorded_on:
            self._graphs, self._recorded_on = {}, memory
            self._pool = torch.cuda.graph_pool_handle() if self.cache.memory.is_cuda else None
        if (sizes := (length, inputs[-1].shape)) not in self._graphs:
            fixed = [values.to(self.model.device) for values in inputs]
            self._graphs[sizes] = fixed, capture(partial(self._run, length, *fixed), self._pool)
        fixed, replay = self._graphs[sizes]
        for target, values in zip(fixed, inputs, strict=True):
            target.copy_(values)
        return replay()

    @torch.no_grad()
    def compile(self, may_build: bool = True) -> None:
        """Compile one block, for all layers and with every size of a batch left open."""
        model = self._eager_model
        compiled = just_in_time() if self.graphed else AheadOfTime(model.shape, may_build)
        # A twin with the same weights: prompts, which gain nothing, still go through the original.
        parts = (*model.model.layers, model.lm_head, *model.parameters())
        twin = copy.deepcopy(model, {id(part): part for part in parts})
        twin.model.layers = nn.ModuleList(_Through(compiled, block) for block in model.model.layers)
        trial = DecodePass(twin, KVCache(model), self.adapters, graphed=False)
        trial.cache.reserve(8, 64)
        try:
            with changing_shapes():
                trial([0] * 7, [1] * 7, [None] * 7)
        finally:
            self.adapters.select_for_all(None)
        self.model, self.is_compiled = twin, True

    def use_library(self) -> None:
        """Take what a server has compiled before on this CPU, if anything: that costs no time."""
        if not self.graphed and self.model.shape.width > SMALL_WIDTH:
            with suppress(NotBuiltError):
                self.compile(may_build=False)


class _Through(nn.Module):
    def __init__(self, function: Callable[..., Tensor], block: nn.Module) -> None:
        super().__init__()
        self.forward = partial(function, block)
