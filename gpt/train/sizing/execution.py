"""How a step is carried out. None of this changes what is learned."""

from dataclasses import dataclass

import torch

from gpt.config import RunConfig
from gpt.train.optim.groups import Group

BUCKET_ELEMENTS = 2**25
"""Gradients sent at once. DeepSpeed's default takes 1 to 2 GB whatever the model."""
SAMPLE_CONTEXT = 2048
"""Samples see at most this much, or a large model's KV cache would outgrow its training."""


@dataclass(frozen=True)
class Execution:
    dtype: torch.dtype
    stage: int
    micro_tokens: int
    passes: int
    """Gradient accumulation: the micro-batches of each rank in a step."""
    fullest_tokens: int
    """In the fullest pass. Examples are never split, so theirs are not all alike."""
    flat: bool = False
    """DeepSpeed gets an adapter as a few flat tensors, and never sees the frozen model."""
    varlen: bool = False
    """Examples are padded to a few sizes, and go through variable-length attention."""
    captured: bool = False
    """Each pass is a CUDA graph."""
    compiled: bool = False

    @property
    def zero_passes(self) -> int:
        """The passes that DeepSpeed hears of. Gradients that it does not shard are summed first."""
        return 1 if self.flat or self.stage < 2 else self.passes

    @property
    def accumulates_in_fp32(self) -> bool:
        """In DeepSpeed. Summing many bf16 gradients would lose the small ones."""
        return self.dtype == torch.bfloat16 and self.zero_passes > 1


def bucket_elements(groups: list[Group]) -> int:
    elements = sum(group.elements for group in groups)
    return min(BUCKET_ELEMENTS, elements + elements % 2)  # DeepSpeed takes no odd size


def overlaps(config: RunConfig, execution: Execution, ranks: int, device_type: str) -> bool:
    """Whether stages 1 and 2 send gradients during the backward pass, as stage 3 always does."""
    has_reason = ranks > 1 and device_type == "cuda" and not execution.flat
    return has_reason and execution.stage in (1, 2) and not config.zero.offload_optimizer
