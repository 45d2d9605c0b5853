"""Following instructions and holding a conversation."""

import json
from collections.abc import Sequence
from typing import Any

from adapters.tasks.base import Example, Fields, Task, as_texts
from adapters.tasks.metrics import rouge_scores
from adapters.template import Message, Role
from gpt.errors import GraftError
from gpt.generate.sampling import Sampling

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}


class Instruction(Task):
    columns = {
        "instruction": ("instruction", "prompt", "question", "input"),
        "input": ("input", "context"),
        "output": ("output", "response", "completion", "answer"),
        "system": ("system", "system_prompt"),
        "messages": ("messages", "conversations", "conversation"),
    }
    sampling = Sampling(temperature=0.3, repetition_penalty=1.1)
    conversational = True

    def example(self, fields: Fields) -> Example:
        system = fields.text("system") if "system" in fields else ""
        opening = [Message("system", system)] if system else []
        if "messages" in fields and fields.value("messages"):
            return _last_exchange(opening + _messages(fields.value("messages")))
        instruction = fields.value("instruction")
        if _is_chat(instruction):  # prompt and completion, each a list of messages
            return _last_exchange(opening + _messages(instruction + fields.value("output")))
        instruction = fields.text("instruction")
        passage = fields.text("input") if "input" in fields else ""
        if passage == instruction:  # `input` was the only column for both
            passage = ""
        asked = self.ask(text=f"{instruction}\n\n{passage}".strip())
        return Example(asked and opening + asked, fields.texts("output"), passage)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return rouge_scores(answer, references)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def _messages(turns: Any) -> list[Message]:
    """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    if isinstance(turns, str):  # a cell of a table
        turns = json.loads(turns)
    if not _is_chat(turns):
        raise GraftError("the messages are not a list of objects")
    messages = []
    for turn in turns:
        role = str(turn.get("role") or turn.get("from")).strip().lower()
        if role not in ROLES:
            raise GraftError(f"a message is from {role!r}, not one of {', '.join(ROLES)}")
        parts = as_texts(turn["content"] if "content" in turn else turn["value"], "message")
        messages.append(Message(ROLES[role], "\n".join(parts)))
    return messages


def _last_exchange(messages: list[Message]) -> Example:
    """Earlier answers stay in the prompt, where they are trained on too."""
    while messages and not (messages[-1].role == "assistant" and messages[-1].content):
        messages.pop()
    if not any(role == "user" and content for role, content in messages):
        return Example([], [])
    return Example(messages[:-1], [messages[-1].content])
