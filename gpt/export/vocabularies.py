"""Tokenizers in GGUF: byte-level ones, characters, and SentencePiece's."""

import json
from typing import Any

import gguf
from gguf import TokenType

from gpt.errors import GraftError
from gpt.export.pre_tokenizers import pre_tokenizer_name, space_prefix
from gpt.export.source import Source
from gpt.tokenizer import BYTE_SPELLINGS, Tokenizer

BYTE_PIECES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def _spelled(text: str) -> str:
    return "".join(BYTE_SPELLINGS[byte] for byte in text.encode())


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _add_characters(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> dict[int, str]:
    """As byte pairs whose only merges put the bytes of one character together."""
    tokens = {index: _spelled(token) for token, index in tokenizer.vocabulary.items()}
    characters = (token for index, token in tokens.items() if index != tokenizer.end_id)
    merges = sorted({f"{c[:n]} {c[n]}" for c in characters for n in range(1, len(c))})
    merges.append(f"{BYTE_SPELLINGS[255]} {BYTE_SPELLINGS[255]}")  # never occurs; one is needed
    _add_byte_pairs(writer, "gpt-2", merges)  # they are the same tokens however text is split
    return tokens


def _add_byte_pairs(writer: gguf.GGUFWriter, pre_tokenizer: str, merges: list[str]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_merges(merges)


def _add_pieces(
    writer: gguf.GGUFWriter, model: dict[str, Any], pieces: list[str], has_prefix: bool
) -> dict[int, TokenType]:
    """Returns the kinds of token that only SentencePiece has."""
    # llama.cpp joins the neighbours that make the piece with the best score, so the scores must
    # fall in the order of the merges.
    merges = _merges(model)
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(piece, len(merges))) for piece in pieces])
    writer.add_add_space_prefix(has_prefix)
    # An added run of blanks is made by merges. As an added token it would be printed as `▁▁`.
    kinds = {i: TokenType.NORMAL for i, piece in enumerate(pieces) if set(piece) == {"▁"}}
    kinds |= {i: TokenType.BYTE for i, piece in enumerate(pieces) if piece in BYTE_PIECES}
    if (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
        writer.add_unk_token_id(unknown)
        kinds[unknown] = TokenType.UNKNOWN
    return kinds


def add_vocabulary(writer: gguf.GGUFWriter, source: Source) -> None:
    tokenizer, ids = source.tokenizer, range(source.shape.vocab_size)
    definition = json.loads(tokenizer.definition)
    tokens = {index: token for token, index in tokenizer.vocabulary.items()}
    if tokenizer.kind == "char":
        tokens = _add_characters(writer, tokenizer)
    spellings = [tokens.get(index, f"[PAD{index}]") for index in ids]
    kinds = dict.fromkeys(tokens, TokenType.NORMAL)
    for token in definition["added_tokens"]:
        kinds[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if name := pre_tokenizer_name(tokenizer):
        _add_byte_pairs(writer, name, [" ".join(m) for m in _merges(definition["model"])])
    elif prefix := space_prefix(tokenizer):
        # llama.cpp puts a blank both first and after each control token, or in neither place.
        # A chat begins with a control token, so there "first" never applies.
        is_chat = bool(source.chat_template and tokenizer.start_ids)
        has_prefix = prefix == "always" or (prefix == "first" and not is_chat)
        kinds |= _add_pieces(writer, definition["model"], spellings, has_prefix)
    elif tokenizer.kind != "char":
        raise GraftError(
            "llama.cpp would split text differently from this tokenizer, which is neither "
            "SentencePiece's with byte fallback nor byte-level with the pre-tokenizer of GPT-2, "
            "SmolLM, Qwen or Llama 3: export with --format hf"
        )
    kinds |= dict.fromkeys(source.tokenizer.end_ids, TokenType.CONTROL)
    writer.add_token_list(spellings)
    writer.add_token_types([kinds.get(index, TokenType.UNUSED) for index in ids])
    writer.add_bos_token_id(source.start_id)
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    # llama.cpp has three places for an end, and Ollama reads a list.
    places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end_id in zip(places, source.tokenizer.end_ids, strict=False):
        add(end_id)
    writer.add_array("tokenizer.ggml.eos_token_ids", source.tokenizer.end_ids)
