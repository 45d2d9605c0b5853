"""Training LoRA adapters with peft, and naming their weights as peft's files do."""

from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from adapters.config import LoraConfig
from gpt.model.loading.compressed import Nf4Linear, import_bitsandbytes, weight_shapes
from gpt.model.loading.lazy import DeferredInit, LazyWeights
from gpt.model.transformer import GPT
from gpt.storage.tensors import LazyTensor

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."


def block_linears(model: GPT) -> dict[str, Any]:
    """What an adapter attaches to. peft's `all-linear` would take the head, which may be tied."""
    modules = model.model.layers.named_modules(prefix="model.layers")
    return {name: module for name, module in modules if name.endswith("_proj")}


def add_low_rank(out: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float = 1) -> Tensor:
    """`out + scale * x @ down.T @ up`: in place, or with matrices of its own for each row."""
    if down.ndim == 3:  # as sums, for which the compiler reads the adapters' tables in place
        return out + (up * (down * x).sum(-1, keepdim=True)).sum(1, keepdim=True)
    inner = x.flatten(0, -2) @ down.T
    out.flatten(0, -2).addmm_(inner if scale == 1 else inner * scale, up)
    return out


def _forward(layer: Any, x: Tensor) -> Tensor:
    """peft's sum, without its three further passes over the layer's output."""
    rows, (down, up) = x.flatten(0, -2), (m["default"].weight for m in (layer.lora_A, layer.lora_B))
    dropped, scale = layer.lora_dropout["default"](rows), layer.scaling["default"]
    out = add_low_rank(layer.base_layer(rows), dropped, down, up.T, scale)
    return out.unflatten(0, x.shape[:-1])


def _import_peft() -> Any:
    with suppress(ImportError):  # plain LoRA can do without it
        import_bitsandbytes()  # before peft does
    import peft

    return peft


def add_lora(model: GPT, config: LoraConfig, base_name: str) -> Any:
    """Freeze `model`, put trainable matrices beside its linear layers, and return peft's config."""
    peft = _import_peft()
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        use_rslora=config.variant == "rslora",
        use_dora=config.variant == "dora",
        target_modules=sorted({name.rpartition(".")[2] for name in block_linears(model)}),
    )
    peft.inject_adapter_in_model(settings, model)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear) and not settings.use_dora:
            layer.forward = MethodType(_forward, layer)
    settings.task_type, settings.base_model_name_or_path = peft.TaskType.CAUSAL_LM, base_name
    return settings


def add_lazy_lora(
    model: GPT, base: LazyWeights, config: LoraConfig, base_name: str
) -> tuple[Any, LazyWeights]:
    """`add_lora` for an empty model. Also returns what all its weights start from."""
    _import_peft()  # or the tensors that it makes on import would be empty too
    deferred, linears = DeferredInit(), block_linears(model)
    with deferred.recording():
        settings = add_lora(model, config, base_name)
    stored = {name: name.replace(".base_layer.", ".") for name in weight_shapes(model)}
    weights = {name: base[plain] for name, plain in stored.items() if plain in base}
    if settings.use_dora:
        for name, linear in linears.items():
            lengths = partial(_row_lengths, linear, base[f"{name}.weight"])
            magnitude = LazyTensor(torch.Size([linear.out_features]), lengths)
            weights[f"{name}.lora_magnitude_vector.default.weight"] = magnitude
    return settings, weights | deferred.weights_of(model)


def _row_lengths(linear: Any, stored: LazyTensor) -> Tensor:
    """DoRA starts from those of the weight that the layer computes with."""
    weight = linear.weight.cpu() if isinstance(linear, Nf4Linear) else stored.read()
    return weight.float().norm(dim=1)


def stored_name(parameter: str) -> str:
    name = PREFIX + parameter.replace(".default.", ".")
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
