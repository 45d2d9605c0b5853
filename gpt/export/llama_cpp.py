"""A GGUF file, for llama.cpp and what is built on it."""

import json
from pathlib import Path

import gguf
import torch
from torch import Tensor

from gpt.errors import GraftError
from gpt.export.huggingface import stock_family, stock_weights
from gpt.export.pre_tokenizers import pre_tokenizer_name
from gpt.model.positions import rotary_frequencies
from gpt.model.shape import Shape
from gpt.model.transformer import GPT
from gpt.tokenizer import BYTE_SPELLINGS, Tokenizer


def _spelled(text: str) -> str:
    return "".join(BYTE_SPELLINGS[byte] for byte in text.encode())


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    definition = json.loads(tokenizer.definition)
    tokens = {index: token for token, index in tokenizer.vocabulary.items()}
    controls = {tokenizer.end_id, *(t["id"] for t in definition["added_tokens"] if t["special"])}
    # Characters are the same tokens however the text is split.
    pre_tokenizer = "gpt-2" if tokenizer.kind == "char" else pre_tokenizer_name(tokenizer)
    if pre_tokenizer is None:
        raise GraftError(
            "llama.cpp would split text differently from this tokenizer, which is not byte-level "
            "with the pre-tokenizer of GPT-2, SmolLM, Qwen or Llama 3: export with --format hf"
        )
    if tokenizer.kind == "char":
        # Byte pairs whose only merges put the bytes of one character together.
        tokens = {index: _spelled(token) for index, token in tokens.items()}
        characters = (token for index, token in tokens.items() if index not in controls)
        merges = sorted({f"{c[:n]} {c[n]}" for c in characters for n in range(1, len(c))})
        merges.append(f"{BYTE_SPELLINGS[255]} {BYTE_SPELLINGS[255]}")  # never occurs; one is needed
    else:
        merges = [m if isinstance(m, str) else " ".join(m) for m in definition["model"]["merges"]]
    kinds = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    kinds |= {token["id"]: gguf.TokenType.USER_DEFINED for token in definition["added_tokens"]}
    kinds |= dict.fromkeys(controls, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([tokens.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in range(size)])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(next(iter(tokenizer.start_ids), tokenizer.end_id))
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_add_bos_token(bool(tokenizer.start_ids))


def _add_shape(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    if shape.positions != "rotary":
        writer.add_layer_norm_eps(shape.norm_eps)
        return
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(shape.rope_theta)
    if shape.rope_scaling:
        unscaled, cpu = shape.model_copy(update={"rope_scaling": None}), torch.device("cpu")
        factors = rotary_frequencies(unscaled, cpu) / rotary_frequencies(shape, cpu)
        writer.add_tensor("rope_freqs.weight", factors.numpy())


def _in_its_layout(family: str, name: str, value: Tensor, head_size: int) -> Tensor:
    if family == "gpt2" and ".c_" in name:
        return value.t()
    if family == "llama" and ("q_proj" in name or "k_proj" in name):
        # Its Llama rotates neighbours, (0, 1), where ours rotates across halves, (0, half).
        return value.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
    return value


def write_gguf(model: GPT, tokenizer: Tokenizer, chat_template: str | None, path: Path) -> None:
    """Matrices keep the model's number format, fp32 or fp16."""
    shape, family = model.shape, stock_family(model.shape)
    writer = gguf.GGUFWriter(path, family)
    _add_shape(writer, shape)
    _add_vocabulary(writer, tokenizer, shape.vocab_size)
    if chat_template:
        writer.add_chat_template(chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], shape.layers)
    for name, value in stock_weights(model).items():
        value = _in_its_layout(family, name, value, shape.head_size).contiguous()
        if value.ndim == 1 or ".wpe." in name:  # llama.cpp reads these in fp32 only
            value = value.float()
        writer.add_tensor(
            str(names.get_name(name, try_suffixes=(".weight", ".bias"))), value.numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
