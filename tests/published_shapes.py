"""The sizes of well-known models, as a `config.json` gives them."""

import json

KEYS = ("model_type", "num_hidden_layers", "hidden_size", "intermediate_size")
KEYS += ("num_attention_heads", "num_key_value_heads", "vocab_size")
SIZES = {
    "llama-2-7b": ("llama", 32, 4096, 11008, 32, 32, 32000),
    "qwen2.5-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "llama-3-8b": ("llama", 32, 4096, 14336, 32, 8, 128256),
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 151936),
    "qwen2.5-32b": ("qwen2", 64, 5120, 27648, 40, 8, 152064),
}


def write_config(folder, name):
    config = dict(zip(KEYS, SIZES[name], strict=True))
    config |= {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
