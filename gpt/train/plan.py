"""What a run will need, said before it starts."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from gpt.errors import GraftError
from gpt.hardware import (
    CARDS,
    DTYPES,
    GIB,
    Card,
    default_device,
    find_card,
    pick_dtype,
    total_memory,
)
from gpt.train.sizing import CUDA_OVERHEAD, Workload, memory_advice

ASSUMED_MFU = 0.4
UNLISTED_TFLOPS = 50
ASSUMED_CPU_FLOPS_A_CORE = 2.5e10


@dataclass(frozen=True)
class Plan:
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
    tokens_per_second: float
    assumption: str
    advice: str

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory_bytes.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.available_bytes

    @property
    def tokens(self) -> int | None:
        return self.steps and self.steps * self.batch_tokens

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "tokens": self.tokens,
            "peak_bytes": self.peak_bytes,
            "fits": self.fits,
        }

    def report(self) -> str:
        length, duration = (
            "depend on the data: set train.max_steps, or prepare it first",
            "1B tokens in ",
        )
        if self.steps:
            length, duration = f"{self.steps:,} ({self.tokens:,} tokens)", ""
        duration += _duration((self.tokens or 1e9) / self.tokens_per_second)
        verdict = "yes" if self.fits else f"no; {self.advice}"
        rows = [
            ("parameters", f"{self.parameters:,} ({self.trainable_parameters:,} trained)"),
            ("steps", length),
            (
                "each step",
                f"{self.batch_tokens:,} tokens: micro-batch {self.micro_batch}, "
                f"accumulation {self.accumulation}, {self.ranks} x {self.device}, {self.precision}",
            ),
            ("peak memory", f"{self.peak_bytes / GIB:.2f} GiB a device"),
            *((f"  {part}", f"{size / GIB:.2f}") for part, size in self.memory_bytes.items()),
            ("fits", f"{verdict} ({self.available_bytes / GIB:.1f} GiB is free for tensors)"),
            ("estimated time", f"{duration}, assuming {self.assumption}; not a measurement"),
        ]
        return "\n".join(f"{label:23}{value}" for label, value in rows)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} seconds"


def make_plan(workload: Workload, steps: int | None, device: str | None, ranks: int) -> Plan:
    """`device` is a card's name or `cpu`; None is what this machine has."""
    config = workload.config
    local_card = None
    if device is None and default_device().type == "cuda":
        found = torch.cuda.get_device_properties()
        device, local_card = (
            found.name,
            Card(found.total_memory / GIB, UNLISTED_TFLOPS, found.major >= 8),
        )
    device = device or "cpu"
    if device == "cpu":
        dtype = pick_dtype(config.train.precision, torch.device("cpu"))
        available = total_memory() // ranks
        flops = ASSUMED_CPU_FLOPS_A_CORE * torch.get_num_threads()
        assumption = f"{flops / 1e9:.0f} GFLOP/s"
    elif card := find_card(device) or local_card:
        fastest = torch.bfloat16 if card.has_bfloat16 else torch.float16
        dtype = DTYPES.get(config.train.precision, fastest)
        available = int(card.memory_gib * GIB) - CUDA_OVERHEAD
        flops = ASSUMED_MFU * card.peak_tflops * 1e12 * ranks
        assumption = f"{ASSUMED_MFU:.0%} of {card.peak_tflops:g} TFLOP/s a card"
    else:
        raise GraftError(f"no figures for {device}: choose --card from cpu, {', '.join(CARDS)}")
    device_type = "cpu" if device == "cpu" else "cuda"
    execution = workload.fit(dtype, ranks, device_type, available)
    recomputing = 4 / 3 if config.train.activation_checkpointing else 1
    return Plan(
        parameters=workload.parameters,
        trainable_parameters=workload.trainable,
        steps=steps,
        batch_tokens=config.train.batch_tokens,
        micro_batch=execution.micro_tokens // workload.sequence_length,
        accumulation=execution.passes,
        precision=str(dtype).removeprefix("torch."),
        device=device,
        ranks=ranks,
        memory_bytes=workload.memory(execution, ranks, device_type),
        available_bytes=available,
        tokens_per_second=flops / (workload.flops_per_token * recomputing),
        assumption=assumption,
        advice=memory_advice(config),
    )
