"""Recognising how a tokenizer splits text into words, which other programs know only by name."""

import json
from typing import Any

from gpt.tokenizer import Tokenizer

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = _WORDS.replace("DIGITS", r"\p{N}")
LLAMA3_PATTERN = _WORDS.replace("DIGITS", r"\p{N}{1,3}")

# By llama.cpp's names: the steps, and whether a word that is a token skips the merges.
PRE_TOKENIZERS = {
    "gpt-2": (["gpt2 words"], False),
    "smollm": (["digits", "gpt2 words"], False),
    "qwen2": (["NFC", QWEN2_PATTERN, "bytes"], False),
    "llama-bpe": ([LLAMA3_PATTERN, "bytes"], True),
    "dbrx": ([LLAMA3_PATTERN, "bytes"], False),
}
# SentencePiece splits nothing, and spells a blank `▁`. By where it adds one before the text:
SPACE_PREFIXES: dict[tuple[str, ...], str] = {
    ("prepend ▁", "blanks to ▁"): "always",
    ("blanks to ▁",): "never",
    ("blanks to ▁", "split at blanks"): "never",  # Gemma's, which finds none left
    **{(f"metaspace {scheme}",): scheme for scheme in ("always", "first", "never")},
}


def _steps(part: dict[str, Any] | None) -> list[str]:
    match part:
        case None:
            return []
        case {"pretokenizers": parts} | {"normalizers": parts}:
            return [step for inner in parts for step in _steps(inner)]
        case {"type": "NFC"}:
            return ["NFC"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt2 words" if part.get("use_regex", True) else "bytes"]
        case {"type": "Split", "behavior": "Isolated", "invert": False}:
            return [part["pattern"].get("Regex", "unknown")]
        case {"type": "Split", "behavior": "Removed", "invert": True}:  # keeps the same matches
            return [part["pattern"].get("Regex", "unknown")]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["prepend ▁"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["blanks to ▁"]
        case {"type": "Split", "pattern": {"String": " "}, "invert": False}:
            return ["split at blanks"]
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return [f"metaspace {part['prepend_scheme']}"]
    return ["unknown"]


def _all_steps(definition: dict[str, Any]) -> list[str]:
    return _steps(definition.get("normalizer")) + _steps(definition.get("pre_tokenizer"))


def pre_tokenizer_name(tokenizer: Tokenizer) -> str | None:
    """None unless it splits in exactly one of the known ways."""
    definition = json.loads(tokenizer.definition)
    found = _all_steps(definition), bool(definition["model"].get("ignore_merges"))
    return next((name for name, known in PRE_TOKENIZERS.items() if known == found), None)


def space_prefix(tokenizer: Tokenizer) -> str | None:
    """`always`, `first` or `never`; None unless it is SentencePiece's, with byte fallback."""
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    if not model.get("byte_fallback") or model.get("ignore_merges"):
        return None
    return SPACE_PREFIXES.get(tuple(_all_steps(definition)))
