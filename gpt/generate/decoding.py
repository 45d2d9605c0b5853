"""The pass that gives every sequence one more token: eager, compiled, or a CUDA graph."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from gpt.device.cuda_graphs import CudaGraphs
from gpt.device.fast_paths import matches_plain
from gpt.generate.compiling import AheadOfTime, just_in_time, library_path
from gpt.generate.kv_cache import KVCache, power_of_two
from gpt.generate.weights import SMALL_WIDTH, PackedInt8Linear
from gpt.model.attention import changing_shapes
from gpt.model.loading.compressed import compressed_layers
from gpt.model.transformer import GPT

MIN_GRAPH_LENGTH, TRIAL_LAYERS = 128, 2


class Adapters:
    """How the engine tells the model whose weights each row uses. Here, all use the base."""

    moves = 0
    """Counts the times that the weights have moved in memory, which ends every CUDA graph."""

    def select_for_all(self, adapter: Any) -> None:
        """For the passes that follow."""

    def find(self, adapters: Sequence[Any]) -> Tensor:
        """A column of integers for each, on the host, that says where its weights are."""
        return torch.zeros(2, len(adapters), dtype=torch.int64)

    def for_trial(self) -> Any:
        """One with random weights, if there can be any."""

    def select_by_row(self, places: Tensor) -> None:
        """`places` is the result of `find`, on the model's device."""


class DecodePass:
    def __init__(self, model: GPT, cache: KVCache, adapters: Adapters, graphed: bool) -> None:
        self.model, self.cache, self.adapters, self.graphed = model, cache, adapters, graphed
        self._eager_model, self.is_compiled = model, False
        self._recorded_on: object = None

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

    @cached_property
    def _graphs(self) -> CudaGraphs:
        return CudaGraphs("the CUDA graph of a decoding step", self.model.dtype, self.model.device)

    def _replay(self, length: int, inputs: list[Tensor]) -> Tensor:
        memory = self.cache.moves, self.adapters.moves, self.is_compiled
        if memory != self._recorded_on:
            self._graphs.clear()
            self._recorded_on = memory
        return self._graphs(lambda *fixed: [self._run(length, *fixed)], inputs, length)[0]

    @torch.no_grad()
    def compile(self) -> None:
        """Compile one block, for all layers and with every size of a batch left open."""
        model = self._eager_model
        compiled = just_in_time() if self.graphed else AheadOfTime(model.shape)
        blocks = list(model.model.layers)
        fast_blocks: list[nn.Module] = [_CompiledBlock(compiled, block) for block in blocks]
        try:
            adapters = [None] * 3 + [self.adapters.for_trial()] * 4
            # Through all layers, 16-bit rounding alone would grow past any useful tolerance.
            shallow = (_twin(model, layers[:TRIAL_LAYERS]) for layers in (fast_blocks, blocks))
            fast, plain = (partial(self._trial, one, adapters) for one in shallow)
            rounds_inputs = any(isinstance(part, PackedInt8Linear) for part in model.modules())
            coarsest = torch.int8 if rounds_inputs else model.dtype
            if matches_plain("the compiled decoding step", fast, plain, coarsest, model.device):
                self.model, self.is_compiled = _twin(model, fast_blocks), True
        finally:
            self.adapters.select_for_all(None)

    def _trial(self, model: GPT, adapters: list[Any]) -> list[Tensor]:
        """The logits of sequences of several lengths, and what they leave in a cache of noise."""
        trial = DecodePass(model, KVCache(model), self.adapters, graphed=False)
        trial.cache.reserve(8, 64)
        trial.cache.memory.normal_()
        ends = [min(number, model.shape.context - 1) for number in (1, 2, 4, 5, 8, 9, 10)]
        with changing_shapes():
            logits = trial(torch.randint(model.shape.vocab_size, (7,)).tolist(), ends, adapters)
        return [logits - logits.mean(), trial.cache.memory[:, :, range(7), :, ends]]

    @property
    def is_worth_compiling(self) -> bool:
        """A CPU spends a compressed model's step inside the library's kernels."""
        is_compressed = not self.graphed and compressed_layers(self.model)
        return self.model.shape.width > SMALL_WIDTH and not is_compressed

    def use_library(self) -> None:
        """Take what a server has compiled before on this CPU, if anything: that costs no time."""
        if not self.graphed and self.is_worth_compiling:
            block = self.model.model.layers[0]
            if library_path(self.model.shape, block, self.model.dtype).exists():
                self.compile()


def _twin(model: GPT, blocks: list[nn.Module]) -> GPT:
    """With the same weights. Prompts, which gain nothing, still go through the original."""
    parts = (*model.model.layers, model.lm_head, *model.parameters())
    twin = copy.deepcopy(model, {id(part): part for part in parts})
    twin.model.layers = nn.ModuleList(blocks)
    twin.shape = twin.model.shape = model.shape.model_copy(update={"layers": len(blocks)})
    return twin


class _CompiledBlock(nn.Module):
    def __init__(self, function: Callable[..., Tensor], block: nn.Module) -> None:
        super().__init__()
        self.forward = partial(function, block)
