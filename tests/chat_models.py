"""Small models with the chat templates of published ones, and vocabularies of their kinds."""

import json
from importlib.metadata import distribution

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from launch.toy_data import python_documents

QWEN = {
    "ends": ["<|im_end|>", "<|endoftext|>"],
    "special": ["<|im_start|>"],
    "tags": ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"],
}
LLAMA = {
    "start": "<|begin_of_text|>",
    "ends": ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
    "special": ["<|start_header_id|>", "<|end_header_id|>"],
}
MISTRAL = {
    "start": "<s>",
    "ends": ["</s>"],
    "special": ["[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"],
    "sentencepiece": True,
}
GEMMA = {
    "start": "<bos>",
    "ends": ["<eos>", "<end_of_turn>"],
    "special": ["<start_of_turn>"],
    "sentencepiece": True,
    "prefix": False,
}
DEEPSEEK = {
    "start": "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
    "ends": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "special": ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"],
    "tags": ["<think>", "</think>"],
}
FAMILIES = {
    "llama3": LLAMA,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "qwen2_5": QWEN,
    "qwen3": QWEN,
    "qwen3_thinking_2507": QWEN,
    "qwen3_coder": QWEN,
    "mistral": MISTRAL | {"special": []},
    "mistral_7b_v0_3": MISTRAL,
    "gemma": GEMMA,
    "gemma3": GEMMA,
    "deepseek_r1_distill": DEEPSEEK,
}
TEXT = list(python_documents())[:40]


def published_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def _byte_level():
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet)
    made.train_from_iterator(TEXT, trainer)
    return made


def _sentencepiece(prefix):
    """As Llama 2's file has it, in which a normalizer puts a space before each piece of text."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    flat = [" ".join(text.split()) for text in TEXT]
    trained.train_from_iterator(flat, tokenizers.trainers.BpeTrainer(vocab_size=300))
    model = json.loads(trained.to_str())["model"]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary, merges = {t: i for i, t in enumerate(tokens)}, list(map(tuple, model["merges"]))
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    spacing = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.normalizer = normalizers.Sequence(spacing)
    made.decoder = decoders.Sequence(joining + [decoders.Strip(" ", 1)] * prefix)
    return made


def chat_model(folder, name, **generation):
    """A Llama of random weights. With no `name`, a SentencePiece base with no template."""
    family = FAMILIES.get(name, MISTRAL)
    is_sentencepiece, prefix = family.get("sentencepiece"), family.get("prefix", True)
    made = _sentencepiece(prefix) if is_sentencepiece else _byte_level()
    start = family.get("start")
    made.add_special_tokens(["<unk>", *filter(None, [start]), *family["ends"], *family["special"]])
    made.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in family.get("tags", ())])
    if start:
        first = [(start, made.token_to_id(start))]
        made.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=first)
    ends = list(map(made.token_to_id, family["ends"]))
    config = transformers.LlamaConfig(
        vocab_size=made.get_vocab_size(),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.2,
        bos_token_id=start and made.token_to_id(start),
        eos_token_id=ends[0],
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    made.save(str(folder / "tokenizer.json"))
    kind = "LlamaTokenizer" if is_sentencepiece and prefix else "PreTrainedTokenizerFast"
    settings = {"tokenizer_class": kind, "bos_token": start, "eos_token": family["ends"][0]}
    settings["chat_template"] = name and published_template(name)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends} | generation))
    return folder
