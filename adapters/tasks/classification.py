"""Giving a text one of the labels that the data has."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

from adapters.tasks.base import Example, Input, Task
from adapters.tasks.fields import Fields
from gpt.errors import GraftError
from gpt.generate.sampling import Sampling

MAX_LABEL_CHARS = 100
SHOWN_CONFUSIONS = 5
WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0$")
"""As pandas writes a column of integers that has an empty cell."""


class Classification(Task):
    columns = {
        "text": (
            *("text", "sentence", "review", "utterance", "query", "question", "message"),
            *("comment", "tweet", "content", "body", "input"),
        ),
        "label": ("label", "category", "class", "intent", "sentiment", "topic", "target", "labels"),
        "label_name": ("label_text", "label_name"),
    }
    inputs = (Input("text", "Text to classify", lines=3),)
    sampling = Sampling(temperature=0, max_new_tokens=4 * MAX_LABEL_CHARS)
    # Nothing in a text itself says that a label is wanted, so `auto` needs to be asked.
    phrasings = ("Classify: {text}", "Classify this:\n\n{text}")
    cue: ClassVar[str] = r"^\s*classify( this)?:\s*"

    def parse(self, text: str) -> dict[str, str]:
        return {"text": re.sub(self.cue, "", text, flags=re.IGNORECASE)}

    def example(self, fields: Fields) -> Example:
        """A label's name says more to a language model than its number."""
        is_named = "label_name" in fields and "label" not in fields.named
        text, labels = fields.text("text"), fields.texts("label_name" if is_named else "label")
        if len(labels) > 1:
            raise GraftError(f"a text takes one label, and this one has {len(labels)}")
        if labels and len(labels[0]) > MAX_LABEL_CHARS:
            raise GraftError(
                f"a label has up to {MAX_LABEL_CHARS} characters, unlike {labels[0][:40]!r}...: "
                "name its column with data.columns.label"
            )
        labels = [WHOLE_NUMBER.sub(r"\1", label) for label in labels]
        # A text that is too long keeps its start, and not the part that happens to hold the label.
        return Example(self.ask(text=text), labels, passage=text, evidence=text[:1])

    def labels(self, examples: Sequence[Example]) -> list[str]:
        return sorted({example.answers[0] for example in examples})

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return {"accuracy": 100.0 * (answer == references[0])}

    def score_all(self, answers: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
        wanted = [example.answers[0] for example in examples]
        pairs = Counter(zip(wanted, answers, strict=True))
        # As scikit-learn has it: over the labels that were wanted or given.
        uses = Counter([*wanted, *filter(None, answers)])
        f1 = fmean(2 * pairs[label, label] / count for label, count in uses.items())
        wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
        return {"macro_f1": 100 * f1} | {
            f"confused: {label} -> {answer}": count
            for (label, answer), count in wrong[:SHOWN_CONFUSIONS]
        }
