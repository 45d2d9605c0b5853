"""Fitting a run to its hardware: number format, micro-batch, and whether to compile."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch

from gpt.config import RunConfig
from gpt.data.batches import passes_needed
from gpt.data.shortlist import shortlist_size
from gpt.errors import GraftError
from gpt.hardware import GIB, missing_for_compiling, pick_dtype, total_memory
from gpt.model.transformer import GPT, count_parameters
from gpt.train.engine import Execution
from gpt.train.groups import Group, group_parameters
from gpt.train.job import Job
from gpt.train.memory import Footprint, saved_by_a_block
from gpt.train.world import World

CUDA_OVERHEAD = GIB
"""What the driver, the kernels and a desktop take before any tensor."""
HEADROOM = 0.9
"""The share of memory that `auto` fills, which leaves the allocator room to fragment."""
CPU_MICRO_TOKENS, CPU_ACTIVATION_BYTES = 4096, GIB
"""A CPU gains nothing from more at once, unless a pass has many gradients to add up."""
STATE_BYTES = 16
"""What a trained fp32 parameter takes with its gradient and Adam's state."""
COMPILE_FROM_FLOPS = {"cuda": 1e15, "cpu": 1e14}
"""Roughly where the time saved passes the time that compiling takes."""


class Workload:
    """The size of a run. It counts the model at once, before ZeRO-3 empties the parameters."""

    def __init__(
        self, model: GPT, sequence_length: int, from_scratch: bool, config: RunConfig
    ) -> None:
        self.model, self.sequence_length = model, sequence_length
        self.from_scratch, self.config = from_scratch, config
        self.parameters = count_parameters(model)
        self.trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self._block_bytes = cache(partial(saved_by_a_block, model))
        self.shortlist_size = shortlist_size(model.shape, config.train) if from_scratch else None
        shape = model.shape
        matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
        # A weight costs 2 forward, 2 backward, and 2 more if it learns. Attention is counted as in
        # the PaLM paper, with no discount for the causal mask.
        products = sum(
            (4 + 2 * p.requires_grad) * p.numel() for p in [*matrices, model.lm_head.weight]
        )
        attention = 12 * shape.layers * shape.query_heads * shape.head_width * sequence_length
        self.flops_per_token = products + attention

    @property
    def summary(self) -> str:
        partly = f", {self.trainable:,} of them trained" * (self.trainable < self.parameters)
        return f"{self.parameters:,} parameters{partly}"

    def groups(self, dtype: torch.dtype, ranks: int) -> list[Group]:
        return group_parameters(
            self.model,
            self.model.shape,
            self.config.optimizer,
            from_scratch=self.from_scratch,
            dtype=dtype,
            ranks=ranks,
        )

    def memory(self, execution: Execution, ranks: int, device_type: str) -> dict[str, int]:
        groups = self.groups(execution.dtype, ranks)
        block_bytes = self._block_bytes(execution.dtype)
        return Footprint(
            self.model,
            groups,
            self.config,
            execution,
            block_bytes,
            self.sequence_length,
            ranks,
            device_type,
        ).at_peak()

    def fit(self, dtype: torch.dtype, ranks: int, device_type: str, budget: float) -> Execution:
        """The configured micro-batch or, for `auto`, the largest that fits `budget` bytes."""
        settings, length = self.config.train, self.sequence_length
        # At stage 0 DeepSpeed unscales fp16 gradients that it has never scaled.
        stage = max(self.config.zero.stage, int(dtype == torch.float16))

        def passes_of(tokens: int) -> int:
            return passes_needed(settings.batch_tokens, tokens, ranks)

        def execution(passes: int) -> Execution:
            return Execution(dtype, stage, passes_of(passes * length) * length, passes)

        def fits(passes: int) -> bool:
            needed = self.memory(execution(passes), ranks, device_type)
            return sum(needed.values()) <= HEADROOM * budget

        if settings.micro_batch != "auto":
            return execution(passes_of(settings.micro_batch * length))
        fewest, most = 1, passes_of(length)
        if device_type == "cpu":
            room = max(CPU_ACTIVATION_BYTES, STATE_BYTES * self.trainable)
            fitting = room / (self._block_bytes(dtype) * self.model.shape.layers)
            fewest = passes_of(max(length, min(int(fitting), CPU_MICRO_TOKENS)))
        if fits(fewest):  # a single pass may fit where two, with their sum of gradients, do not
            return execution(fewest)
        return execution(bisect_left(range(most), True, lo=min(fewest + 1, most), key=fits))

    def fit_device(self, world: World) -> Execution:
        device = world.device
        dtype = pick_dtype(self.config.train.precision, device)
        if device.type == "cuda":
            budget = torch.cuda.mem_get_info(device)[0]
        elif dtype == torch.float16:
            raise GraftError("train.precision=float16 needs a GPU")
        else:
            budget = total_memory() // world.size
        return self.fit(dtype, world.size, device.type, min(world.collect(budget)))

    def worth_compiling(
        self, job: Job, device: torch.device, notify: Callable[[str], None]
    ) -> bool:
        settings = self.config.train
        flops = self.flops_per_token * settings.batch_tokens * job.steps
        pays = (
            flops >= COMPILE_FROM_FLOPS[device.type]
            and job.fixed_shapes
            and self.config.zero.stage < 3  # which swaps the weights under a compiled graph
        )
        if not (pays if settings.compile == "auto" else settings.compile):
            return False
        if (missing := missing_for_compiling(device)) and settings.compile is True:
            raise GraftError(f"train.compile=true needs {missing}")
        if missing:
            notify(f"running uncompiled, which is slower: torch.compile needs {missing}")
        return not missing


def memory_advice(config: RunConfig) -> str:
    """The keys that would still save memory, cheapest first."""
    train, zero = config.train, config.zero
    options = (
        ("a lower train.micro_batch", train.micro_batch != 1),
        ("train.activation_checkpointing=true", not train.activation_checkpointing),
        ("zero.offload_optimizer=true", not zero.offload_optimizer),
        ("zero.stage=3 with zero.offload_parameters=true", not zero.offload_parameters),
        ("a lower model.context", True),
    )
    return "try " + ", or ".join([option for option, is_left in options if is_left][:3])


@contextmanager
def explaining_out_of_memory(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not exhausted and "can't allocate memory" not in str(error):
            raise
        raise GraftError(f"out of memory: {memory_advice(config)}") from error
