"""Training LoRA adapters with peft, and naming their weights as peft's files do."""

from types import MethodType
from typing import Any

from torch import Tensor

from adapters.config import LoraConfig
from gpt.model.transformer import GPT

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


def add_lora(model: GPT, config: LoraConfig, base_name: str) -> Any:
    """Freeze `model`, put trainable matrices beside its linear layers, and return peft's config."""
    import peft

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


def stored_name(parameter: str) -> str:
    name = PREFIX + parameter.replace(".default.", ".")
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
