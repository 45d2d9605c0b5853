"""Linear layers for decoding, which reads every weight once a token and so wants them small."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from gpt.device.hardware import default_device, free_memory, pick_dtype
from gpt.errors import GraftError
from gpt.model.loading.compressed import (
    CompressedLinear,
    Nf4Linear,
    compressed_layers,
    import_bitsandbytes,
)
from gpt.model.store import StoredModel
from gpt.model.transformer import GPT, count_parameters, empty_model

SMALL_WIDTH = 192
"""Up to this, a model stays in the CPU's caches, and neither packing nor compiling pays."""
FEW_ROWS = 16
"""Up to this, reading the weights sets a product's pace; with more, the arithmetic does."""
LARGE_PARAMETERS = 2**29
"""From here on, memory counts for more than what a packed fp32 copy of the head gains."""
CACHED_ELEMENTS = 2**18
"""As many fp32 numbers stay in a core's own cache."""

Product = Callable[[Tensor], Tensor]

# The compiler cannot look into a packed weight, so it is given a number that stands for one.
_products: WeakValueDictionary[int, Product] = WeakValueDictionary()


def _multiply(x: Tensor, handle: Tensor, _: int) -> Tensor:
    # Or torch asks the packed weight for an override, and its refusal is a slow C++ exception.
    with torch._C.DisableTorchFunction():
        return _products[handle.item()](x)  # type: ignore[index]


_library = torch.library.Library("graft", "DEF")
_library.define("multiply(Tensor x, Tensor handle, int outputs) -> Tensor")
_library.impl("multiply", _multiply, "CPU")
_library.impl("multiply", lambda x, _, outputs: x.new_empty(*x.shape[:-1], outputs), "Meta")


def _kernel(operator: Any) -> Callable[..., Tensor]:
    """Without the Python around it, which searches all arguments for packed ones on each call."""
    return operator.default._op


class CompactLinear(nn.Module):
    """Stands in for a linear layer, with the weight in another form."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias
        self.like = linear.weight.new_zeros(())

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x) if self.bias is None else self.multiply(x) + self.bias

    @property
    def weight(self) -> Tensor:
        return self.multiply(torch.eye(self.in_features).to(self.like)).T


class PackedLinear(CompactLinear):
    """Laid out once for a CPU kernel, which a plain product does again on every call."""

    def __init__(self, linear: nn.Linear, may_round: bool = False) -> None:
        """Weights in fp16 are read twice as fast, and most published ones lose nothing by it."""
        super().__init__(linear)
        self.may_round = may_round
        self.product = self.pack(linear.weight.detach())
        self.handle = torch.tensor(id(self.product))
        _products[id(self.product)] = self.product

    def pack(self, weight: Tensor) -> Product:
        rounded = weight.half().float()
        error = (rounded - weight).abs().max()
        is_halved = error.isfinite() if self.may_round else error <= 1e-7
        weight = rounded if is_halved else weight
        blocked = torch.ops.mkldnn._reorder_linear_weight(weight, FEW_ROWS)

        def in_full(x: Tensor) -> Tensor:
            return torch.ops.mkldnn._linear_pointwise(x, blocked, None, "none", [], "")

        if not is_halved:
            return in_full
        halves = torch.ops.quantized.linear_prepack_fp16(weight, None)
        few = FEW_ROWS * self.in_features
        in_halves = _kernel(torch.ops.quantized.linear_dynamic_fp16)
        return lambda x: in_halves(x, halves) if x.numel() <= few else in_full(x)

    def multiply(self, x: Tensor) -> Tensor:
        return torch.ops.graft.multiply.default(x, self.handle, self.out_features)


@cache
def _hadamard(size: int) -> Tensor:
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
    return torch.kron(step, _hadamard(size // 2)) if size > 1 else torch.ones(1, 1)


def _rotation_for(weight: Tensor) -> Tensor:
    """An integer product rounds the inputs too, so both sides are first rotated, which spreads a
    few huge activations over many."""
    return _hadamard(math.gcd(weight.size(1), 64)).to(weight.device)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    return (x.float().unflatten(-1, (-1, len(rotation))) @ rotation).flatten(-2)


def _row_scales(x: Tensor, levels: int) -> Tensor:
    """Each row has its own, whatever its neighbours in the batch."""
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / levels


def _to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = _row_scales(x, 127)
    return (x / scales).round_().to(torch.int8), scales


class PackedInt8Linear(PackedLinear):
    """FBGEMM's integer product."""

    LEVELS = 63  # without VNNI, products of inputs with an eighth bit overflow

    def pack(self, weight: Tensor) -> Product:
        self.rotation = _rotation_for(weight)
        integers, scales = _to_int8(_rotate(weight, self.rotation))
        scales = scales.flatten()
        with warnings.catch_warnings(action="ignore"):  # quantized tensors are called deprecated
            zeros = torch.zeros(len(scales), dtype=torch.int64)
            rounded = torch._make_per_channel_quantized_tensor(integers, scales.double(), zeros, 0)
            packed = torch.ops.quantized.linear_prepack(rounded, None)
        product = _kernel(torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32)
        return lambda x: product(x, 1.0, self.LEVELS + 1, packed)

    def multiply(self, x: Tensor) -> Tensor:
        rotated = _rotate(x, self.rotation)
        scale = _row_scales(rotated, self.LEVELS)
        return (super().multiply(rotated / scale) * scale).to(x.dtype)


