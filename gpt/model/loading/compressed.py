"""Frozen linear layers that keep their weight in fewer bits, and QLoRA's NF4 among them."""

import logging
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from gpt.model.transformer import GPT

NF4_BLOCK = 64
"""Weights that share one fp32 scale, as by default in transformers: 4.5 bits a weight."""
QUANTIZED_AT_ONCE = 2**12 * NF4_BLOCK
"""On a CPU, quantizing makes several fp32 copies of its input."""
DEQUANTIZED_AT_ONCE = 2**20
"""A CPU multiplies by a plain copy, and its allocator holds on to a dozen of those."""


@cache
def import_bitsandbytes() -> Any:
    """On some CPUs it would fetch a kernel from the hub, or warn that it cannot. We use none."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    fetcher = sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    try:
        import bitsandbytes
    finally:
        if fetcher is None:
            del sys.modules["kernels"]
    return bitsandbytes


class CompressedLinear(nn.Linear):
    """Takes the place of an empty layer. It is an `nn.Linear`, so that peft adapts it."""

    def __init__(self, linear: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias

    def compress(self, weight: Tensor) -> None:
        """Keep `weight`, on its device."""
        raise NotImplementedError

    def decompress(self) -> Tensor:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.decompress()


class Nf4Linear(CompressedLinear):
    """4-bit NormalFloat, on bitsandbytes' kernels. They never make the host wait."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        import_bitsandbytes()
        self._allocate(linear.weight)

    def _allocate(self, weight: Tensor) -> None:
        pairs, blocks = (-(-weight.numel() // size) for size in (2, NF4_BLOCK))
        self.packed = nn.Buffer(weight.new_empty(pairs, 1, dtype=torch.uint8))
        # fp32 numbers as bytes, which a change of the model's dtype leaves alone.
        self.scales = nn.Buffer(weight.new_empty(4 * blocks, dtype=torch.uint8))

    def compress(self, weight: Tensor) -> None:
        quantize = import_bitsandbytes().functional.quantize_4bit
        self._allocate(weight)
        size = weight.numel() if weight.is_cuda else QUANTIZED_AT_ONCE
        for part, packed, scales in zip(
            weight.flatten().split(size),
            self.packed.split(-(-size // 2)),
            self.scales.view(torch.float32).split(-(-size // NF4_BLOCK)),
            strict=True,
        ):
            quantize(part, absmax=scales, out=packed, blocksize=NF4_BLOCK, quant_type="nf4")

    def _state(self, scales: Tensor, rows: int, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        absmax, shape = scales.view(torch.float32), (rows, self.in_features)
        return QuantState(absmax, shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)

    def decompress(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(
            self.packed, self._state(self.scales, self.out_features, torch.float32)
        )

    def forward(self, x: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        rows, width = self.out_features, self.in_features
        if x.is_cuda or torch.is_grad_enabled() or width % NF4_BLOCK:
            return matmul_4bit(
                x, self.packed, self._state(self.scales, rows, x.dtype), bias=self.bias
            )
        out, step = x.new_empty(*x.shape[:-1], rows), max(1, DEQUANTIZED_AT_ONCE // width)
        packed, scales = (whole.view(rows, -1).split(step) for whole in (self.packed, self.scales))
        for codes, own, part in zip(packed, scales, out.split(step, -1), strict=True):
            matmul_4bit(x, codes, self._state(own.flatten(), len(own), x.dtype), out=part)
        return out if self.bias is None else out.add_(self.bias)


def replace_linears(model: GPT, kind: type[CompressedLinear]) -> None:
    """Those of the blocks. The embedding and the head stay exact, as in QLoRA."""
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.layers.set_submodule(name, kind(module))


def compressed_layers(model: nn.Module) -> dict[str, CompressedLinear]:
    """By the names that their weights would have."""
    modules = model.named_modules()
    return {f"{name}.weight": m for name, m in modules if isinstance(m, CompressedLinear)}


def weight_shapes(model: nn.Module) -> dict[str, torch.Size]:
    """Of the parameters, and of the weights that are compressed."""
    return {name: parameter.shape for name, parameter in model.named_parameters()} | {
        name: torch.Size((layer.out_features, layer.in_features))
        for name, layer in compressed_layers(model).items()
    }
