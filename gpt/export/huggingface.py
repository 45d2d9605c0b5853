"""A stock Hugging Face folder: no remote code, and nothing of Graft needed to load it."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from gpt.chat.model_template import ModelTemplate
from gpt.errors import GraftError
from gpt.export.pre_tokenizers import pre_tokenizer_name
from gpt.export.source import Source, Weights
from gpt.model.huggingface import GPT2_NAMES
from gpt.model.shape import LinearScaling, Llama3Scaling, Shape
from gpt.model.store import WEIGHTS_FILE
from gpt.tokenizer import DEFINITION_FILE

GENERATION_FILE = "generation_config.json"
ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}
STYLE = ("positions", "norm", "ffn", "sandwich_norm", "scaled_embedding")
ATTENTION = ("qk_norm", "qkv_bias", "bias")
EXTRAS = ("sliding_window", "global_layers", "local_rope_theta", "query_scalar")


def _family(shape: Shape) -> str | None:
    style, attention = (tuple(getattr(shape, key) for key in keys) for keys in (STYLE, ATTENTION))
    if style == ("rotary", "offset_rms", "geglu", True, True) and attention == (True, False, False):
        # Its local layers are never scaled, and llama.cpp knows only linear scaling for the rest.
        scales_locally = shape.rope_scaling and shape.sliding_window and not shape.local_rope_theta
        is_odd = scales_locally or isinstance(shape.rope_scaling, Llama3Scaling)
        return None if is_odd else "gemma3_text"
    if shape.local_rope_theta or shape.query_gain != 1:
        return None
    if style == ("rotary", "rms", "swiglu", False, False):
        families = {(True, False, False): "qwen3", (False, True, False): "qwen2"}
        if not shape.sliding_window:
            families |= {(False, biased, biased): "llama" for biased in (False, True)}
        elif not shape.global_layers:
            families[False, False, False] = "mistral"
        return families.get(attention)
    has_plain_heads = shape.heads == shape.kv_heads and shape.heads * shape.head_size == shape.width
    is_gpt2 = has_plain_heads and shape.bias and not (shape.qk_norm or shape.sliding_window)
    return "gpt2" if is_gpt2 and style == ("learned", "layer", "gelu", False, False) else None


def stock_family(shape: Shape) -> str:
    """The model type in transformers that computes what `shape` does."""
    if family := _family(shape):
        return family
    switches = [*STYLE, *ATTENTION, *(key for key in EXTRAS if getattr(shape, key))]
    described = ", ".join(f"{name}={getattr(shape, name)}" for name in switches)
    raise GraftError(f"no stock model ({', '.join(ARCHITECTURES)}) has {described} and these heads")


def stock_weights(shape: Shape, weights: Weights) -> Weights:
    """Under the stock family's names, and without the padding of the vocabulary."""
    padded = ("model.embed_tokens.weight", "lm_head.weight")
    cut = (
        (name, value[: shape.vocab_size] if name in padded else value) for name, value in weights
    )
    return _as_gpt2(dict(cut)).items() if stock_family(shape) == "gpt2" else cut


