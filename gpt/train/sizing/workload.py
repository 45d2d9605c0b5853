"""Fitting a run to its hardware: number format, micro-batch, and whether to compile."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from gpt.config import RunConfig
from gpt.data.batches import most_uneven_rows, passes_needed
from gpt.data.sampled_softmax import shortlist_size
from gpt.device.hardware import GIB, free_memory, missing_for_compiling, pick_dtype, total_memory
from gpt.errors import GraftError
from gpt.model.loading.compressed import compressed_layers, weight_shapes
from gpt.model.transformer import GPT
from gpt.model.varlen import suits_varlen
from gpt.notes import say
from gpt.train.optim.groups import Group, group_parameters
from gpt.train.ranks.world import World
from gpt.train.sizing.execution import Execution
from gpt.train.sizing.memory import Footprint, saved_by_a_block

HEADROOM = 0.9
"""The share of memory that `auto` fills, which leaves the allocator room to fragment."""
CPU_MICRO_TOKENS, CPU_ACTIVATION_BYTES = 4096, GIB
"""A CPU gains nothing from more at once, unless a pass has many gradients to add up."""
STATE_BYTES = 16
"""What a trained fp32 parameter takes with its gradient and Adam's state."""
FULL_TUNING_PASSES = 3
"""Fine-tuning every weight on a CPU is short of memory first, so it takes more, smaller passes."""
COMPILE_FROM_FLOPS = {"cuda": 1e15, "cpu": 1e14}
"""Roughly where the time saved passes the time that compiling takes."""


