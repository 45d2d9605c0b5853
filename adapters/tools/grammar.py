"""Constrained decoding through llguidance: calls that fit their schemas, and labels."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpt.chat.calls import Function, call_id
from gpt.chat.controls import any_of
from gpt.chat.messages import AFTER_THINKING, END_THINK, THINK
from gpt.chat.template import AnswerForm
from gpt.errors import GraftError
from gpt.tokenizer import CharTokenizer, Tokenizer

MAX_PARALLEL_CALLS = 4
# As `json.dumps` spaces it, which is how calls are trained.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _literal(text: str, rules: Mapping[str, str]) -> str:
    """`rules` match the parts that are more than plain text."""
    pieces = filter(None, re.split(f"({any_of(rules).pattern})", text))
    return " ".join(rules.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)


def call_grammar(
    functions: Sequence[Function],
    required: bool,
    parallel: bool,
    form: AnswerForm,
    tokenizer: Tokenizer,
) -> str:
    """Text, which calls may follow; if one is `required`, calls alone."""
    syntax = form.calls
    written = "".join(filter(None, (*astuple(syntax), THINK, END_THINK)))
    # A token that was added to the vocabulary is matched only by its id.
    added = {t: f"<[{n}]>" for t, n in tokenizer.added_tokens.items() if t.strip() and t in written}
    literal = partial(_literal, rules=added | {call_id(0): "/[a-zA-Z0-9]{9}/"})
    rules = []
    for number, function in enumerate(functions):
        schema = {"additionalProperties": False, **function.parameters, "type": "object"}
        arguments = json.dumps(schema | {"x-guidance": SPACING})
        rules.append(f"call_{number}: {literal(syntax.heading(function.name))} %json {arguments}")
    tag, more = literal(syntax.tag), ""
    if parallel and syntax.between:
        more = f"({literal(syntax.between)} call){{0,{MAX_PARALLEL_CALLS - 1}}}"
    reasoning = (f" | {added[one]}" for one in (THINK, END_THINK) if one in added)
    if tag.startswith("<["):
        start = f"start: (TEXT{''.join(reasoning)})* ({tag} calls)?"
    else:  # the text ends at the first tag
        start = f"start: TEXT? | opening calls\nopening[lazy]: TEXT? {json.dumps(syntax.tag)}"
    if required:
        unreasoned = literal(AFTER_THINKING) * bool(form.begun)
        start = f"start: {unreasoned} {tag} calls"
    return "\n".join(
        [
            start,
            r"TEXT: /(.|\n)+/",
            f"calls: {literal(syntax.opening.removeprefix(syntax.tag))} call {more} ending",
            f"ending: {literal(syntax.closing)}",
            "call: " + " | ".join(f"call_{number}" for number in range(len(functions))),
            *rules,
        ]
    )


def label_grammar(labels: Sequence[str], lead: str) -> str:
    spelled = (json.dumps(lead + label, ensure_ascii=False) for label in labels)
    return f"start: LABEL\nLABEL: {' | '.join(spelled)}"


class _CharacterVocabulary(SimpleNamespace):
    def __call__(self, text: bytes | str) -> list[int]:
        """llguidance asks only about text that a grammar forces."""
        known = text.decode(errors="ignore") if isinstance(text, bytes) else text
        return [self.vocabulary[letter] for letter in known if letter in self.vocabulary]


@cache
def _vocabulary(tokenizer: Tokenizer) -> Any:
    import llguidance

    if not isinstance(tokenizer, CharTokenizer):
        return llguidance.LLTokenizer(tokenizer.definition, eos_token=tokenizer.end_ids)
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


@lru_cache(64)
def constraint_for(grammar: str, tokenizer: Tokenizer) -> Callable[[], GrammarConstraint]:
    """`grammar` is in llguidance's Lark form."""
    from llguidance import LLMatcher

    matcher = LLMatcher(_vocabulary(tokenizer), grammar, log_level=0)
    if matcher.is_error():
        raise GraftError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0]}")
    return lambda: GrammarConstraint(matcher.deep_copy(), tokenizer.vocab_size)
