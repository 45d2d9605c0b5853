"""Scores of an answer against the best of its references, from 0 to 100."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _squad_words(text: str) -> list[str]:
    """SQuAD's normal form: lower case, with no punctuation and no articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(answer: list[str], reference: list[str]) -> float:
    if not (answer and reference):
        return float(answer == reference)
    return 2 * (Counter(answer) & Counter(reference)).total() / (len(answer) + len(reference))


def squad_scores(answer: str, references: Sequence[str]) -> dict[str, float]:
    words, wanted = _squad_words(answer), [_squad_words(text) for text in references]
    return {
        "exact_match": 100.0 * (words in wanted),
        "f1": 100 * max(_f1(words, reference) for reference in wanted),
    }


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)


def rouge_scores(answer: str, references: Sequence[str]) -> dict[str, float]:
    best = _rouge_scorer().score_multi(references, answer)
    return {f"rouge_{kind[-1].lower()}": 100 * score.fmeasure for kind, score in best.items()}
