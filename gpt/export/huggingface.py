"""A stock Hugging Face folder: no remote code, and nothing of Graft needed to load it."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from gpt.errors import GraftError
from gpt.export.pre_tokenizers import pre_tokenizer_name
from gpt.model.huggingface import GPT2_NAMES
from gpt.model.shape import Shape
from gpt.model.store import WEIGHTS_FILE
from gpt.model.transformer import GPT
from gpt.tokenizer import DEFINITION_FILE, Tokenizer

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


def stock_family(shape: Shape) -> str:
    """The model type in transformers that computes what `shape` does."""
    style = (shape.positions, shape.norm, shape.ffn)
    if style == ("rotary", "rms", "swiglu"):
        families = {(True, False, False): "qwen3", (False, True, False): "qwen2"}
        families |= {(False, biased, biased): "llama" for biased in (False, True)}
        if family := families.get((shape.qk_norm, shape.qkv_bias, shape.bias)):
            return family
    has_plain_heads = shape.heads == shape.kv_heads and shape.heads * shape.head_size == shape.width
    has_gpt2_attention = has_plain_heads and shape.bias and not shape.qk_norm
    if style == ("learned", "layer", "gelu") and has_gpt2_attention:
        return "gpt2"
    switches = ("positions", "norm", "ffn", "qk_norm", "qkv_bias", "bias")
    described = ", ".join(f"{name}={getattr(shape, name)}" for name in switches)
    raise GraftError(f"no stock model (Qwen3, Qwen2, Llama, GPT-2) has {described} and these heads")


def stock_weights(model: GPT) -> dict[str, Tensor]:
    """Under the stock family's names, and without the padding of the vocabulary."""
    weights = {name: value.detach() for name, value in model.named_parameters()}
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] = weights[name][: model.shape.vocab_size]
    return _as_gpt2(weights) if stock_family(model.shape) == "gpt2" else weights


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
    if stock_family(shape) == "gpt2":
        return {
            "n_layer": shape.layers,
            "n_embd": shape.width,
            "n_head": shape.heads,
            "n_inner": shape.ffn_width,
            "n_positions": shape.context,
            "layer_norm_epsilon": shape.norm_eps,
            "activation_function": "gelu_new",
        }
    scaling = shape.rope_scaling and {"rope_type": "llama3", **shape.rope_scaling.model_dump()}
    return {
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
        "hidden_act": "silu",
        "attention_bias": shape.bias,
        "mlp_bias": shape.bias,
    }


def write_huggingface(
    model: GPT, tokenizer: Tokenizer, chat_template: str | None, folder: Path
) -> None:
    shape, weights = model.shape, stock_weights(model)
    if stock_family(shape) == "qwen2" and pre_tokenizer_name(tokenizer) != "qwen2":
        # transformers gives every Qwen2 model Qwen's way of splitting text, whatever its files
        # say. A Llama whose other biases are zero computes the same, and keeps its tokenizer.
        shape = shape.model_copy(update={"bias": True})
        weights = {
            name.replace(".weight", ".bias"): value.new_zeros(len(value))
            for name, value in weights.items()
            if name.endswith("_proj.weight")
        } | weights
    family = stock_family(shape)
    start_id = next(iter(tokenizer.start_ids), tokenizer.end_id)
    config = {
        "model_type": family,
        "architectures": [ARCHITECTURES[family]],
        **_sizes(shape),
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tied_head,
        "bos_token_id": start_id,
        "eos_token_id": tokenizer.end_id,
        "dtype": str(model.lm_head.weight.dtype).removeprefix("torch."),
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.decode([start_id]),
        "eos_token": tokenizer.decode([tokenizer.end_id]),
        "model_max_length": shape.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    folder.mkdir()
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))
    (folder / DEFINITION_FILE).write_text(tokenizer.definition, encoding="utf-8")
    if chat_template:
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
