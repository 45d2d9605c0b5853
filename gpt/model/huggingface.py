"""Reading GPT-2, Llama-family and Qwen3 checkpoints."""

import re
from typing import Any

from torch import Tensor

from gpt.errors import GraftError
from gpt.model.shape import GPT2_SWITCHES, RopeScaling, Shape

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
GPT2_NAMES = {
    "wte": "embed_tokens",
    "wpe": "embed_positions",
    "h": "layers",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "ln_f": "norm",
    "attn": "self_attn",
    "c_fc": "up_proj",
}


def import_shape(config: dict[str, Any]) -> Shape:
    """Our switches for a Hugging Face `config.json`."""
    family = config.get("model_type")
    if family == "gpt2":
        return _gpt2_shape(config)
    if family in LLAMA_FAMILY:
        return _llama_shape(config)
    raise GraftError(f"cannot load a {family} model, only gpt2, {', '.join(LLAMA_FAMILY)}")


def _require(config: dict[str, Any], **expected: Any) -> None:
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise GraftError(f"cannot load a model with {key} = {config[key]}")


def _gpt2_shape(config: dict[str, Any]) -> Shape:
    _require(
        config,
        activation_function="gelu_new",
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
    )
    return Shape(
        **GPT2_SWITCHES | {"norm_eps": config["layer_norm_epsilon"]},
        layers=config["n_layer"],
        width=config["n_embd"],
        heads=config["n_head"],
        ffn_width=config.get("n_inner"),  # type: ignore[arg-type]
        context=config["n_positions"],
        vocab_size=config["vocab_size"],
        tied_head=config.get("tie_word_embeddings", True),
    )


def _llama_shape(config: dict[str, Any]) -> Shape:
    _require(config, hidden_act="silu", quantization_config=None)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaling = None
    if rope.get("rope_type") == "llama3":
        scaling = RopeScaling(**{key: rope[key] for key in RopeScaling.model_fields})
    else:
        _require(rope, rope_type="default", type="default")
    context = config["max_position_embeddings"]
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        context = min(context, config["sliding_window"])  # inside the window, attention is full
    attention_bias = config.get("attention_bias", False)
    _require({"mlp_bias": False} | config, mlp_bias=attention_bias)
    return Shape(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        kv_heads=config.get("num_key_value_heads"),  # type: ignore[arg-type]
        head_size=config.get("head_dim"),  # type: ignore[arg-type]
        ffn_width=config["intermediate_size"],
        context=context,
        vocab_size=config["vocab_size"],
        pad_vocab_to=1,
        rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10_000.0),
        rope_scaling=scaling,
        norm_eps=config["rms_norm_eps"],
        qk_norm=config["model_type"] == "qwen3",
        qkv_bias=attention_bias or config["model_type"] == "qwen2",
        bias=attention_bias,
        tied_head=config.get("tie_word_embeddings", False),
        init="gpt2",
    )


def import_weights(config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same weights under our names."""
    if config["model_type"] != "gpt2":
        return {name: value for name, value in weights.items() if "rotary_emb" not in name}
    ours = {}
    for name, value in weights.items():
        if name.startswith("lm_head"):
            ours[name] = value
        elif not re.search(r"\.attn\.(masked_)?bias$", name):  # stored causal masks
            ours |= _gpt2_tensor(name, value)
    return ours


def _gpt2_tensor(name: str, value: Tensor) -> dict[str, Tensor]:
    if ".c_" in name:
        value = value.t()  # GPT-2 stores its projections as (in, out)
    names = our_names_for_gpt2(name)
    parts = value.chunk(len(names))
    return {name: part.contiguous() for name, part in zip(names, parts, strict=True)}


def our_names_for_gpt2(name: str) -> list[str]:
    """One name or, for its joined query, key and value projection, three."""
    name = name.removeprefix("transformer.")
    name = name.replace("attn.c_proj", "attn.o_proj").replace("mlp.c_proj", "mlp.down_proj")
    name = ".".join(["model", *(GPT2_NAMES.get(part, part) for part in name.split("."))])
    return (
        [name.replace("c_attn", f"{part}_proj") for part in "qkv"] if "c_attn" in name else [name]
    )
