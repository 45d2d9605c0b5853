"""How much memory a run's tensors take on one device at their peak, without running it."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gpt.config import RunConfig
from gpt.model.attention import fused_attention, strip_count
from gpt.model.loss import chunk_rows
from gpt.model.positions import rotation_at
from gpt.model.transformer import GPT, count_parameters
from gpt.train.engine import Execution, bucket_elements
from gpt.train.groups import Group

FP32, FP64 = 4, 8
BF16_REDUCE_ELEMENTS = 500_000_000
"""What stage 1 sends at once when it sums bf16 gradients in fp32, whatever the bucket size."""
Parts = dict[str, float]


def saved_by_a_block(model: GPT, dtype: torch.dtype) -> float:
    """Bytes a token that one block keeps for its backward pass, counted on a few real tokens."""
    shape, tokens = model.shape, 8
    block = copy.deepcopy(model.model.layers[0]).to_empty(device="cpu").to(dtype).train()
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x = torch.zeros(1, tokens, shape.width, dtype=dtype, requires_grad=True)
    rotation = None
    if shape.positions == "rotary":
        rotation = rotation_at(torch.arange(tokens)[None], shape, dtype)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = block.forward(x, rotation, lambda q, k, v, _: fused_attention(q, k, v))
    for shared in (*block.parameters(), *(rotation or ())):
        saved.pop(shared.untyped_storage().data_ptr(), None)
    del output
    return sum(saved.values()) / tokens


@dataclass(frozen=True)
class Footprint:
    """Follows what DeepSpeed allocates. It is for eager execution; compiled blocks keep less."""

    model: GPT
    groups: list[Group]
    config: RunConfig
    execution: Execution
    block_bytes: float
    sequence_length: int
    ranks: int
    device_type: str

    def at_peak(self) -> dict[str, int]:
        """Bytes by part, at whichever moment of a step needs the most."""
        moments = (self._end_of_forward(), self._end_of_backward(), self._optimizer_step())
        parts = self._lasting() | max(moments, key=lambda moment: sum(moment.values()))
        # DeepSpeed puts the whole model on each device before it shares anything out.
        start_up: Parts = {"weights at start-up": count_parameters(self.model) * self._bytes}
        parts = max(parts, start_up, key=lambda moment: sum(moment.values()))
        return {name: round(size) for name, size in parts.items()}

    @cached_property
    def _trainable(self) -> int:
        return sum(group.elements for group in self.groups)

    @property
    def _bytes(self) -> int:
        return self.execution.dtype.itemsize

    @property
    def _stage(self) -> int:
        return self.execution.stage

    @property
    def _offloaded(self) -> bool:
        return self.config.zero.offload_optimizer and self.device_type != "cpu"

    @cached_property
    def _largest(self) -> int:
        return max(shape.numel() for group in self.groups for shape in group.shapes)

    def _lasting(self) -> Parts:
        weights: float = count_parameters(self.model) * self._bytes
        if self._stage == 3:
            on_host = self.config.zero.offload_parameters and self.device_type != "cpu"
            weights = 0 if on_host else weights / self.ranks
        sharing = self.ranks if self._stage else 1
        has_masters = self._stage > 0 or self._bytes < FP32
        state = 0.0
        for group in self.groups:
            if group.rule:
                kept = group.rule.state_shapes(*group.shapes[0]).values()
                state += -(-len(group.shapes) // self.ranks) * sum(r * c for r, c in kept)
            else:
                state += 2 * group.elements / sharing
        on_device = FP32 * (not self._offloaded)
        return {
            "weights": weights,
            "master weights": on_device * has_masters * self._trainable / sharing,
            "optimizer state": on_device * state,
        }

    def _gradients(self, *, first_pass: bool) -> float:
        """`first_pass` is before any backward pass, when only buffers that last are there."""
        whole, in_fp32 = self._trainable, self.execution.accumulates_in_fp32
        size = FP32 if in_fp32 else self._bytes
        if self.config.zero.offload_optimizer:
            is_unreduced = self._stage == 1 and not first_pass
            on_host = (2 * FP32 + self._bytes) * whole / self.ranks * (not self._offloaded)
            return is_unreduced * (self._bytes + FP32 * in_fp32) * whole + on_host
        if self._stage == 3:
            return size * whole / self.ranks
        if self._stage == 1 and in_fp32:
            return (FP32 + self._bytes) * whole
        return 0 if first_pass else size * whole / (self.ranks if self._stage == 2 else 1)

    @property
    def _bucket(self) -> int:
        return bucket_elements(self.groups) * self._bytes

    def _gathered(self) -> float:
        """Stage 3's lasting bucket, and the weights that it has fetched for use."""
        if self._stage < 3:
            return 0
        if self.ranks == 1 and not self.config.zero.offload_parameters:
            return self._bucket
        block = count_parameters(self.model.model.layers[0])
        in_use = max(self.model.lm_head.weight.numel(), block) * self._bytes + self._bucket
        return self._bucket + min(count_parameters(self.model) * self._bytes, in_use)

    def _end_of_forward(self) -> Parts:
        shape, head = self.model.shape, self.model.lm_head.weight
        tokens, on_cpu = self.execution.micro_tokens, self.device_type == "cpu"
        stream, block = shape.width * self._bytes, self.block_bytes
        strips = strip_count(self.sequence_length) if on_cpu else 1
        keys = self.sequence_length * (strips + 1) / (2 * strips)
        if shape.dropout and on_cpu:  # no fused kernel for this
            block += 3 * FP32 * shape.query_heads * keys
        elif strips > 1:  # their outputs beside the joined one, and their masks
            masks = keys * self.sequence_length / tokens
            block += (shape.query_heads * shape.head_width + masks) * self._bytes
        logits = min(tokens, chunk_rows(len(head), self.device_type)) * len(head)
        halves = self._bytes < FP32
        loss = logits * (FP32 + 2 * self._bytes * halves) + tokens * 2 * stream
        loss += head.requires_grad * head.numel() * (FP32 + halves * (self._bytes + FP32 * on_cpu))
        # Going back through a block takes a few gradients of its widest layer.
        undoing: float = tokens * 3 * shape.inner_width * self._bytes
        undoing += self._bucket * (self._stage == 2)
        if self.config.train.activation_checkpointing:
            block, undoing = stream, undoing + tokens * block
        accumulating = self.execution.passes > 1
        waiting = self._stage == 1 and accumulating and not self.execution.accumulates_in_fp32
        return {
            "gradients": self._gradients(first_pass=not accumulating),
            "activations": tokens * (shape.layers * block + stream + shape.width * FP32),
            "working space": max(loss, undoing) + self._gathered() + self._bucket * waiting,
        }

    def _end_of_backward(self) -> Parts:
        gradients, in_fp32 = self._gradients(first_pass=False), self.execution.accumulates_in_fp32
        # A tied head's gradient waits for the embedding's, and is then added to it.
        working: float = self._largest * self._bytes * (1 + self.model.shape.tied_head)
        accumulating = self.execution.passes > 1
        if self._stage == 1 and in_fp32 and not self.config.zero.offload_optimizer:
            working = (FP32 + self._bytes) * min(self._trainable, BF16_REDUCE_ELEMENTS)
        elif self._stage in (1, 2):
            working += self._bucket
        if self._stage == 2 and accumulating and not (in_fp32 or self._offloaded):
            # This pass's gradients stand beside the sum, from the time that they leave the bucket.
            fresh = self._bytes * self._trainable / self.ranks
            leave_last = self._bucket >= self._bytes * self._trainable
            working = max(working, self._bucket + fresh) if leave_last else working + fresh
        return {"gradients": gradients, "working space": working + self._gathered()}

    def _optimizer_step(self) -> Parts:
        sharing = self.ranks if self._stage else 1
        gradients = self._gradients(first_pass=False)
        if self._stage == 0 and self._bytes < FP32:
            gradients += FP32 * self._trainable
        # DeepSpeed takes norms in fp64. A matrix rule needs some four copies of its group.
        working = [FP64 * self._largest / sharing * (self._stage > 0)]
        for group in self.groups:
            copies = 4.5 if group.rule else 1 * (self._stage > 0)
            working.append(copies * FP32 * group.elements / sharing)
        return {
            "gradients": gradients,
            "working space": max(working) + self._bucket * (self._stage == 3),
        }
