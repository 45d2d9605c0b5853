"""What a run will need, said before it starts."""

from dataclasses import dataclass

import torch

from gpt.device.hardware import (
    CUDA_OVERHEAD,
    DTYPES,
    GIB,
    NO_BFLOAT16,
    UNLISTED_TFLOPS,
    Card,
    choose_card,
    default_device,
    find_card,
    pick_dtype,
    total_memory,
)
from gpt.errors import GraftError
from gpt.train.sizing.execution import Execution
from gpt.train.sizing.workload import Workload, as_keys, memory_savings

ASSUMED_MFU = 0.4
SHORTEST_ADVISED = 256
ASSUMED_CPU_FLOPS_A_CORE = 2.5e10


@dataclass(frozen=True)
class Plan:
    command: str
    """`pretrain` or `sft`."""
    parameters: int
    trainable_parameters: int
    steps: int | None
    """None if it depends on text that has not been tokenized yet."""
    batch_tokens: int
    micro_batch: int
    accumulation: int
    precision: str
    device: str
    ranks: int
    memory_bytes: dict[str, int]
    available_bytes: int
    host_bytes: int | None
    """What a run on GPUs needs of the host's memory, for all ranks."""
    host_available_bytes: int | None
    """None if the plan is for another machine."""
    tokens_per_second: float
    assumption: str
    advice: str
    """What to change, if the run does not fit."""
    tokens: int | None
    peak_bytes: int
    fits: bool

    def report(self) -> str:
        length = "depend on the data: set train.max_steps, or prepare it first"
        duration = "1B tokens in "
        if self.steps:
            length, duration = f"{self.steps:,} ({self.tokens:,} tokens)", ""
        duration += _duration((self.tokens or 1e9) / self.tokens_per_second)
        fits = "yes" if self.fits else f"no; {self.advice}"
        rows = [
            ("command", f"graft {self.command}"),
            ("parameters", f"{self.parameters:,} ({self.trainable_parameters:,} trained)"),
            ("steps", length),
            (
                "each step",
                f"{self.batch_tokens:,} tokens: micro-batch {self.micro_batch}, "
                f"accumulation {self.accumulation}, {self.ranks} x {self.device}, {self.precision}",
            ),
            ("peak memory", f"{self.peak_bytes / GIB:.2f} GiB a device"),
            *((f"  {part}", f"{size / GIB:.2f}") for part, size in self.memory_bytes.items()),
            *([("host memory", f"{self.host_bytes / GIB:.2f} GiB")] if self.host_bytes else []),
            ("fits", f"{fits} ({self.available_bytes / GIB:.1f} GiB is free for tensors)"),
            ("estimated time", f"{duration}, assuming {self.assumption}; not a measurement"),
        ]
        return "\n".join(f"{label:23}{value}" for label, value in rows)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} seconds"


@dataclass(frozen=True)
class Hardware:
    name: str
    card: Card | None
    """None for the CPU."""
    ranks: int
    host_memory: int | None

    @classmethod
    def named(cls, name: str | None, ranks: int) -> "Hardware":
        """`name` is a card, a memory size or `cpu`; None is what this machine has."""
        if name is None and default_device().type == "cuda":
            found = torch.cuda.get_device_properties()
            speed = known.peak_tflops if (known := find_card(found.name)) else UNLISTED_TFLOPS
            card = Card(found.total_memory / GIB, speed, found.major >= 8)
            return cls(found.name, card, ranks, total_memory())
        if name in (None, "cpu"):
            return cls("cpu", None, ranks, None)
        return cls(name, choose_card(name), ranks, None)

    @property
    def kind(self) -> str:
        return "cuda" if self.card else "cpu"

    @property
    def available(self) -> int:
        if self.card:
            return int(self.card.memory_gib * GIB) - CUDA_OVERHEAD
        return total_memory() // self.ranks

    def fit(self, workload: Workload) -> Execution:
        precision, is_recent = workload.config.train.precision, False
        if self.card:
            if not (is_recent := self.card.has_bfloat16) and precision == "bfloat16":
                raise GraftError(NO_BFLOAT16)
            dtype = DTYPES.get(precision, torch.bfloat16 if is_recent else torch.float16)
        else:
            dtype = pick_dtype(precision, torch.device("cpu"))
        return workload.fit(dtype, self.ranks, self.kind, self.available, is_recent)

    def holds(self, workload: Workload) -> tuple[bool, bool]:
        """Whether the devices have room for it, and whether the host has."""
        footprint = workload.footprint(self.fit(workload), self.ranks, self.kind)
        on_host = not self.host_memory or footprint.on_host() <= self.host_memory
        return sum(footprint.at_peak().values()) <= self.available, on_host


def _advice(workload: Workload, hardware: Hardware) -> str:
    """The cheapest keys with which the run does fit. Each is planned before it is offered."""
    on_device, on_host = hardware.holds(workload)
    if on_device:
        return "" if on_host else "the host needs more memory, or the model must be smaller"
    changes: dict[str, object] = {}
    for saving in memory_savings(workload, hardware.fit(workload), hardware.kind):
        changes |= saving
        if all(hardware.holds(workload.with_keys(changes))):
            return f"it fits with {as_keys(changes)}"
    key, length = workload.length_key, workload.sequence_length
    while (length := length // 2) >= SHORTEST_ADVISED:
        if all(hardware.holds(workload.with_keys(changes, length))):
            return f"it fits with {as_keys(changes | {key: length})}"
    return "it needs more memory, or a smaller model"


def make_plan(workload: Workload, steps: int | None, hardware: Hardware) -> Plan:
    config, card, execution = workload.config, hardware.card, hardware.fit(workload)
    if card:
        flops = ASSUMED_MFU * card.peak_tflops * 1e12 * hardware.ranks
        assumption = f"{ASSUMED_MFU:.0%} of {card.peak_tflops:g} TFLOP/s a card"
    else:
        flops = ASSUMED_CPU_FLOPS_A_CORE * torch.get_num_threads()
        assumption = f"{flops / 1e9:.0f} GFLOP/s"
    recomputing = 4 / 3 if config.train.activation_checkpointing else 1
    footprint = workload.footprint(execution, hardware.ranks, hardware.kind)
    advice = _advice(workload, hardware)
    return Plan(
        command="sft" if workload.packed else "pretrain",
        parameters=workload.parameters,
        trainable_parameters=workload.trainable,
        steps=steps,
        batch_tokens=config.train.batch_tokens,
        micro_batch=execution.micro_tokens // workload.sequence_length,
        accumulation=execution.passes,
        precision=str(execution.dtype).removeprefix("torch."),
        device=hardware.name,
        ranks=hardware.ranks,
        memory_bytes=footprint.at_peak(),
        available_bytes=hardware.available,
        host_bytes=footprint.on_host() if card else None,
        host_available_bytes=hardware.host_memory,
        tokens_per_second=flops / (workload.flops_per_token * recomputing),
        assumption=assumption,
        advice=advice,
        tokens=steps and steps * config.train.batch_tokens,
        peak_bytes=sum(footprint.at_peak().values()),
        fits=not advice,
    )
