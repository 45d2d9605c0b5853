"""Text to token ids and back. Whatever a user writes is text, never a control token."""

import json
import string
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from gpt.chat_settings import ChatSettings, read_settings
from gpt.errors import GraftError
from gpt.storage.files import digest, read_versioned, write_versioned
from gpt.storage.hub import TOKENIZER_FILES, local_folder
from gpt.storage.run_folder import result_of

FORMAT_VERSION = 1
DESCRIPTION_FILE = "graft-tokenizer.json"
DEFINITION_FILE = "tokenizer.json"
END_OF_TEXT = "<|endoftext|>"
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
GPT2_REPOSITORY = "openai-community/gpt2"
GPT2_VOCAB_SIZE = 50257

# Byte-level vocabularies spell visible bytes as themselves, and the others from U+0100 up.
_HIDDEN_BYTES = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
BYTE_SPELLINGS = {byte: chr(byte) for byte in range(256)} | {
    byte: chr(256 + index) for index, byte in enumerate(_HIDDEN_BYTES)
}

Tokens = NDArray[np.uint32]


class Tokenizer(ABC):
    """Every kind is defined by a standard `tokenizer.json`, which other tools can read too."""

    kind: ClassVar[str]

    def __init__(self, definition: str, end_id: int, start_ids: Sequence[int] = ()) -> None:
        self.definition = definition
        self.end_id = end_id
        self.start_ids = list(start_ids)
        """What the model expects before any text: Llama's beginning-of-text token, or nothing."""
        self.chat = ChatSettings()
        """Those of the model that it belongs to, which the model's store fills in."""
        parsed = json.loads(definition)
        self.added_tokens = {token["content"]: token["id"] for token in parsed["added_tokens"]}
        self.vocabulary: dict[str, int] = parsed["model"]["vocab"] | self.added_tokens
        self.vocab_size = max(self.vocabulary.values()) + 1

    @abstractmethod
    def encode_array(self, text: str) -> Tokens:
        """Safe to call from many threads, and releases the GIL."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_more(self, text: str) -> list[int]:
        """`text` that follows other text, and so without the space that SentencePiece adds."""
        if self.adds_space:
            lead, ids = self._newline, self.encode(f"\n{text}")
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self.encode(text)

    @property
    def adds_space(self) -> bool:
        return self.kind == "imported" and len(self._newline) > 1

    @cached_property
    def _newline(self) -> list[int]:
        return self.encode("\n")

    @property
    def end_ids(self) -> list[int]:
        """Any of these ends an answer."""
        return [self.end_id, *(index for index in self.chat.end_ids if index != self.end_id)]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        return digest([self.vocabulary, self.end_id])

    def save(self, folder: Path) -> None:
        (folder / DEFINITION_FILE).write_text(self.definition, encoding="utf-8")
        description = {"kind": self.kind, "end_id": self.end_id, "start_ids": self.start_ids}
        write_versioned(folder / DESCRIPTION_FILE, FORMAT_VERSION, description)


class CharTokenizer(Tokenizer):
    """One token for each character."""

    kind = "char"

    @classmethod
    def fit(cls, texts: Iterable[str]) -> "CharTokenizer":
        # ASCII is always there, so that any such model can be prompted and fine-tuned in English.
        seen = set(string.ascii_letters + string.digits + string.punctuation + " \t\n")
        for text in texts:
            seen.update(text)
        return cls.of(seen)

    @classmethod
    def of(cls, characters: Iterable[str]) -> "CharTokenizer":
        tokens = [*sorted(characters), END_OF_TEXT]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        model = {"type": "BPE", "vocab": vocabulary, "merges": []}
        definition = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}}
        return cls(json.dumps(definition | {"model": model}), vocabulary[END_OF_TEXT])

    @cached_property
    def _tokens(self) -> list[str]:
        return list(self.vocabulary)

    @cached_property
    def _code_points(self) -> Tokens:
        return np.array([ord(token) for token in self._tokens[: self.end_id]], dtype=np.uint32)

    def encode_array(self, text: str) -> Tokens:
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")
        ids = self._code_points.searchsorted(points).clip(max=self.end_id - 1)
        unknown = self._code_points[ids] != points
        if unknown.any():
            raise GraftError(f"this character model has no token for {text[unknown.argmax()]!r}")
        return ids.astype(np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._tokens[index] for index in ids)


class GPT2Tokenizer(Tokenizer):
    """GPT-2's byte pairs through tiktoken, built from the hub's files: its own host is often
    blocked."""

    kind = "gpt2"

    def __init__(self, definition: str, end_id: int, start_ids: Sequence[int] = ()) -> None:
        import tiktoken
        from tiktoken_ext.openai_public import r50k_pat_str

        super().__init__(definition, end_id, start_ids)
        to_byte = {ord(spelling): byte for byte, spelling in BYTE_SPELLINGS.items()}
        ranks = {
            token.translate(to_byte).encode("latin-1"): rank
            for token, rank in self.vocabulary.items()
            if rank != end_id
        }
        self.encoding = tiktoken.Encoding(
            "gpt2",
            pat_str=r50k_pat_str,
            mergeable_ranks=ranks,
            special_tokens={END_OF_TEXT: end_id},
        )

    def encode_array(self, text: str) -> Tokens:
        return self.encoding.encode_to_numpy(text, disallowed_special=())

    def decode(self, ids: Sequence[int]) -> str:
        return self.encoding.decode(ids)


class ImportedTokenizer(Tokenizer):
    """The vocabulary that a Hugging Face model came with."""

    kind = "imported"

    def __init__(self, definition: str, end_id: int, start_ids: Sequence[int] = ()) -> None:
        import tokenizers

        super().__init__(definition, end_id, start_ids)
        self.backend = tokenizers.Tokenizer.from_str(definition)
        self.backend.encode_special_tokens = True  # despite the name: spell them out as text
        self.backend.no_truncation()
        self.backend.no_padding()

    def encode_array(self, text: str) -> Tokens:
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, dtype=np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)


KINDS = {one.kind: one for one in (CharTokenizer, GPT2Tokenizer, ImportedTokenizer)}


def load_tokenizer(name: str | Path) -> Tokenizer:
    """The tokenizer called `gpt2`, or the one in a folder or a hub repository."""
    source = GPT2_REPOSITORY if name == "gpt2" else str(name)
    folder = result_of(local_folder(source, TOKENIZER_FILES))
    if not (folder / DEFINITION_FILE).exists():
        raise GraftError(f"{name} has no {DEFINITION_FILE}")
    try:
        definition = (folder / DEFINITION_FILE).read_text(encoding="utf-8")
        if (folder / DESCRIPTION_FILE).exists():
            description = read_versioned(folder / DESCRIPTION_FILE, FORMAT_VERSION)
            return KINDS[description.pop("kind")](definition, **description)
        return _import_tokenizer(definition, folder)
    except (GraftError, OSError):
        raise
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise GraftError(f"{name} has no byte-pair tokenizer that can be read: {error!r}") from None


def _end_id(definition: str, folder: Path) -> int:
    """As the model's config or the tokenizer's names it, or else the one token that can be it."""
    end = read_settings(folder / "config.json").get("eos_token_id")
    if end is not None:
        return int(end[-1] if isinstance(end, list) else end)
    parsed = json.loads(definition)
    added = {token["content"]: token["id"] for token in parsed["added_tokens"]}
    vocabulary = parsed["model"]["vocab"] | added
    if named := read_settings(folder / "tokenizer_config.json").get("eos_token"):
        return int(vocabulary[named["content"] if isinstance(named, dict) else named])
    candidates = [token for token in USUAL_END_TOKENS if token in added]
    if len(candidates) != 1:
        raise GraftError(
            f"{folder} does not say which token ends a text: "
            'put {"eos_token": "TOKEN"} into a tokenizer_config.json there'
        )
    return int(added[candidates[0]])


def _import_tokenizer(definition: str, folder: Path) -> Tokenizer:
    config, end_id = read_settings(folder / "config.json"), _end_id(definition, folder)
    if config.get("model_type") == "gpt2" and config["vocab_size"] == end_id + 1 == GPT2_VOCAB_SIZE:
        return GPT2Tokenizer(definition, end_id)
    tokenizer = ImportedTokenizer(definition, end_id)
    tokenizer.start_ids = [i for i in tokenizer.backend.encode("").ids if i != end_id]
    return tokenizer
