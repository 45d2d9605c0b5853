"""Reading GPT-2, Llama-family and Gemma 3 checkpoints."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from gpt.errors import GraftError
from gpt.model.shape import GEMMA3_SWITCHES, GPT2_SWITCHES, LinearScaling, Llama3Scaling, Shape
from gpt.notes import note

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
GEMMA3_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "tie_word_embeddings": True,
}
"""Published configs leave out what is at its default in transformers."""
UNUSED_WEIGHTS = re.compile(
    r"rotary_emb|\.attn\.(masked_)?bias$"  # stored frequencies and causal masks
    r"|^(model\.)?(vision_tower|multi_modal_projector)\."
)


def import_shape(config: dict[str, Any]) -> Shape:
    """Our switches for a Hugging Face `config.json`."""
    if (family := config.get("model_type")) not in FAMILIES:
        raise GraftError(f"cannot load a {family} model, only {', '.join(FAMILIES)}")
    _require(config, quantization_config=None)
    return FAMILIES[family](config)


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


def _rotary(rope: dict[str, Any], theta: float) -> dict[str, Any]:
    kinds: dict[str, Any] = {"default": None, "linear": LinearScaling, "llama3": Llama3Scaling}
    if (name := rope.get("rope_type") or rope.get("type", "default")) not in kinds:
        raise GraftError(f"cannot load a model with rope_type = {name}, only {', '.join(kinds)}")
    scaling = (kind := kinds[name]) and kind(**{key: rope[key] for key in kind.model_fields})
    return {"rope_theta": rope.get("rope_theta") or theta, "rope_scaling": scaling}


def _sliding(config: dict[str, Any], is_global: Callable[[int], bool]) -> dict[str, Any]:
    """`is_global` is the family's rule, for configs that do not list their layers."""
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types")
    full = [i for i in layers if (kinds[i] == "full_attention" if kinds else is_global(i))]
    if not (window := config.get("sliding_window", 4096)) or len(full) == len(layers):
        return {}
    return {"sliding_window": window, "global_layers": full}


def _decoder_switches(config: dict[str, Any]) -> dict[str, Any]:
    """What Llama's descendants all spell alike."""
    return {
        "layers": config["num_hidden_layers"],
        "width": config["hidden_size"],
        "heads": config["num_attention_heads"],
        "kv_heads": config.get("num_key_value_heads"),
        "head_size": config.get("head_dim"),
        "ffn_width": config["intermediate_size"],
        "context": config["max_position_embeddings"],
        "vocab_size": config["vocab_size"],
        "pad_vocab_to": 1,
        "norm_eps": config["rms_norm_eps"],
        "tied_head": config.get("tie_word_embeddings", False),
        "init": "gpt2",
    }


def _llama_shape(config: dict[str, Any]) -> Shape:
    family, attention_bias = config["model_type"], config.get("attention_bias", False)
    _require({"mlp_bias": False} | config, hidden_act="silu", mlp_bias=attention_bias)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    switches = _decoder_switches(config) | _rotary(rope, config.get("rope_theta", 10_000.0))
    if family == "mistral":
        switches |= _sliding(config, lambda _: False)
    elif family != "llama" and config.get("use_sliding_window"):
        switches |= _sliding(config, lambda layer: layer < config.get("max_window_layers", 28))
    return Shape(
        **switches,
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        bias=attention_bias,
    )


def _gemma3_text_shape(config: dict[str, Any]) -> Shape:
    config = GEMMA3_DEFAULTS | {key: value for key, value in config.items() if value is not None}
    _require(
        config,
        hidden_activation="gelu_pytorch_tanh",
        attention_bias=False,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        use_bidirectional_attention=False,
    )
    ropes = config.get("rope_parameters", {})
    rope = ropes.get("full_attention", {}) | config.get("rope_scaling", {})
    switches = _decoder_switches(config) | _rotary(rope, config["rope_theta"])
    if windows := _sliding(config, lambda i: (i + 1) % config["sliding_window_pattern"] == 0):
        local = ropes.get("sliding_attention", {})
        _require(local, rope_type="default")
        windows["local_rope_theta"] = local.get("rope_theta", config["rope_local_base_freq"])
    query_scalar = config["query_pre_attn_scalar"]
    return Shape(**switches | windows | GEMMA3_SWITCHES, query_scalar=query_scalar)


def _gemma3_shape(config: dict[str, Any]) -> Shape:
    _note_vision_tower()
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings")}
    return _gemma3_text_shape(config["text_config"] | tied)


@cache  # a command opens its model several times
def _note_vision_tower() -> None:
    note("this Gemma 3 checkpoint also reads images: its vision tower is left out")


FAMILIES = {
    "gpt2": _gpt2_shape,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama_shape),
    "gemma3_text": _gemma3_text_shape,
    "gemma3": _gemma3_shape,
}


def import_weights(config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same weights under our names. Each is converted by itself."""
    ours: dict[str, Tensor] = {}
    is_gpt2 = config["model_type"] == "gpt2"
    for name, value in weights.items():
        if names := our_names(name, is_gpt2):
            if is_gpt2 and ".c_" in name:  # GPT-2 stores its projections as (in, out)
                value = value.t()
            parts = (part.contiguous() for part in value.chunk(len(names)))
            ours.update(zip(names, parts, strict=True))
    return ours


def our_names(name: str, is_gpt2: bool) -> list[str]:
    """One name, none for what is left out, or three for GPT-2's joined attention projection."""
    if UNUSED_WEIGHTS.search(name):
        return []
    if not is_gpt2 or name.startswith("lm_head"):
        return [name.replace("language_model.", "")]  # where Gemma 3 keeps its text model
    name = name.removeprefix("transformer.")
    name = name.replace("attn.c_proj", "attn.o_proj").replace("mlp.c_proj", "mlp.down_proj")
    name = ".".join(["model", *(GPT2_NAMES.get(part, part) for part in name.split("."))])
    return (
        [name.replace("c_attn", f"{part}_proj") for part in "qkv"] if "c_attn" in name else [name]
    )
