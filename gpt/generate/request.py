"""What the engine is asked for, and its answer as it grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gpt.chat.calls import PLAIN_CALLS
from gpt.chat.template import AnswerForm
from gpt.generate.sampling import Constraint, Sampler, Sampling
from gpt.generate.text import TextStream, before_stop
from gpt.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling = Sampling()  # noqa: RUF009
    adapter: Any = None
    """One version of an adapter, which only the engine's `adapters` looks into."""
    constraint: Callable[[], Constraint] | None = None
    reference: Sequence[int] = ()
    """An answer whose loss is wanted. It is scored in the last pass of the prefill."""
    slide: bool = False
    """When the window is full, forget the oldest tokens instead of stopping."""
    run_to_length: bool = False
    """Keep computing after the text has ended, for ranks that must stay in step."""
    cache_salt: str = ""
    """Only requests with the same one share prefixes: a hit shows that a text was sent before."""
    form: AnswerForm = AnswerForm()  # noqa: RUF009


def continuation_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """`text` as it is. With no text, the model starts a new document."""
    return [*tokenizer.start_ids, *tokenizer.encode(text)] or [tokenizer.end_id]


class Generation:
    """A request under way. `text` grows until `finish_reason` is set."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, context: int, notify: "Listener"
    ) -> None:
        self.request, self.notify = request, notify
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.cancelled = False
        """Set from any thread to free the slot at the next step."""
        self.reference_loss = 0.0
        self.window = request.prompt[-context:]
        """The tokens that the model sees."""
        self.cached = self.reused = 0
        """How many of them are in the cache, and how many came from an earlier request."""
        self.is_prefilling = True
        """Whether part of the window has yet to be put into the KV cache."""
        self.sampler = Sampler(request.sampling, request.constraint and request.constraint())
        self._context, self._end_ids = context, tokenizer.end_ids
        self._stream = TextStream(tokenizer)
        self._decoded, self._ended = "", False
        self._shown = self._said = 0
        """The characters that are known to come before any stop, and before any call."""

    def advance(self, token: int) -> None:
        request = self.request
        reason: FinishReason | None = None
        self.sampler.accept(token)
        self.tokens.append(token)
        self.window.append(token)
        self.is_prefilling = False
        self._ended |= token in self._end_ids
        if not self._ended:
            self._decoded += self._stream.push(token)
        self._shown, stopped = before_stop(self._decoded, self._shown, request.sampling.stop)
        text, is_full = self._decoded[: self._shown], len(self.window) > self._context
        if stopped:
            reason = "stop"
        elif (
            len(self.tokens) == request.sampling.max_new_tokens
            or (is_full and not request.slide)
            or (self._ended and not request.run_to_length)
        ):
            text, reason = self._decoded + self._stream.flush(), "stop" if self._ended else "length"
        elif is_full:  # dropping a quarter at once pays for reading the rest again
            self.window = self.window[-1 - self._context * 3 // 4 :]
            self.cached, self.is_prefilling = 0, True
        if not reason and (calls := request.form.calls) != PLAIN_CALLS:  # shown once rewritten
            self._said = before_stop(text, self._said, [calls.tag])[0]
            text = text[: self._said]
        self.text, self.finish_reason = request.form.as_plain(text), reason
        self.notify(self)

    def end(self, reason: FinishReason) -> None:
        self.finish_reason = self.finish_reason or reason
        self.notify(self)


Listener = Callable[[Generation], object]
