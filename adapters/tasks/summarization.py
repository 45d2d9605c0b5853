"""Summarizing a text."""

from collections.abc import Mapping, Sequence

from adapters.tasks.base import MARKS, Example, Input, Task
from adapters.tasks.fields import Fields, as_text, as_texts
from adapters.tasks.metrics import rouge_scores
from adapters.tasks.parsing.summary_requests import without_request
from gpt.chat.messages import trim
from gpt.data.formats.cells import TEXTS_IN_A_CELL, parsed_if
from gpt.generate.sampling import Sampling

CUE = (
    r"\b(tl;?dr|summar(y|ies|i[sz]\w+)|sum (\w+ )?up|recap|gist|synopsis|condense|shorten"
    r"|(boil|cut|trim) (\w+ )?down|rundown|overview|digest|upshot|briefer|shorter"
    r"|short(er)? version|in (short|brief|a nutshell)|(main|key) (point|idea|takeaway)s?"
    r"|in (one|a|two|a few) (sentence|line|word)s?)\b"
    r"|\b(summ?[ae]ri[sz]|takeaways|(me|just|need|want|to) the (essentials|highlights|bottom line)"
    r"|(main|key|important) (parts|bits|findings)|(in|as|few|\d) bullet|tell me briefly"
    r"|what('?s| is) (this|it|that) (all )?(about|saying))"
)
FURTHER_SUMMARIES = ("summary2", "summary3", "summary4", "summary5")


class Summarization(Task):
    columns = {
        "text": ("dialogue", "article", "document", "source", "text", "content", "body", "input"),
        "summary": (
            "summary",
            "highlights",
            "target",
            "tldr",
            "abstract",
            "summary1",
            "output",
            "chosen",
        ),
        **MARKS,
    }
    inputs = (Input("text", "Text to summarize", lines=6),)
    sampling = Sampling(temperature=0, max_new_tokens=128)
    samples = (
        {
            "text": "Ana: Are we still on for lunch on Friday?\nTom: I have to be in Leeds that "
            "day. Would Monday work?\nAna: Monday is fine. Noon, at the usual place.\nTom: Great."
        },
    )
    phrasings = (
        "{text}",
        "{text}\n\ntl;dr",
        "{text} TL;DR:",
        "{text}\n\nSummarize the text above.",
        "{text}\n\nCan you sum this up?",
        "tl;dr: {text}",
        "Summarize this: {text}",
        "Please summarize. {text}",
        "Write a short summary.\n\n{text}",
        "What is the gist of this?\n\n{text}",
    )
    cue = CUE

    def parse(self, text: str) -> dict[str, str]:
        return {"text": without_request(text)}

    def prompt(self, inputs: Mapping[str, str]) -> str:
        return f"{trim(inputs['text'])}\n\nSummarize the text above."

    def example(self, fields: Fields) -> Example:
        text = as_text(parsed_if(TEXTS_IN_A_CELL, fields.value_for_text("text")), "text")
        summary = parsed_if(TEXTS_IN_A_CELL, fields.value_for_text("summary"))
        summaries = as_texts(summary, "summary")
        record = fields.record
        summaries += as_texts([record[c] for c in FURTHER_SUMMARIES if c in record], "summary")
        return Example(self.ask(text=text), summaries, passage=text)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return rouge_scores(answer, references)
