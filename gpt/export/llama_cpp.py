"""GGUF files of a model and of an adapter, for llama.cpp and what is built on it."""

from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType
from torch import Tensor

from gpt.errors import GraftError
from gpt.export.huggingface import stock_family, stock_weights
from gpt.export.source import Source, Weights
from gpt.export.vocabularies import add_vocabulary
from gpt.model.positions import rotary_frequencies
from gpt.model.shape import LinearScaling, Shape
from gpt.notes import note

TYPES = {
    "float32": (Type.F32, LlamaFileType.ALL_F32),
    "bfloat16": (Type.BF16, LlamaFileType.MOSTLY_BF16),
    "float16": (Type.F16, LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Type.Q4_0, LlamaFileType.MOSTLY_Q4_0),
}
ROWS_AT_ONCE = 4096
GEMMA3_27B_LAYERS = 62


def _architecture(shape: Shape) -> str:
    family = stock_family(shape)
    return {"mistral": "llama", "gemma3_text": "gemma3"}.get(family, family)


def _add_window(writer: gguf.GGUFWriter, shape: Shape, window: int) -> None:
    """llama.cpp describes Gemma's layers by a period, of which the last one is global."""
    period = min(shape.global_layers, default=shape.layers) + 1
    if sorted(shape.global_layers) != list(range(period - 1, shape.layers, period)):
        raise GraftError("in GGUF, global layers must be evenly spaced: export with --format hf")
    writer.add_sliding_window(window)
    writer.add_sliding_window_pattern(period)
    writer.add_rope_freq_base_swa(shape.local_rope_theta or shape.rope_theta)


def _add_shape(writer: gguf.GGUFWriter, shape: Shape) -> None:
    context, window = shape.context, shape.sliding_window
    if window and writer.arch == "gemma3":
        _add_window(writer, shape, window)
    elif window and window < context:
        note(f"llama.cpp has no sliding window for this model, so its context is {window:,} there")
        context = window
    writer.add_block_count(shape.layers)
    writer.add_context_length(context)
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
    if isinstance(shape.rope_scaling, LinearScaling):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(shape.rope_scaling.factor)
    elif shape.rope_scaling:
        unscaled, cpu = shape.model_copy(update={"rope_scaling": None}), torch.device("cpu")
        factors = rotary_frequencies(unscaled, cpu) / rotary_frequencies(shape, cpu)
        writer.add_tensor("rope_freqs.weight", factors.numpy())


def _add_sampling(writer: gguf.GGUFWriter, sampling: Mapping[str, float]) -> None:
    for key, add in {
        "temperature": writer.add_sampling_temp,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }.items():
        if key in sampling:
            add(sampling[key])
    if "top_k" in sampling:
        writer.add_sampling_top_k(int(sampling["top_k"]))


def _in_its_layout(shape: Shape, name: str, value: Tensor) -> Tensor:
    match _architecture(shape):
        case "gpt2" if ".c_" in name:
            return value.t()
        case "llama" if "q_proj" in name or "k_proj" in name:
            # Its Llama rotates neighbours, (0, 1), where ours rotates across halves, (0, half).
            return value.unflatten(0, (-1, 2, shape.head_size // 2)).transpose(1, 2).flatten(0, 2)
        case "gemma3" if "q_norm" in name:
            # llama.cpp assumes the query scalar of Google's model with as many layers.
            is_27b = shape.layers == GEMMA3_27B_LAYERS
            assumed = shape.width // shape.heads if is_27b else shape.head_size
            return (1 + value.float()) * shape.query_gain * (assumed / shape.head_size) ** 0.5
        case "gemma3" if "norm" in name:
            return 1 + value.float()
    return value


def _stored_type(name: str, value: Tensor, wanted: Type) -> Type:
    if value.ndim == 1 or name.startswith("position_embd"):  # llama.cpp reads these in fp32 only
        return Type.F32
    if value.size(1) % gguf.GGML_QUANT_SIZES[wanted][0]:  # no block may span two rows
        return Type.F16
    if wanted == Type.Q4_0 and not name.startswith("blk."):  # the head suffers most from 4 bits
        return Type.Q8_0
    return wanted


def _add_tensor(writer: gguf.GGUFWriter, name: str, value: Tensor, wanted: Type) -> None:
    kind = _stored_type(name, value, wanted)
    parts = (part.float().contiguous().numpy() for part in value.split(ROWS_AT_ONCE))
    stored = np.concatenate([gguf.quantize(part, kind) for part in parts])
    writer.add_tensor(name, stored, raw_dtype=kind)


def _tensor_names(shape: Shape) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[_architecture(shape).upper()], shape.layers)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(source: Source, weights: Weights, dtype: str, path: Path) -> None:
    shape, (matrix_type, file_type) = source.shape, TYPES[dtype]
    writer, names = gguf.GGUFWriter(path, _architecture(shape)), _tensor_names(shape)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, shape)
    add_vocabulary(writer, source)
    _add_sampling(writer, source.tokenizer.chat.sampling)
    if source.chat_template:
        writer.add_chat_template(source.chat_template)
    for name, value in stock_weights(shape, weights):
        its_name = str(names.get_name(name, try_suffixes=(".weight", ".bias")))
        _add_tensor(writer, its_name, _in_its_layout(shape, name, value), matrix_type)
    _finish(writer)


def write_gguf_lora(shape: Shape, layers: Mapping[str, tuple[Tensor, Tensor]], path: Path) -> None:
    """Each layer's update is `B @ A`, with the adapter's scale in it. They stay in fp32."""
    writer, names = gguf.GGUFWriter(path, _architecture(shape)), _tensor_names(shape)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    rank = len(next(iter(layers.values()))[0])
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)  # it scales by alpha / rank
    for name, (a, b) in layers.items():
        weight = f"{names.get_name(name)}.weight"
        _add_tensor(writer, f"{weight}.lora_a", a, Type.F32)
        _add_tensor(writer, f"{weight}.lora_b", _in_its_layout(shape, name, b), Type.F32)
    _finish(writer)
