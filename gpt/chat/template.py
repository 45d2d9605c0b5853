"""What every chat template does, for training, evaluation, serving and export alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gpt.chat.calls import PLAIN_CALLS, CallSyntax, write_calls
from gpt.chat.messages import Message
from gpt.tokenizer import Tokenizer


@dataclass(frozen=True)
class AnswerForm:
    """How a model's answer to one prompt differs from a message in Graft's plain form."""

    lead: str = ""
    """The space that it writes first."""
    begun: str = ""
    """What the prompt has already said of it."""
    calls: CallSyntax = PLAIN_CALLS

    def as_plain(self, text: str) -> str:
        text = self.begun + text.removeprefix(self.lead)
        return text if self.calls == PLAIN_CALLS else write_calls(*self.calls.read(text))


class ChatTemplate(ABC):
    @abstractmethod
    def prompt(self, messages: Sequence[Message], tokenizer: Tokenizer) -> list[int]:
        """Ends where the answer begins or, if the assistant spoke last, where that goes on."""

    @abstractmethod
    def encode(
        self, messages: Sequence[Message], tokenizer: Tokenizer
    ) -> tuple[list[int], list[bool]]:
        """The ids of an answered chat, and which are trained on: answers and their end tokens."""

    @abstractmethod
    def as_jinja(self, tokenizer: Tokenizer) -> str:
        """For transformers, vLLM and llama.cpp."""

    def thinking(self, thinks: bool) -> Self:
        """With a model's reasoning turned on or off, if the template has such a switch."""
        return self

    def answer_form(self, messages: Sequence[Message], tokenizer: Tokenizer) -> AnswerForm:
        return AnswerForm()
