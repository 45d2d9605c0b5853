"""LAMBADA and multiple choice, scored as lm-evaluation-harness scores them."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from adapters.evaluation.likelihood import likelihoods, mean_with_error, with_perplexity
from gpt.data.batches import Row
from gpt.data.formats.cells import parsed
from gpt.data.formats.records import Record, read_records
from gpt.data.sources.parts import RECORD_FORMATS, find_parts
from gpt.errors import GraftError
from gpt.generate.request import continuation_prompt
from gpt.model.transformer import GPT
from gpt.tokenizer import Tokenizer


class Question(NamedTuple):
    query: str
    choices: list[str]
    gold: int


def _records(source: str, columns: Collection[str], limit: int | None) -> list[Record]:
    found = (r for part in find_parts(source, RECORD_FORMATS) for r in read_records(part, columns))
    if records := list(islice(found, limit)):
        return records
    raise GraftError(f"{source} has no records")


def _ending_row(tokenizer: Tokenizer, start: str, ending: str, context: int) -> Row:
    """The two are encoded as one text, with the spaces between them going to the ending."""
    given = continuation_prompt(tokenizer, start.rstrip())
    if start.strip():
        tokens = continuation_prompt(tokenizer, start + ending)
    else:
        tokens = given + tokenizer.encode(ending)
    is_ending = np.arange(len(tokens)) >= min(len(given), len(tokens) - 1)
    return Row(np.array(tokens, np.uint32)[-context - 1 :], is_ending[-context - 1 :])


def lambada(model: GPT, tokenizer: Tokenizer, source: str, limit: int | None) -> dict[str, float]:
    """Predicting each passage's last word. The perplexity is that of whole words."""
    rows = []
    for record in _records(source, ["text"], limit):
        start, space, word = str(record.fields.get("text", "")).rstrip().rpartition(" ")
        if not start:
            raise GraftError(f"{record.place}: expected a text of several words")
        rows.append(_ending_row(tokenizer, start, space + word, model.shape.context))
    found = likelihoods(model, rows)
    accuracy = mean_with_error("accuracy", [100.0 * word.is_greedy for word in found])
    loss = mean_with_error("loss", [-word.log_probability for word in found])
    return {"examples": len(rows)} | accuracy | with_perplexity(loss)


def _without_wikihow_marks(text: str) -> str:
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _labels_and_texts(choices: Any) -> tuple[list[str], list[str]]:
    """Of a list, an object from label to text, or ARC's `label` and `text` as lists or in one."""
    choices = parsed(choices)
    if isinstance(choices, dict) and "text" in choices:
        labels, texts = choices.get("label", []), choices["text"]
    elif isinstance(choices, dict):
        # Parquet gives every row the keys of the row with the most.
        labels = [label for label, text in choices.items() if text is not None]
        texts = [choices[label] for label in labels]
    elif all(isinstance(choice, dict) for choice in choices):
        labels, texts = [c["label"] for c in choices if "label" in c], [c["text"] for c in choices]
    else:
        labels, texts = [], choices
    if not isinstance(texts, list) or any(isinstance(text, list | dict | None) for text in texts):
        raise ValueError("the choices are not texts")
    return list(map(str, labels)), list(map(str, texts))


def _gold(gold: Any, labels: list[str]) -> int:
    """A label, or a position counted from 0."""
    if str(gold) not in labels:
        if not (position := float(str(gold))).is_integer():
            raise ValueError(f"gold {gold} is no position")
        return int(position)
    if not isinstance(gold, str) and labels.index(str(gold)) != gold:
        raise ValueError(f"gold {gold} could be a position or a label: write a label as text")
    return labels.index(str(gold))


def _question(record: Record) -> Question:
    fields = record.fields
    try:
        if "endings" in fields:  # HellaSwag as the hub has it
            if "ctx_a" in fields:
                start = f"{fields['ctx_a']} {fields['ctx_b'].capitalize()}"
            else:
                start = fields["ctx"]
            query, *choices = map(
                _without_wikihow_marks, [f"{fields['activity_label']}: {start}", *fields["endings"]]
            )
            question = Question(query, choices, int(fields["label"]))
        else:
            labels, choices = _labels_and_texts(fields["choices"])
            if not isinstance(query := fields["query"], str | int | float):
                raise ValueError("the query is not text")
            question = Question(str(query), choices, _gold(fields["gold"], labels))
    except (GraftError, KeyError, TypeError, ValueError) as error:
        raise GraftError(f"{record.place}: expected query, choices and gold ({error!r})") from None
    if not 0 <= question.gold < len(question.choices):
        raise GraftError(f"{record.place}: gold must be from 0 to {len(question.choices) - 1}")
    return question


def multiple_choice(
    model: GPT, tokenizer: Tokenizer, source: str, limit: int | None
) -> dict[str, float]:
    """`accuracy` takes the likeliest choice by character, `raw_accuracy` the likeliest whole."""
    questions = list(map(_question, _records(source, ["query", "choices", "gold"], limit)))
    rows = [
        _ending_row(tokenizer, question.query, f" {choice}", model.shape.context)
        for question in questions
        for choice in question.choices
    ]
    scores: Iterator[float] = (found.log_probability for found in likelihoods(model, rows))
    by_character, whole = [], []
    for question in questions:
        chances = np.array(list(islice(scores, len(question.choices))))
        lengths = np.array([max(1, len(choice)) for choice in question.choices])
        by_character.append(100.0 * int((chances / lengths).argmax() == question.gold))
        whole.append(100.0 * int(chances.argmax() == question.gold))
    return (
        {"examples": len(questions)}
        | mean_with_error("accuracy", by_character)
        | mean_with_error("raw_accuracy", whole)
    )
