"""A conversation as Graft holds it, whichever template will write it.

Calls and reasoning are part of a message's text, in Graft's own plain form.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from gpt.chat.calls import Function

Role = Literal["system", "user", "assistant", "tool"]
THINK, END_THINK = "<think>", "</think>"
AFTER_THINKING = f"\n{END_THINK}\n\n"


class Message(NamedTuple):
    role: Role
    content: str


class UntrainedMessage(Message):
    """An answer that is only context. A third field would break `role, content = message`."""

    __slots__ = ()


class ToolsMessage(Message):
    """A list of tools in words. A template with a place for tools takes `functions` instead."""

    functions: Sequence[Function]

    @classmethod
    def of(cls, functions: Sequence[Function]) -> Self:
        message = cls("system", "\n".join(["Tools:", *(one.describe() for one in functions)]))
        message.functions = functions
        return message


def is_trained(message: Message) -> bool:
    return message.role == "assistant" and not isinstance(message, UntrainedMessage)


def with_reasoning(reasoning: str, answer: str) -> str:
    return f"{THINK}\n{reasoning}{AFTER_THINKING}{answer}" if reasoning else answer


def split_reasoning(content: str) -> tuple[str, str]:
    """The reverse of `with_reasoning`. The opening tag is often left in the prompt."""
    reasoning, end, answer = content.partition(END_THINK)
    if not (end and (reasoning.startswith(THINK) or reasoning.endswith("\n"))):
        return "", content
    return reasoning.removeprefix(THINK).strip("\n"), answer.lstrip("\n")


def trim(text: str) -> str:
    """`text` without the blank space around it, but with the indent of its first line.

    One space is no indent unless a later line has one: completions are often written so.
    """
    body = text.strip()
    if not (body and text[0].isspace()):
        return body
    indent = text[: len(text) - len(text.lstrip())].split("\n")[-1]
    return indent + body if indent != " " or "\n " in body else body
