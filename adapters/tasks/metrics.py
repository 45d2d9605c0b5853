"""Scores of an answer against the best of its references, from 0 to 100."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import regex

ENGLISH_SHARE = 0.9
"""Of a text's letters and digits, how many are ASCII if it is English, loanwords and all."""
ARTICLES = {"a", "an", "the"}

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Scripts that put no space between words are scored by character, as is usual for them.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]"
_LETTER = r"[\p{L}\p{M}\p{N}]"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}&&{_LETTER}]\p{{M}}*|[{_LETTER}--{_UNSPACED}]+")
_CHUNK = regex.compile(rf"(?V1){_UNSPACED}\p{{M}}*|[\S--{_UNSPACED}]+")
_DASH = regex.compile(r"[\p{Dash}]")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(,\d{2,3})*,\d{3}(?!\d)")
_SPACE_IN_A_BOUND = regex.compile(r"(?<=[<>]=?) (?=-?\.?\d)")
_PUNCTUATION = regex.compile(
    r"(?<=\d)[.,:/^-]-?(?=\d)(*SKIP)(*FAIL)"  # inside a number
    r"|(?<![\w.-])(-\p{Sc}?\.?|\.)(?=\d)(*SKIP)(*FAIL)"  # its sign, or its leading point
    r"|(?<=\de)-(?=\d)(*SKIP)(*FAIL)"  # its exponent's sign
    r"|[<>]=?(?=-?\.?\d)(*SKIP)(*FAIL)"  # a bound on it
    r"|(?<=\p{L})[+#]++(?!\w)(*SKIP)(*FAIL)"  # part of a name, as in C++ and O+
    rf"|[\p{{P}}{re.escape(string.punctuation)}]"
)


def _caseless(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _symbols(text: str) -> list[str]:
    """What is left to compare in a text with no words."""
    return list("".join(text.split()))


def _squad_words(text: str) -> list[str]:
    """SQuAD's normal form: lower case, with no punctuation and no articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _answer_words(text: str) -> list[str]:
    """Like SQuAD's, but in any script, with numbers kept whole, and never empty for an answer."""
    plain = _DASH.sub("-", _caseless(text))
    plain = _SPACE_IN_A_BOUND.sub("", plain)
    plain = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), plain)
    # A sign may follow an unspaced word directly, so those are set apart first.
    plain = _PUNCTUATION.sub("", " ".join(_CHUNK.findall(plain))).replace("$", "")
    words = plain.split()
    return [word for word in words if word not in ARTICLES] or words or _symbols(text)


def _f1(answer: list[str], reference: list[str]) -> float:
    if not (answer and reference):
        return float(answer == reference)
    return 2 * (Counter(answer) & Counter(reference)).total() / (len(answer) + len(reference))


def answer_scores(answer: str, references: Sequence[str], declining: str) -> dict[str, float]:
    """Exact match and F1 of short answers. `declining` says that there is none."""
    declined = _answer_words(declining)
    texts = ["" if _answer_words(text) == declined else text for text in (answer, *references)]
    scores = {}
    for prefix, normal_form in (("", _answer_words), ("squad_", _squad_words)):
        words, *wanted = map(normal_form, texts)
        scores[f"{prefix}exact_match"] = 100.0 * (words in wanted)
        scores[f"{prefix}f1"] = 100 * max(_f1(words, reference) for reference in wanted)
    return scores


@cache
def _english_tokenizer() -> Callable[[str], list[str]]:
    from rouge_score.tokenizers import DefaultTokenizer

    return DefaultTokenizer(use_stemmer=True).tokenize


def _any_script_tokens(text: str) -> list[str]:
    words = _WORD.findall(_caseless(text))
    stemmed = (_english_tokenizer()(word) if word.isascii() else [word] for word in words)
    return [token for tokens in stemmed for token in tokens] or _symbols(text)


def _is_english(text: str) -> bool:
    letters = [character.isascii() for character in text if character.isalnum()]
    return bool(letters) and sum(letters) >= ENGLISH_SHARE * len(letters)


def rouge_scores(answer: str, references: Sequence[str]) -> dict[str, float]:
    """rouge-score reads only a to z and digits. English keeps that, to match published figures."""
    from rouge_score.rouge_scorer import RougeScorer

    is_english = all(map(_is_english, (answer, *references)))
    tokenizer = SimpleNamespace(tokenize=_english_tokenizer() if is_english else _any_script_tokens)
    scorer: Any = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=tokenizer)
    best = scorer.score_multi(references, answer)
    return {f"rouge_{kind[-1].lower()}": 100 * score.fmeasure for kind, score in best.items()}
