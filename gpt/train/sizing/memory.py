"""How much memory a run's tensors take on one device at their peak, without running it."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpt.config import RunConfig
from gpt.data.batches import Padding
from gpt.generate.kv_cache import cache_bytes
from gpt.model.attention import fused_attention, strip_count
from gpt.model.loading.compressed import compressed_layers, weight_shapes
from gpt.model.loss import chunk_rows
from gpt.model.positions import rotation_at
from gpt.model.shape import Shape
from gpt.model.transformer import GPT, count_parameters
from gpt.train.optim.groups import Group
from gpt.train.sizing.execution import SAMPLE_CONTEXT, Execution, bucket_elements, overlaps

FP32 = 4
GPU_MARGIN = 0.04
"""For what is not followed here: small tensors, and the allocator's rounding."""
Parts = dict[str, float]


class Saved(NamedTuple):
    """Bytes that one block keeps for its backward pass."""

    by_token: float
    fixed: float
    """DoRA keeps tensors of the weights' size."""


def saved_by_a_block(model: GPT, dtype: torch.dtype, device_type: str) -> Saved:
    """Counted on a few real tokens."""
    block = copy.deepcopy(model.model.layers[0]).to_empty(device="cpu").to(dtype).train()
    for name, part in list(block.named_modules()) if device_type == "cuda" else ():
        if isinstance(part, nn.RMSNorm):  # a GPU's keeps only its input, as a CPU's LayerNorm does
            block.set_submodule(name, nn.LayerNorm(part.weight.numel(), dtype=dtype))
        elif isinstance(part, nn.Dropout) and part.p:  # and its mask has one byte a number
            part.forward = lambda x: torch.native_dropout(x, 0.5, True)[0]  # type: ignore[method-assign,assignment]
    few, twice = (_saved_for(block, model.shape, dtype, tokens) for tokens in (4, 8))
    return Saved((twice - few) / 4, 2 * few - twice)