@dataclass(eq=False)
class Workload:
    """The size of a run. It counts the model at once, before ZeRO-3 empties the parameters."""

    model: GPT
    sequence_length: int
    from_scratch: bool
    config: RunConfig
    packed: bool
    """For examples of many lengths, as against windows of one."""

    def __post_init__(self) -> None:
        model, shape, settings = self.model, self.model.shape, self.config.train
        self.parameters = sum(map(torch.Size.numel, weight_shapes(model).values()))
        self.trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self._saved = cache(partial(saved_by_a_block, model))
        self.shortlist_size = shortlist_size(shape, settings) if self.from_scratch else None
        matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
        # A weight costs 2 forward, 2 backward, and 2 more if it learns. Attention is counted as in
        # the PaLM paper, with no discount for the causal mask.
        products = sum(
            (4 + 2 * p.requires_grad) * p.numel() for p in [*matrices, model.lm_head.weight]
        )
        quantized = compressed_layers(model).values()
        self.is_quantized = bool(quantized)
        products += sum(4 * layer.in_features * layer.out_features for layer in quantized)
        attention = 12 * shape.layers * shape.heads * shape.head_size * self.sequence_length
        self.flops_per_token = products + attention

    @property
    def summary(self) -> str:
        partly = f", {self.trainable:,} of them trained" * (self.trainable < self.parameters)
        return f"{self.parameters:,} parameters{partly}"

    @property
    def length_key(self) -> str:
        return "data.max_length" if self.packed else "model.context"

    def with_keys(self, changes: dict[str, object], length: int | None = None) -> "Workload":
        length = length or self.sequence_length
        return replace(self, config=self.config.with_keys(changes), sequence_length=length)

    def groups(self, dtype: torch.dtype, ranks: int) -> list[Group]:
        return group_parameters(
            self.model,
            self.model.shape,
            self.config.optimizer,
            from_scratch=self.from_scratch,
            dtype=dtype,
            ranks=ranks,
        )

    def footprint(self, execution: Execution, ranks: int, device_type: str) -> Footprint:
        return Footprint(
            self.model,
            self.groups(execution.dtype, ranks),
            self.config,
            execution,
            self._saved(execution.dtype, device_type),
            self.sequence_length,
            self.from_scratch,
            self.packed,
            ranks,
            device_type,
        )

    def fit(
        self,
        dtype: torch.dtype,
        ranks: int,
        device_type: str,
        budget: float,
        has_flash_attention: bool = False,
    ) -> Execution:
        """The configured micro-batch or, for `auto`, the largest that fits `budget` bytes."""
        settings, length = self.config.train, self.sequence_length
        is_flat = self.trainable < self.parameters and self.config.zero.stage < 3
        # Without ZeRO, DeepSpeed's 16-bit optimizer waits for the GPU at each group, and in fp16
        # it unscales gradients that it has never scaled.
        stage = max(self.config.zero.stage, int(dtype != torch.float32 or is_flat))
        varlen = self.packed and has_flash_attention and suits_varlen(self.model.shape, dtype)

        def passes_of(tokens: int) -> int:
            return passes_needed(settings.batch_tokens, tokens, ranks)

        def execution(passes: int) -> Execution:
            micro_tokens = passes_of(passes * length) * length
            count, size = most_uneven_rows(settings.batch_tokens, passes * ranks, length)
            fullest = -(-count // (passes * ranks)) * size if self.packed else micro_tokens
            return Execution(dtype, stage, micro_tokens, passes, fullest, is_flat, varlen)

        def fits(chosen: Execution) -> bool:
            needed = self.footprint(chosen, ranks, device_type).at_peak()
            return sum(needed.values()) <= HEADROOM * budget

        passes, most = 1, passes_of(length)
        if settings.micro_batch != "auto":
            passes = most = passes_of(settings.micro_batch * length)
        elif device_type == "cpu":
            room = max(CPU_ACTIVATION_BYTES, STATE_BYTES * self.trainable)
            if self.packed and self.trainable == self.parameters:
                room //= FULL_TUNING_PASSES
            fitting = room / (self._saved(dtype, device_type).by_token * self.model.shape.layers)
            passes = passes_of(max(length, min(int(fitting), CPU_MICRO_TOKENS)))
        # A single pass may fit where two, with their sum of gradients, do not.
        if passes < most and not fits(execution(passes)):
            passes = bisect_left(range(most), True, passes + 1, key=lambda n: fits(execution(n)))
        chosen = execution(passes)
        # Graphs keep a pass's memory to themselves. A pass too large for that has few launches
        # for its work anyway.
        captured = replace(chosen, captured=True)
        return captured if self._can_capture(chosen) and fits(captured) else chosen

    def _can_capture(self, execution: Execution) -> bool:
        settings = self.config.train
        redraws = settings.activation_checkpointing and self.model.model.layers[0].has_dropout
        return execution.flat and execution.varlen and settings.compile is not False and not redraws

    def fit_device(self, world: World) -> Execution:
        device = world.device
        dtype, on_gpu = pick_dtype(self.config.train.precision, device), device.type == "cuda"
        if dtype == torch.float16 and not on_gpu:
            raise GraftError("train.precision=float16 needs a GPU")
        budget = free_memory(device) if on_gpu else total_memory() // world.size
        has_flash_attention = on_gpu and torch.cuda.get_device_capability() >= (8, 0)
        budget = min(world.collect(budget))
        return self.fit(dtype, world.size, device.type, budget, has_flash_attention)

    def worth_compiling(self, steps: int, execution: Execution, device: torch.device) -> bool:
        settings = self.config.train
        flops = self.flops_per_token * settings.batch_tokens * steps
        pays = (
            flops >= COMPILE_FROM_FLOPS[device.type]
            and (execution.varlen or not self.packed)  # or the shapes would keep changing
            and self.config.zero.stage < 3  # which swaps the weights under a compiled graph
        )
        if not (pays if settings.compile == "auto" else settings.compile):
            return False
        if (missing := missing_for_compiling(device)) and settings.compile is True:
            raise GraftError(f"train.compile=true needs {missing}")
        if missing:
            say(f"running uncompiled, which is slower: torch.compile needs {missing}")
        return not missing


def memory_savings(
    workload: Workload, execution: Execution, device_type: str, has_run_out: bool = False
) -> Iterator[dict[str, object]]:
    """The changes of keys that would save this run memory, cheapest first."""
    train, zero = workload.config.train, workload.config.zero
    if (sequences := execution.micro_tokens // workload.sequence_length) > 1:
        yield {"train.micro_batch": sequences // 2 if has_run_out else "auto"}
    if not train.activation_checkpointing:
        yield {"train.activation_checkpointing": True}
    if device_type == "cuda" and not zero.offload_optimizer and not execution.flat:
        yield {"zero.stage": max(2, zero.stage), "zero.offload_optimizer": True}
    if device_type == "cuda" and not (zero.offload_parameters or workload.is_quantized):
        yield {"zero.stage": 3, "zero.offload_optimizer": True, "zero.offload_parameters": True}


def as_keys(changes: dict[str, object]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())


@contextmanager
def explaining_out_of_memory(
    workload: Workload, execution: Execution, device_type: str
) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not exhausted and "can't allocate memory" not in str(error):
            raise
        savings = memory_savings(workload, execution, device_type, has_run_out=True)
        options = [*map(as_keys, savings)][:2]
        options.append(f"a lower {workload.length_key} in a new run")
        raise GraftError(f"out of memory: try {', or '.join(options)}") from error