def _as_gpt2(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    for name in [name for name in weights if name.endswith("q_proj.weight")]:
        layer = name.removesuffix("q_proj.weight")
        no_bias = weights[name].new_zeros(len(weights[name]))
        for kind in ("weight", "bias"):
            parts = [weights.pop(f"{layer}{part}_proj.{kind}", no_bias) for part in "qkv"]
            weights[f"{layer}c_attn.{kind}"] = torch.cat(parts)
    names = {ours: theirs for theirs, ours in GPT2_NAMES.items()}
    names |= {"model": "transformer", "o_proj": "c_proj", "down_proj": "c_proj"}
    renamed = {}
    for ours, value in weights.items():
        name = ".".join(names.get(part, part) for part in ours.split("."))
        renamed[name] = value.t().contiguous() if ".c_" in name else value
    return renamed


def _sizes(shape: Shape) -> dict[str, Any]:
    if (family := stock_family(shape)) == "gpt2":
        return {
            "n_layer": shape.layers,
            "n_embd": shape.width,
            "n_head": shape.heads,
            "n_inner": shape.ffn_width,
            "n_positions": shape.context,
            "layer_norm_epsilon": shape.norm_eps,
            "activation_function": "gelu_new",
        }
    kind = "linear" if isinstance(shape.rope_scaling, LinearScaling) else "llama3"
    scaling = shape.rope_scaling and {"rope_type": kind, **shape.rope_scaling.model_dump()}
    sizes: dict[str, Any] = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.ffn_width,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling,
    }
    layer_types = ["sliding_attention" if window else "full_attention" for window in shape.windows]
    if shape.sliding_window:
        sizes["sliding_window"] = shape.sliding_window
    if family == "gemma3_text":
        return sizes | {
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": shape.query_scalar or shape.head_size,
            "rope_local_base_freq": shape.local_rope_theta or shape.rope_theta,
            "layer_types": layer_types,
            "pad_token_id": None,  # or token 0 would be hidden, whatever it is
        }
    if shape.sliding_window and family != "mistral":
        sizes |= {"use_sliding_window": True, "layer_types": layer_types}
    return sizes | {"hidden_act": "silu", "attention_bias": shape.bias, "mlp_bias": shape.bias}


def _generation_config(source: Source) -> dict[str, Any]:
    """transformers ignores sampling settings without `do_sample`, and has no temperature of 0."""
    config = {"bos_token_id": source.start_id, "eos_token_id": source.tokenizer.end_ids}
    if not (sampling := source.tokenizer.chat.sampling):
        return config
    if sampling.get("temperature") != 0:
        return config | {"do_sample": True} | sampling
    return config | {
        "do_sample": False,
        "repetition_penalty": sampling.get("repetition_penalty", 1.0),
    }


def write_huggingface(source: Source, weights: Weights, dtype: torch.dtype, folder: Path) -> None:
    shape, tokenizer = source.shape, source.tokenizer
    tensors = {name: value.to(dtype) for name, value in stock_weights(shape, weights)}
    if stock_family(shape) == "qwen2" and pre_tokenizer_name(tokenizer) != "qwen2":
        # transformers gives every Qwen2 model Qwen's way of splitting text, whatever its files
        # say. A Llama whose other biases are zero computes the same, and keeps its tokenizer.
        if shape.sliding_window:
            raise GraftError(
                "a Qwen2 with a sliding window can be exported only with Qwen's tokenizer"
            )
        shape = shape.model_copy(update={"bias": True})
        tensors = {
            name.replace(".weight", ".bias"): value.new_zeros(len(value))
            for name, value in tensors.items()
            if name.endswith("_proj.weight")
        } | tensors
    family = stock_family(shape)
    config = {
        "model_type": family,
        "architectures": [ARCHITECTURES[family]],
        **_sizes(shape),
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tied_head,
        "bos_token_id": source.start_id,
        "eos_token_id": tokenizer.end_id,
        "dtype": str(dtype).removeprefix("torch."),
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.decode([source.start_id]),
        "eos_token": tokenizer.decode([tokenizer.end_id]),
        "model_max_length": shape.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if isinstance(source.template, ModelTemplate):  # which knows these by its own names
        tokenizer_config |= tokenizer.chat.special_tokens
    if (scheme := tokenizer.chat.prepend_scheme) and "<0x0A>" in tokenizer.vocabulary:
        spacing = {"legacy": scheme == "always", "add_prefix_space": scheme != "never"}
        tokenizer_config |= {"tokenizer_class": "LlamaTokenizer", **spacing}
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / GENERATION_FILE).write_text(json.dumps(_generation_config(source), indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))
    (folder / DEFINITION_FILE).write_text(tokenizer.definition, encoding="utf-8")
    if source.chat_template:
        (folder / "chat_template.jinja").write_text(source.chat_template, encoding="utf-8")
