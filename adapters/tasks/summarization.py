"""Summarizing a text."""

from collections.abc import Mapping, Sequence

from adapters.tasks.base import Example, Fields, Input, Task, as_texts
from adapters.tasks.metrics import rouge_scores
from gpt.generate.sampling import Sampling


class Summarization(Task):
    columns = {
        "text": ("dialogue", "article", "document", "source", "text", "content", "body", "input"),
        "summary": ("summary", "highlights", "target", "tldr", "abstract", "summary1", "output"),
    }
    inputs = (Input("text", "Text to summarize", lines=6),)
    sampling = Sampling(temperature=0, max_new_tokens=128)

    def prompt(self, inputs: Mapping[str, str]) -> str:
        return f"{inputs['text'].strip()}\n\nSummarize the text above."

    def example(self, fields: Fields) -> Example:
        text = fields.text("text")
        further = [fields.record.get(f"summary{number}") for number in range(2, 6)]
        summaries = fields.texts("summary") + as_texts(further, "summary")
        return Example(self.ask(text=text), summaries, passage=text)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return rouge_scores(answer, references)
