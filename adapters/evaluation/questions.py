"""Benchmarks' records as questions, worded as lm-evaluation-harness words them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gpt.data.formats.cells import parsed
from gpt.data.formats.records import column_name, read_records
from gpt.data.sources.parts import RECORD_FORMATS, find_parts
from gpt.errors import GraftError

LETTERS = "ABCD"


class Question(NamedTuple):
    query: str
    choices: list[str]
    gold: int
    preface: str = ""
    """Comes before the solved examples, which have the same one."""

    @property
    def solved(self) -> str:
        return f"{self.query} {self.choices[self.gold]}\n\n"


class Layout(NamedTuple):
    """How to read one kind of record."""

    fields: tuple[str, ...]
    """Those that the user may name a column for."""
    question: Callable[[Mapping[str, Any]], Question]
    expected: str

    def read(self, source: str, columns: Mapping[str, str | None]) -> Iterator[Question]:
        if unknown := columns.keys() - set(self.fields):
            raise GraftError(f"--column: {min(unknown)} is not one of {', '.join(self.fields)}")
        named = {name: column_name(column) for name, column in columns.items() if column}
        headers = [named.get(name, name) for name in self.fields]
        parts = find_parts(source, RECORD_FORMATS)
        for record in (record for part in parts for record in read_records(part, headers)):
            fields = {name: value for name, value in record.fields.items() if name not in columns}
            try:
                question = self.question(fields | {n: record.fields[c] for n, c in named.items()})
            except (GraftError, AttributeError, KeyError, TypeError, ValueError) as error:
                raise GraftError(f"{record.place}: expected {self.expected} ({error!r})") from None
            if not 0 <= question.gold < (count := len(question.choices)):
                raise GraftError(f"{record.place}: gold must be from 0 to {count - 1}")
            yield question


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


def _last_word(fields: Mapping[str, Any]) -> Question:
    start, _, word = str(fields["text"]).rstrip().rpartition(" ")
    if not start:
        raise ValueError("it has no space")
    return Question(start, [word], 0)


def _multiple_choice(fields: Mapping[str, Any]) -> Question:
    if "endings" in fields:  # HellaSwag as the hub has it
        if "ctx_a" in fields:
            start = f"{fields['ctx_a']} {fields['ctx_b'].capitalize()}"
        else:
            start = fields["ctx"]
        query, *choices = map(
            _without_wikihow_marks, [f"{fields['activity_label']}: {start}", *fields["endings"]]
        )
        return Question(query, choices, int(fields["label"]))
    labels, choices = _labels_and_texts(fields["choices"])
    if not isinstance(query := fields["query"], str | int | float):
        raise ValueError("the query is not text")
    return Question(str(query), choices, _gold(fields["gold"], labels))


def _arc(fields: Mapping[str, Any]) -> Question:
    labels, choices = _labels_and_texts(fields["choices"])
    query = "Question: " + fields["question"] + "\nAnswer:"
    return Question(query, choices, labels.index(str(fields["answerkey"])))


def _mmlu(fields: Mapping[str, Any]) -> Question:
    _, choices = _labels_and_texts(fields["choices"])
    listed = (f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=True))
    query = "\n".join([fields["question"].strip(), *listed, "Answer:"])
    subject = fields["subject"].replace("_", " ")
    preface = f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    return Question(query, [*LETTERS], _gold(fields["answer"], [*LETTERS]), preface)


LAST_WORD = Layout(("text",), _last_word, "a text of several words")
MULTIPLE_CHOICE = Layout(("query", "choices", "gold"), _multiple_choice, "query, choices and gold")
ARC = Layout(("question", "choices", "answerkey"), _arc, "question, labelled choices and answerKey")
MMLU = Layout(
    ("question", "subject", "choices", "answer"), _mmlu, "question, subject, 4 choices and answer"
)
