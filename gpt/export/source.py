"""What every format is written from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from gpt.chat.messages import Message
from gpt.chat.template import ChatTemplate
from gpt.model.shape import Shape
from gpt.tokenizer import Tokenizer

Weights = Iterable[tuple[str, Tensor]]
"""One at a time, so that no more of a model is in memory than what is written."""
Render = Callable[[Sequence[Message]], str]
"""A conversation as text, which ends where an answer begins unless the assistant spoke last."""


@dataclass(frozen=True)
class Source:
    """All of a model but its weights."""

    shape: Shape
    tokenizer: Tokenizer
    template: ChatTemplate | None = None

    @property
    def chat_template(self) -> str | None:
        return self.template.as_jinja(self.tokenizer) if self.template else None

    def render(self, messages: Sequence[Message]) -> str:
        assert self.template
        return self.tokenizer.decode(self.template.prompt(messages, self.tokenizer))

    @property
    def start_id(self) -> int:
        """Other programs want one even of a model that has none."""
        return next(iter(self.tokenizer.start_ids), self.tokenizer.end_id)
