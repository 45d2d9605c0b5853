"""Constrained decoding through llguidance: a call names a real function and fits its schema."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adapters.tools.calls import CALL_TAG, Function
from gpt.errors import GraftError
from gpt.tokenizer import CharTokenizer, Tokenizer

MAX_PARALLEL_CALLS = 4
# As `json.dumps` spaces it, which is how calls are trained.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def call_grammar(functions: Sequence[Function], required: bool, parallel: bool) -> str:
    """Text, which calls may follow; if one is `required`, calls alone."""
    rules = []
    for number, function in enumerate(functions):
        schema = {"additionalProperties": False, **function.parameters, "type": "object"}
        opening = json.dumps({"name": function.name}, ensure_ascii=False)[:-1] + ', "arguments": '
        arguments = json.dumps(schema | {"x-guidance": SPACING})
        rules.append(f'call_{number}: {json.dumps(opening)} %json {arguments} "}}"')
    more = f'("\\n{CALL_TAG}" call){{0,{MAX_PARALLEL_CALLS - 1}}}' * parallel
    return "\n".join(
        [
            f'start: "{CALL_TAG}" calls' if required else "start: TEXT | opening calls",
            f'opening[lazy]: TEXT "{CALL_TAG}"',
            r"TEXT: /(.|\n)*/",
            f"calls: call {more}",
            "call: " + " | ".join(f"call_{number}" for number in range(len(functions))),
            *rules,
        ]
    )


class _CharacterVocabulary(SimpleNamespace):
    def __call__(self, text: bytes | str) -> list[int]:
        """llguidance asks only about text that a grammar forces."""
        known = text.decode(errors="ignore") if isinstance(text, bytes) else text
        return [self.vocabulary[letter] for letter in known if letter in self.vocabulary]


@cache
def _vocabulary(tokenizer: Tokenizer) -> Any:
    import llguidance

    if not isinstance(tokenizer, CharTokenizer):
        return llguidance.LLTokenizer(tokenizer.definition, eos_token=tokenizer.end_id)
    spelling = _CharacterVocabulary(
        vocabulary=tokenizer.vocabulary,
        tokens=[token.encode(errors="replace") for token in tokenizer.vocabulary],
        eos_token_id=tokenizer.end_id,
        bos_token_id=None,
        special_token_ids=[tokenizer.end_id],
    )
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling))


class GrammarConstraint:
    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self.matcher, self.vocab_size = matcher, vocab_size

    def allowed(self) -> Tensor:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self.vocab_size, bitorder="little").view(bool)
        return torch.from_numpy(allowed & (not self.matcher.is_error()))

    def accept(self, token: int) -> None:
        self.matcher.consume_token(token)


def constraint_for(grammar: str, tokenizer: Tokenizer) -> Callable[[], GrammarConstraint]:
    """`grammar` is in llguidance's Lark form."""
    from llguidance import LLMatcher

    matcher = LLMatcher(_vocabulary(tokenizer), grammar, log_level=0)
    if matcher.is_error():
        raise GraftError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0]}")
    return lambda: GrammarConstraint(matcher.deep_copy(), tokenizer.vocab_size)
