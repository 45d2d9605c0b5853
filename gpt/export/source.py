"""What every format is written from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gpt.chat.messages import Message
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
    end_ids: Sequence[int]
    """Each token that ends an answer, the tokenizer's `end_id` first."""
    chat_template: str | None = None
    """In Jinja."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """The model's own defaults, as in a `generation_config.json`."""

    @property
    def start_id(self) -> int:
        """Other programs want one even of a model that has none."""
        return next(iter(self.tokenizer.start_ids), self.tokenizer.end_id)
