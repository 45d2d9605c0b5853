"""Training's fast paths, each with the trial on which it has to match the plain one."""

import copy
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpt.data.batches import Batch, Padding, Row, collate
from gpt.device.fast_paths import compile_checked, fall_back, matches_plain, with_gradients
from gpt.model.attention import PackedAttention, fused_attention, within
from gpt.model.loading.compressed import compressed_layers
from gpt.model.loss import chunk_rows, cross_entropy, fusable_cross_entropy
from gpt.model.positions import rotation_at
from gpt.model.shape import Shape
from gpt.model.transformer import GPT, Block
from gpt.train.optim.rules import Arithmetic, descend, nesterov
from gpt.train.sizing.execution import Execution

TRIAL_ROWS, TRIAL_ELEMENTS = 1024, 2**20
"""The compiler tunes its kernels for the first size that it sees, so trials are not tiny."""


def varlen_is_right(shape: Shape, dtype: torch.dtype, device: torch.device) -> bool:
    """On examples that share a passage or nothing, with padding behind them."""
    texts = [[1] * 150 + [2] * 30, [1] * 150 + [3] * 9, [4] * 41]
    rows = [Row(np.array(text, np.uint32), np.ones(len(text), bool)) for text in texts]
    plain, padded = collate(rows), collate(rows, Padding(1024, 200))

    def trial(batch: Batch, window: int | None) -> list[Tensor]:
        attend: Any = batch.to(device).packing
        sizes = (shape.heads, shape.kv_heads, shape.kv_heads)
        inputs = [
            torch.randn(1, padded.tokens.numel(), heads, shape.head_size, device=device)
            .to(dtype)
            .requires_grad_()
            for heads in sizes
        ]
        mixed = attend(*(x[:, : batch.tokens.numel()] for x in inputs), 0.0, window=window)
        return with_gradients(mixed[:, : plain.tokens.numel()], inputs)

    def is_right(window: int | None) -> bool:
        fast, slow = partial(trial, padded, window), partial(trial, plain, window)
        return matches_plain("variable-length attention", fast, slow, dtype, device)

    return all(map(is_right, {window and min(window, 8) for window in shape.windows}))


def compile_loss(model: GPT, execution: Execution, device: torch.device) -> None:
    vocabulary = model.shape.embedding_rows
    rows = min(TRIAL_ROWS, chunk_rows(execution.micro_tokens, vocabulary, device.type))
    # Peaked, or beside the targets' ones the softmax would be too small to count.
    logits = torch.randn(rows, vocabulary, dtype=execution.dtype, device=device).mul_(8)
    targets = torch.randint(vocabulary, (rows, 1), device=device)
    model.lm_head.cross_entropy = compile_checked(
        "the compiled loss", fusable_cross_entropy, cross_entropy, logits, targets
    )


def compile_arithmetic(momentum: float, dtype: torch.dtype, device: torch.device) -> Arithmetic:
    first, second, third = (torch.randn(TRIAL_ELEMENTS, device=device) for _ in range(3))
    half, name = torch.full((), 0.5, device=device), "the compiled optimizer"
    return Arithmetic(
        compile_checked(name, nesterov, nesterov, first, second, half, momentum, dtype),
        compile_checked(name, descend, descend, first, third.to(dtype), half, half / 4),
    )


class CompiledBlocks:
    """Compiles one block and reuses it for all: a fraction of the time of a whole-model graph."""

    def __init__(self, model: GPT, execution: Execution, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, execution.dtype, device
        self.twin = copy.deepcopy(model.model.layers[0]).to("meta", self.dtype)
        self.forward = torch.compile(Block.forward, dynamic=execution.varlen or None)
        self.checked: set[object] = set()
        self.is_trusted = True
        for block in model.model.layers:
            block.forward = MethodType(self.forward, block)

    def check(self, batch: Batch) -> None:
        """Each new shape may compile new code. The masks of plain packing never repeat."""
        is_static = not isinstance(batch.packing, PackedAttention)
        key = is_static and tuple(tensor.shape for tensor in batch.tensors)
        if key in self.checked or not self.is_trusted:
            return
        self.checked.add(key)
        batch = batch.to(self.device)
        fast, plain = (partial(self._trial, run, batch) for run in (self.forward, Block.forward))
        name, weights = "the compiled block", self.model.model.layers.parameters()
        # ZeRO lays weights end to end, and the compiler's GPU kernels take them for aligned.
        if self.device.type == "cuda" and any(weight.data_ptr() % 16 for weight in weights):
            self.is_trusted = fall_back(name, "needs sizes that are multiples of 8")
        else:
            self.is_trusted = matches_plain(name, fast, plain, self.dtype, self.device)
        self.twin.to("meta")
        if not self.is_trusted:
            for block in self.model.model.layers:
                del block.forward

    def _trial(self, forward: Any, batch: Batch) -> list[Tensor]:
        """With random weights, since a new model's zeros would hide most of the block."""
        shape, block = self.model.shape, self.twin.to_empty(device=self.device)
        for weight in block.parameters():
            nn.init.normal_(weight, float(weight.ndim == 1), weight.size(-1) ** -0.5)
        for layer in compressed_layers(block).values():
            drawn = torch.randn(layer.out_features, layer.in_features, device=self.device)
            layer.compress(drawn.mul_(layer.in_features**-0.5))
        block.train(not block.has_dropout)  # the compiler draws other random numbers
        x = torch.randn(*batch.tokens.shape, shape.width, dtype=self.dtype, device=self.device)
        positions = torch.arange(x.size(1), device=self.device)[None]
        rotation = (
            rotation_at(positions, shape, self.dtype) if shape.positions == "rotary" else None
        )
        # Layers with and without a sliding window are compiled apart.
        rules = (within(window, batch.packing or fused_attention) for window in set(shape.windows))
        output = torch.cat([forward(block, x.requires_grad_(), rotation, rule) for rule in rules])
        return with_gradients(output, [x, *(p for p in block.parameters() if p.requires_grad)])
