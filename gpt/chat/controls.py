"""Tokenizing a rendered chat, in which a template's `<|im_end|>` is a token and a user's is text.

Users' spellings of control tokens are escaped before rendering. Those that remain are then the
template's own, and are replaced by aliases that nobody can guess and only this tokenizer knows.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from typing import Any

import tokenizers

from gpt.tokenizer import Tokenizer

SECRET = secrets.token_hex(8)
BREAK = f"{SECRET}b;"
ESCAPED = re.compile(rf"{SECRET}c(\d+);")
PLAIN_TAG = re.compile(r"<\|\w+\|>|\[/?INST\]|<</?SYS>>")
"""Role tags that some models, such as Llama 2, read as ordinary text."""


def spaced_out(tag: str) -> str:
    """Inside a message, where it could otherwise open a turn of its own."""
    return re.sub(r"/?\w+", r" \g<0> ", tag, count=1)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self.backend = backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
        added = backend.get_added_tokens_decoder()
        ends = {
            index: tokenizers.AddedToken(tokenizer.decode([index])) for index in tokenizer.end_ids
        }
        special = ends | {index: token for index, token in added.items() if token.special}
        # Tags such as <think> are not marked special, since answers have them too.
        tags = {
            index: token
            for index, token in added.items()
            if token.content in template and re.fullmatch(r"[<\[].+[>\]]", token.content)
        }
        controls = tags | special
        self.special = any_of(token.content for token in special.values())
        self.controls = any_of(token.content for token in controls.values())
        self.aliases = {token.content: f"{SECRET}t{index};" for index, token in controls.items()}
        self.plain_tags = set(PLAIN_TAG.findall(template)) - self.aliases.keys()
        backend.add_special_tokens([added[index].content for index in controls.keys() & added])
        alias = partial(tokenizers.AddedToken, normalized=False)
        backend.add_tokens(
            [
                alias(self.aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip)
                for t in controls.values()
            ]
            + [alias(BREAK)]
        )
        self.ids = {backend.token_to_id(self.aliases[t.content]): i for i, t in controls.items()}
        backend.encode_special_tokens = True  # despite the name: spell them out as text
        backend.post_processor = None  # which would move the offsets
        backend.no_truncation()
        backend.no_padding()
        if (scheme := tokenizer.chat.prepend_scheme) and getattr(
            backend.model, "byte_fallback", False
        ):
            backend.normalizer = None
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)
        adds_space = "▁" in backend.encode(f"{BREAK}a").tokens[1]
        self.gap = "" if adds_space else BREAK
        """No token reaches across this, and it gives none itself."""

    def escape(self, value: Any, is_answer: bool = False) -> Any:
        """Every text in a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        if not isinstance(value, str):
            return value
        for tag in self.plain_tags:
            value = value.replace(tag, spaced_out(tag))
        pattern = self.special if is_answer else self.controls
        return pattern.sub(lambda found: f"{SECRET}c{ord(found[0][0])};{found[0][1:]}", value)

    def _resolve(self, rendered: str) -> str:
        aliased = self.controls.sub(lambda found: self.aliases[found[0]], rendered)
        return ESCAPED.sub(lambda found: chr(int(found[1])), aliased)

    def encode(self, rendered: str, places: Iterable[int] = ()) -> tuple[list[int], list[int]]:
        """The ids, and for each of the `places` in the text, the number of tokens before it."""
        (encoding,) = self.backend.encode_batch([self._resolve(rendered)], add_special_tokens=False)
        starts = [len(self._resolve(rendered[:place])) for place in places]
        gap = self.backend.token_to_id(BREAK)
        kept = [pair for pair in zip(encoding.ids, encoding.offsets, strict=True) if pair[0] != gap]
        ids, ends = [self.ids.get(index, index) for index, _ in kept], [end for _, (_, end) in kept]
        return ids, [bisect_right(ends, start) for start in starts]
