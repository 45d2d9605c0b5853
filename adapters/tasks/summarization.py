"""Summarizing a text."""

import re
from collections.abc import Mapping, Sequence

from adapters.tasks.base import Example, Fields, Input, Task, as_texts
from adapters.tasks.metrics import rouge_scores
from gpt.generate.sampling import Sampling

CUE = (
    r"\b(tl;?dr|summar(y|ies|i[sz]\w+)|sum (\w+ )?up|recap|gist|synopsis|condense|shorten"
    r"|(boil|cut|trim) (\w+ )?down|rundown|overview|digest|upshot|briefer|shorter"
    r"|short(er)? version|in (short|brief|a nutshell)|(main|key) (point|idea|takeaway)s?"
    r"|in (one|a|two|a few) (sentence|line|word)s?)\b"
)
# These ask for a summary too, but are ordinary prose too often to be taken off a text.
HINT = (
    r"\b(summ?[ae]ri[sz]|takeaways|(me|just|need|want|to) the (essentials|highlights|bottom line)"
    r"|(main|key|important) (parts|bits|findings)|(in|as|few|\d) bullet|tell me briefly"
    r"|what('?s| is) (this|it|that) (all )?(about|saying))"
)
# A short clause with the cue in it, before or after the text.
_REQUEST = rf"[^\n.!?:]{{0,50}}{CUE}[^\n.!?:]{{0,60}}"
_OPENING = re.compile(rf"(?i)({_REQUEST}([.!?]?\n|:)|tl;?dr\b|summari[sz]e\b[^\n.:]{{0,30}}\.)\s*")
_BARE_REQUEST = r"tl;?dr|summary|(please )?summari[sz]e[\w ]{0,30}"
_CLOSING = re.compile(rf"(?i)(\n\n{_REQUEST}|(?<=[.!?\n])\s*({_BARE_REQUEST}))[.!?:]?$")


class Summarization(Task):
    columns = {
        "text": ("dialogue", "article", "document", "source", "text", "content", "body", "input"),
        "summary": ("summary", "highlights", "target", "tldr", "abstract", "summary1", "output"),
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
    cue = f"{CUE}|{HINT}"

    def parse(self, text: str) -> dict[str, str]:
        """The text without the words that ask for its summary."""
        text = text.strip()
        if closing := _CLOSING.search(text, max(0, len(text) - 200)):
            return {"text": text[: closing.start()].strip() or text}
        opening = _OPENING.match(text)
        return {"text": text[opening.end() if opening else 0 :] or text}

    def prompt(self, inputs: Mapping[str, str]) -> str:
        return f"{inputs['text'].strip()}\n\nSummarize the text above."

    def example(self, fields: Fields) -> Example:
        text = fields.text("text")
        further = [fields.record.get(f"summary{number}") for number in range(2, 6)]
        summaries = fields.texts("summary") + as_texts(further, "summary")
        return Example(self.ask(text=text), summaries, passage=text)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return rouge_scores(answer, references)