class Int8Linear(CompressedLinear):
    """bitsandbytes' integer product, which on a GPU is cuBLASLt's.

    Its LLM.int8 layer would make the host wait while it looks for outliers, which no CUDA graph
    can do. The rotation takes the place of that search.
    """

    def compress(self, weight: Tensor) -> None:
        import_bitsandbytes()
        self.rotation = _rotation_for(weight)
        self.integers, self.scales = _to_int8(_rotate(weight, self.rotation))

    def decompress(self) -> Tensor:
        return _rotate(self.integers * self.scales, self.rotation)  # which is its own inverse

    def forward(self, x: Tensor) -> Tensor:
        integers, scales = _to_int8(_rotate(x.flatten(0, -2), self.rotation))
        sums = torch.ops.bitsandbytes.int8_linear_matmul.default(integers, self.integers)
        out = (sums * scales).mul_(self.scales.T).to(x.dtype).unflatten(0, x.shape[:-1])
        return out if self.bias is None else out + self.bias


class WidenedLinear(CompressedLinear):
    """fp32 arithmetic on weights that are kept in 16 bits, for a model too large for more."""

    def compress(self, weight: Tensor) -> None:
        # Published weights are bf16 and lose nothing. Others lose least in fp16.
        is_bf16 = torch.equal(weight.bfloat16().to(weight), weight) or weight.abs().max() > 6e4
        self.halves = weight.to(torch.bfloat16 if is_bf16 else torch.float16, copy=True)

    def decompress(self) -> Tensor:
        return self.halves.float()


@dataclass
class _Pending:
    out: Tensor | None = None


class OutputSlice(nn.Module):
    """Some of the outputs of a wider layer. The first slice computes all; they go in order."""

    def __init__(self, whole: CompactLinear, pending: _Pending, start: int, stop: int) -> None:
        super().__init__()
        self.whole, self.pending, self.start, self.stop = whole, pending, start, stop
        self.in_features, self.out_features = whole.in_features, stop - start
        self.bias = None if whole.bias is None else whole.bias.detach()[start:stop]

    def forward(self, x: Tensor) -> Tensor:
        out = self.whole(x) if self.start == 0 else self.pending.out
        self.pending.out = None if self.stop == self.whole.out_features else out
        return out[..., self.start : self.stop]  # type: ignore[index]

    @property
    def weight(self) -> Tensor:
        return self.whole.weight[self.start : self.stop]


def _joined(linears: list[Any], kind: Callable[[nn.Linear], CompactLinear]) -> list[OutputSlice]:
    """One product in place of several, since starting one costs as much as doing it."""
    ends = list(accumulate((linear.out_features for linear in linears), initial=0))
    stacked = nn.Linear(linears[0].in_features, ends[-1], bias=False, device="meta")
    for name in ("weight", "bias") if linears[0].bias is not None else ("weight",):
        values = torch.cat([getattr(linear, name) for linear in linears])
        setattr(stacked, name, nn.Parameter(values, requires_grad=False))
    whole, pending = kind(stacked), _Pending()
    return [OutputSlice(whole, pending, start, stop) for start, stop in pairwise(ends)]


