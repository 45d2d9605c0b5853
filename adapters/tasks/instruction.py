"""Following instructions and holding a conversation."""

import re
from collections.abc import Sequence
from dataclasses import replace

from adapters.tasks import Example, Fields, Message, Sampling, Task
from adapters.tasks.base import MARKS
from adapters.tasks.fields import is_empty
from adapters.tasks.metrics import rouge_scores
from adapters.tasks.parsing.chats import (
    CHAT_COLUMNS,
    REASONING,
    as_turns,
    history_in,
    last_exchange,
    messages_in,
    system_in,
    with_answer,
)
from gpt.chat.messages import with_reasoning

METADATA = {"id", "idx", "index", "uuid", "unnamed:_0", "source", "url", "meta", "metadata"}
"""Beside any other column, a `text` may be half of an example that is meant for another task."""
SWITCH = re.compile(r"(?i)\s*(true|false|yes|no|on|off|none|low|medium|high|[\d.]*)\s*")


class Instruction(Task):
    columns = {
        "instruction": ("instruction", "prompt", "question", "input"),
        "input": ("input", "context"),
        "question": ("question",),
        "output": ("output", "response", "completion", "answer", "chosen"),
        "reasoning": REASONING,
        "history": ("history",),
        "text": ("text",),
        **CHAT_COLUMNS,
        **MARKS,
    }
    sampling = Sampling(temperature=0.3, repetition_penalty=1.1)
    conversational = True
    samples = ({"text": "Give three tips for sleeping well."}, {"text": "What is a black hole?"})

    def example(self, fields: Fields) -> Example:
        if "text" in fields and _is_ready_made(fields):
            return Example([], fields.texts("text")[:1], is_plain_text=True)
        opening = system_in(fields) + (history_in(fields) if "history" in fields else [])
        if "messages" in fields and not is_empty(fields.peek("messages")):
            return _chat(opening + messages_in(fields, "messages"), fields)
        if "instruction" not in fields and as_turns(fields.peek("output")):
            return _chat(opening, fields)  # a pair whose sides are whole chats
        if turns := as_turns(fields.value("instruction")):
            fields.value("output")  # required, as the prompt alone may end in an earlier answer
            return _chat(opening + messages_in(fields, "instruction", turns), fields)
        instruction, passage = fields.text("instruction"), fields.optional_text("input")
        if passage == instruction:  # `input` was the only column for both
            passage = ""
        question = fields.optional_text("question")
        parts = instruction, passage, "" if question in instruction else question
        asked = self.ask(text="\n\n".join(filter(None, parts)))
        if as_turns(fields.value("output")):
            return replace(_chat(opening + asked, fields), passage=passage)
        return Example(
            asked and opening + asked, _reasoned(fields.texts("output"), fields), passage
        )

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return rouge_scores(answer, references)


def _is_ready_made(fields: Fields) -> bool:
    return "text" in fields.named or fields.record.keys() - METADATA == {"text"}


def _chat(messages: list[Message], fields: Fields) -> Example:
    example = last_exchange(with_answer(messages, fields, "output"), fields)
    if "reasoning" in fields:
        return replace(example, answers=_reasoned(example.answers, fields))
    return example


def _reasoned(answers: Sequence[str], fields: Fields) -> Sequence[str]:
    """A column of that name may also hold a switch or a score, such as "on" or "4.5"."""
    if not isinstance(value := fields.peek("reasoning"), str) or SWITCH.fullmatch(value):
        return answers
    reasoning = fields.text("reasoning")
    return [text if reasoning in text else with_reasoning(reasoning, text) for text in answers]