def _saved_for(block: nn.Module, shape: Shape, dtype: torch.dtype, tokens: int) -> int:
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    x = torch.zeros(1, tokens, shape.width, dtype=dtype, requires_grad=True)
    rotation = None
    if shape.positions == "rotary":
        rotation = rotation_at(torch.arange(tokens)[None], shape, dtype)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block.forward(x, rotation, lambda q, k, v, _: fused_attention(q, k, v))
    for shared in (*block.parameters(), *(rotation or ())):
        saved.pop(shared.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


@dataclass(frozen=True)
class Footprint:
    """Follows what DeepSpeed allocates. It is for eager execution; compiled blocks keep less."""

    model: GPT
    groups: list[Group]
    config: RunConfig
    execution: Execution
    saved: Saved
    sequence_length: int
    from_scratch: bool
    packed: bool
    ranks: int
    device_type: str

    def at_peak(self) -> dict[str, int]:
        """Bytes by part, at whichever moment of a run needs the most."""
        moments = [*self._pass(), self._optimizer_step(), self._sampling()]
        parts = self._lasting() | max(moments, key=lambda moment: sum(moment.values()))
        parts = max(parts, self._start_up(), key=lambda moment: sum(moment.values()))
        if self._on_gpu:
            parts["margin"] = GPU_MARGIN * sum(parts.values())
        return {name: round(size) for name, size in parts.items()}

    def on_host(self) -> int:
        """Bytes that all ranks together need of the host's memory, beside their GPUs'."""
        zero, state = self.config.zero, self._state * self.ranks
        # Loading and saving go a group at a time, and a rank may have two copies of one.
        in_transit = 2 * max(self._largest_weight, *(group.elements for group in self.groups))
        in_transit += (self.from_scratch and self._stage < 3) * self._parameters  # drawn whole
        # Master weights, their gradients, the sum of the passes, and a copy to send back.
        offloaded = zero.offload_optimizer * (state + (3 * FP32 + self._bytes) * self._trainable)
        offloaded += zero.offload_parameters * self._bytes * self._parameters
        return round(offloaded + self.ranks * FP32 * in_transit)

    @cached_property
    def _parameters(self) -> int:
        """Other than the quantized ones."""
        return count_parameters(self.model)

    @cached_property
    def _largest_weight(self) -> int:
        return max(map(torch.Size.numel, weight_shapes(self.model).values()))

    @cached_property
    def _weights(self) -> float:
        if self._stage < 3:
            return self._parameters * self._bytes + sum(b.nbytes for b in self.model.buffers())
        on_host = self.config.zero.offload_parameters and self._on_gpu
        return 0 if on_host else self._parameters * self._bytes / self.ranks

    @cached_property
    def _dequantized(self) -> int:
        """A product with many rows works on a plain copy of a quantized matrix."""
        layers = compressed_layers(self.model.model.layers[0]).values()
        return self._bytes * max((m.in_features * m.out_features for m in layers), default=0)

    @cached_property
    def _trainable(self) -> int:
        return sum(group.elements for group in self.groups)

    @cached_property
    def _largest(self) -> int:
        return max(shape.numel() for group in self.groups for shape in group.shapes)

    @property
    def _bytes(self) -> int:
        return self.execution.dtype.itemsize

    @property
    def _stage(self) -> int:
        return self.execution.stage

    @property
    def _sharing(self) -> int:
        return self.ranks if self._stage else 1

    @property
    def _on_gpu(self) -> bool:
        return self.device_type != "cpu"

    @property
    def _offloaded(self) -> bool:
        return self.config.zero.offload_optimizer and self._on_gpu

    @property
    def _bucket(self) -> int:
        return bucket_elements(self.groups) * self._bytes

    @property
    def _state(self) -> float:
        """One rank's optimizer state."""
        numbers = 0.0
        for group in self.groups:
            if group.rule:
                kept = group.rule.state_shapes(*group.shapes[0]).values()
                numbers += -(-len(group.shapes) // self.ranks) * sum(r * c for r, c in kept)
            else:
                numbers += 2 * group.elements / self._sharing
        return FP32 * numbers

    @property
    def _tokens(self) -> int:
        padding = Padding(self.execution.micro_tokens, self.sequence_length)
        tokens = self.execution.fullest_tokens
        return padding.tokens(tokens) if self.execution.varlen else tokens

    def _start_up(self) -> Parts:
        """Stage 3 gets each weight whole before it shares it out, and each stage joins groups."""
        group = max(group.elements for group in self.groups) / self._sharing
        arriving = max(group, (self._stage == 3) * self._largest_weight)
        return {"weights at start-up": self._weights + arriving * self._bytes}

    def _lasting(self) -> Parts:
        on_device = not self._offloaded
        parts = {
            "weights": self._weights,
            "master weights": on_device * bool(self._stage) * FP32 * self._trainable / self.ranks,
            "optimizer state": on_device * self._state,
        }
        if self.execution.captured:  # which evaluation and the next capture's trial cannot use
            parts["CUDA graphs"] = max(sum(moment.values()) for moment in self._pass())
        return parts

    def _gradients(self, *, are_fresh: bool) -> float:
        """Those of earlier passes and, at the end of a backward pass, its fresh ones."""
        whole, execution = self._trainable, self.execution
        size = FP32 if execution.accumulates_in_fp32 else self._bytes
        is_summing = execution.passes > 1
        kept = 0.0
        if self.config.zero.offload_optimizer and not self._on_gpu:
            kept = (2 * FP32 + self._bytes) * whole / self.ranks
        if execution.flat:
            return kept + (self._bytes * (1 + are_fresh) + FP32 * is_summing) * whole
        if self._stage < 2:
            return kept + max(FP32 * is_summing, self._bytes * are_fresh) * whole
        if self.config.zero.offload_optimizer:  # stage 2 keeps an fp32 sum on the GPU all the same
            stays = self._on_gpu and self._stage == 2 and execution.accumulates_in_fp32
            return kept + stays * FP32 * whole / self.ranks
        return (self._stage == 3 or is_summing or are_fresh) * size * whole / self.ranks

    def _gathered(self) -> float:
        """Stage 3's lasting bucket, and the weights that it has fetched for use."""
        if self._stage < 3:
            return 0
        if self.ranks == 1 and not self.config.zero.offload_parameters:
            return self._bucket
        block = count_parameters(self.model.model.layers[0])
        in_use = max(self.model.lm_head.weight.numel(), block) * self._bytes + 2 * self._bucket
        return self._bucket + min(self._parameters * self._bytes, in_use)

    def _sending(self) -> float:
        """The buckets of a backward pass, and the copy of one that is on its way."""
        if self.execution.flat or not self._stage:
            return 0
        is_overlapped = overlaps(self.config, self.execution, self.ranks, self.device_type)
        buckets = (self._stage < 3) * (1 + is_overlapped) * self._bucket
        in_fp32 = self.execution.accumulates_in_fp32
        copies = self._bytes * (in_fp32 or self.ranks > 1) + FP32 * in_fp32 / self.ranks
        return buckets + copies * max(self._largest, self._bucket / self._bytes)

    @cached_property
    def _block(self) -> float:
        """What one block keeps for its backward pass."""
        shape, length, extra = self.model.shape, self.sequence_length, 0.0
        queries, keys = (heads * shape.head_size for heads in (shape.heads, shape.kv_heads))
        strips = 1 if self._on_gpu else strip_count(length)
        seen = length * (strips + 1) / (2 * strips)
        if shape.dropout and not self._on_gpu:  # no fused kernel for this
            extra = 3 * FP32 * shape.heads * seen
        elif strips > 1:  # their outputs beside the joined one, and their masks
            extra = (queries + seen * length / self._tokens) * self._bytes
        elif self._on_gpu and not self.execution.varlen:
            is_repeated = self.packed or self.execution.dtype != torch.bfloat16
            extra = (self.packed * queries + is_repeated * 2 * (queries - keys)) * self._bytes
        return self._tokens * (self.saved.by_token + extra) + self.saved.fixed

    @property
    def _stream(self) -> int:
        return self._tokens * self.model.shape.width * self._bytes

    @property
    def _activations(self) -> float:
        is_recomputed = self.config.train.activation_checkpointing
        last_norm = self._stream * (1 + (not self._on_gpu) * FP32 / self._bytes)
        return (
            self.model.shape.layers * (self._stream if is_recomputed else self._block) + last_norm
        )

    @property
    def _undoing(self) -> float:
        """Going back through a block takes a few gradients of its widest layer."""
        widest = self._tokens * self.model.shape.ffn_width * self._bytes
        recomputed = self.config.train.activation_checkpointing * self._block
        weights = self._gathered() + self._dequantized
        return 2 * widest + self._stream + recomputed + self._sending() + weights

    def _pass(self) -> list[Parts]:
        return [self._loss(), self._start_of_backward(), self._end_of_backward()]

    def _loss(self) -> Parts:
        head, halves = self.model.lm_head.weight, self._bytes < FP32
        logits = chunk_rows(self._tokens, len(head), self.device_type) * len(head)
        copies = FP32 + 2 * self._bytes * halves
        if self._on_gpu and self.config.train.compile is not False:  # should it fuse nothing
            copies = self._bytes + FP32 * (1 + halves)
        head_gradient = FP32 + halves * (self._bytes + FP32 * (not self._on_gpu))
        working = logits * copies + 3 * self._stream + self._gathered()
        return {
            "gradients": self._gradients(are_fresh=False),
            "activations": self._activations,
            "working space": working + head.requires_grad * head.numel() * head_gradient,
        }

    def _start_of_backward(self) -> Parts:
        head = self.model.lm_head.weight
        waits = head.requires_grad and (self._stage < 2 or self.model.shape.tied_head)
        return {
            "gradients": self._gradients(are_fresh=self._stage == 2 and not self.execution.flat),
            "activations": self._activations,
            "working space": self._undoing + waits * head.numel() * self._bytes + self._resummed,
        }

    @property
    def _resummed(self) -> float:
        """At stage 2, a pass's gradients stand beside their sum unless that is in fp32."""
        is_beside = self.execution.zero_passes > 1 and not self.execution.accumulates_in_fp32
        is_beside &= self._stage == 2 and not self._offloaded
        return is_beside * self._bytes * self._trainable / self.ranks

    def _end_of_backward(self) -> Parts:
        # A tied head's gradient waits for the embedding's, and is then added to it.
        largest, is_tied = self._largest * self._bytes, self.model.shape.tied_head
        first_block = self._undoing + is_tied * largest
        if not self.config.train.activation_checkpointing:
            first_block += self._block
        sending = largest + self._sending() + self._gathered()
        if self._stage == 1 and not self._offloaded:  # where the buckets are emptied
            sending += max(0, self._bytes * self._trainable / self.ranks - self._bucket) - largest
        embedding = largest * (1 + is_tied) + self._gathered()
        return {
            "gradients": self._gradients(are_fresh=True),
            "working space": max(first_block, sending, embedding) + self._resummed,
        }

    def _optimizer_step(self) -> Parts:
        # A matrix rule needs some four copies of its group, and saving gathers a group whole.
        copies = [
            max((4.5 * bool(group.rule) + bool(self._stage)) / self._sharing, 2 * (self.ranks > 1))
            * group.elements
            for group in self.groups
        ]
        size = FP32 if self.execution.accumulates_in_fp32 else self._bytes
        return {
            "gradients": (not self._offloaded) * size * self._trainable / self._sharing,
            "working space": FP32 * max(copies) + self._bucket * (self._stage == 3),
        }

    def _sampling(self) -> Parts:
        """The samples' KV cache, beside the one of half the size that it grows from."""
        settings, shape = self.config.train, self.model.shape
        if not (settings.sample_tokens and self._on_gpu):
            return {}
        context = min(self.sequence_length, SAMPLE_CONTEXT)
        count, length = len(settings.sample_prompts), min(context, settings.sample_tokens + 256)
        if self.packed:
            count, length = 2, context
        # In these passes stage 3 holds up to a table and a block more than the weights in use.
        spare = self._largest_weight + count_parameters(self.model.model.layers[0])
        idle = (self._stage == 3 and self.ranks > 1) * spare * self._bytes
        return {
            "samples": 1.5 * cache_bytes(shape, self.execution.dtype, count, length),
            "working space": self._gathered() + idle + self._dequantized,
        }
