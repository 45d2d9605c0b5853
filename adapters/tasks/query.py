"""What a task is asked when it is served, and the prompt that it makes of that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from adapters.retrieval.passages import Search
from gpt.chat.calls import Function
from gpt.chat.messages import Message
from gpt.errors import GraftError

Parse = Callable[[str], Mapping[str, str]]


@dataclass(frozen=True)
class Query:
    inputs: Mapping[str, str]
    history: Sequence[Message] = ()
    """System messages and earlier turns."""
    steps: Sequence[Message] = ()
    """The calls and results that have followed the inputs."""
    functions: Sequence[Function] = ()
    must_call: bool = False
    parallel_calls: bool = False
    search: Search | None = None

    @classmethod
    def of(cls, messages: Sequence[Message], parse: Parse = lambda text: {"text": text}) -> Self:
        turns = [index for index, message in enumerate(messages) if message.role == "user"]
        if not turns:
            raise GraftError("there is no message from the user")
        last = turns[-1]
        return cls(parse(messages[last].content), messages[:last], messages[last + 1 :])


class Source(NamedTuple):
    text: str
    source: str
    score: float
    was_read: bool = False
    is_cited: bool = False


@dataclass(frozen=True)
class Prompt:
    messages: Sequence[Message]
    sources: Sequence[Source] = ()
    """Shown on the page and returned by the API, numbered from 1."""
    grammar: str | None = None
    """Holds the answer to this, in llguidance's Lark form."""
