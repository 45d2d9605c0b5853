"""Small random checkpoints with sliding windows, made by transformers."""

import torch
import transformers

from tests.helpers import ASCII

WINDOW = 6
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"vocab_size": ASCII.vocab_size, "eos_token_id": ASCII.end_id, "sliding_window": WINDOW}
SIZES |= {"pad_token_id": None}  # or transformers would hide token 0
GEMMA = {"sliding_window_pattern": 2, "query_pre_attn_scalar": 24, "rope_local_base_freq": 50.0}
GEMMA |= {"rope_theta": 900.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
QWEN = {"use_sliding_window": True, "max_window_layers": 1}
OPTIONS = {"gemma3_text": GEMMA, "mistral": {}, "qwen2": QWEN, "qwen3": QWEN}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}


def config_of(family, **changes):
    """As it is spelled in published checkpoints."""
    if family == "gemma3":
        text = config_of("gemma3_text", **changes)
        return {"text_config": text, "vision_config": VISION, "mm_tokens_per_image": 4}
    return SIZES | OPTIONS[family] | changes


@torch.no_grad()
def checkpoint(folder, family, tokenizer=ASCII, **changes):
    """Saves a model in which every weight matters, and returns transformers' own."""
    sizes = {"vocab_size": tokenizer.vocab_size, "eos_token_id": tokenizer.end_id}
    config = transformers.AutoConfig.for_model(family, **config_of(family, **sizes | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.normal_(float("norm" in name and "gemma" not in family), 0.3)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return model
