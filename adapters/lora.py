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


def _add_in_place(layer: Any, x: Tensor) -> Tensor:
    """peft's sum, without its three further passes over the layer's output."""
    rows = x.flatten(0, -2)
    inner = layer.lora_A["default"](layer.lora_dropout["default"](rows)) * layer.scaling["default"]
    out = layer.base_layer(rows).addmm_(inner, layer.lora_B["default"].weight.T)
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
            layer.forward = MethodType(_add_in_place, layer)
    settings.task_type, settings.base_model_name_or_path = peft.TaskType.CAUSAL_LM, base_name
    return settings


def stored_name(parameter: str) -> str:
    name = PREFIX + parameter.replace(".default.", ".")
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