class Float32Head(nn.Module):
    """Reads small weights and still gives logits that are not rounded to 16 bits."""

    def __init__(self, linear: CompactLinear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden.float())


class WidenedHead(nn.Module):
    """Likewise from the 16-bit weight as it is, widened a few rows at a time."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.rows = head.weight, max(1, CACHED_ELEMENTS // head.in_features)

    def forward(self, hidden: Tensor) -> Tensor:
        rows, widened = hidden.flatten(0, -2).float(), torch.empty(self.rows, hidden.size(-1))
        logits = rows.new_empty(len(self.weight), len(rows))
        for part, out in zip(self.weight.split(self.rows), logits.split(self.rows), strict=True):
            torch.mm(widened[: len(part)].copy_(part), rows.T, out=out)
        return logits.T.contiguous().unflatten(0, hidden.shape[:-1])


def _in_float32(head: nn.Linear) -> nn.Linear:
    linear = nn.Linear(head.in_features, head.out_features, bias=False, device="meta")
    linear.weight = nn.Parameter(head.weight.float(), requires_grad=False)
    return linear


def _can_pack(device: torch.device) -> bool:
    return device.type == "cpu" and "fbgemm" in torch.backends.quantized.supported_engines


def choose_quantization(quantize: str | None, int8: bool) -> str | None:
    """`int8` is another way to say `quantize="int8"`."""
    if quantize not in (None, "nf4", "int8"):
        raise GraftError(f"cannot quantize to {quantize}: choose nf4 or int8")
    if int8 and quantize == "nf4":
        raise GraftError("int8 and nf4 exclude each other: choose one")
    return "int8" if int8 else quantize


def quantized_linear(quantize: str | None, device: torch.device) -> type[CompressedLinear] | None:
    """What holds the blocks' matrices as they are loaded. A CPU's own int8 is packed later."""
    if quantize == "int8":
        return None if _can_pack(device) else Int8Linear
    return Nf4Linear if quantize else None


def load_for_inference(
    stored: StoredModel, dtype: str, quantize: str | None, scoring: bool = False
) -> GPT:
    """For `scoring`, `auto` computes in fp32: 16 bits move an accuracy by tenths of a point."""
    device, is_exact = default_device(), scoring and dtype == "auto"
    linear = quantized_linear(quantize, device)
    if is_exact and device.type == "cuda" and not linear:
        size = count_parameters(empty_model(stored.shape)) * torch.float32.itemsize
        linear = WidenedLinear if size > free_memory(device) / 2 else None
    return stored.load(torch.float32 if is_exact else pick_dtype(dtype, device), device, linear)


def compact_weights(model: GPT, int8: bool, may_round: bool = False) -> None:
    """On a CPU, replace the linear layers of a model that will only be read from."""
    if not (_can_pack(model.device) and (int8 or model.shape.width > SMALL_WIDTH)):
        return
    is_compressed, in_halves = bool(compressed_layers(model)), model.dtype != torch.float32
    if is_compressed or (in_halves and not int8 and count_parameters(model) >= LARGE_PARAMETERS):
        model.set_submodule("lm_head", WidenedHead(model.lm_head))
        return
    kind: Callable[[nn.Linear], CompactLinear] = partial(PackedLinear, may_round=may_round)
    if int8:
        kind = PackedInt8Linear
    model.set_submodule("lm_head", Float32Head(kind(_in_float32(model.lm_head))))
    if in_halves and not int8:
        return
    for block in model.model.layers:
        for part in block.get_submodule("self_attn"), block.get_submodule("mlp"):
            linears: dict[str, Any] = {n: m for n, m in part.named_children() if "_proj" in n}
            *reading, writing = linears  # all but the last take the same input
            slices = _joined([linears[name] for name in reading], kind)
            for name, layer in zip(linears, [*slices, kind(linears[writing])], strict=True):
                part.set_submodule(name, layer)
