"""The one generation path: sequences join and leave a batch that advances a token at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gpt.errors import GraftError
from gpt.generate.cache import KVCache
from gpt.generate.sampling import Sampler, Sampling
from gpt.generate.text import TextStream
from gpt.model.attention import Attend
from gpt.model.transformer import GPT
from gpt.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling = Sampling()  # noqa: RUF009
    adapter: Any = None
    """Handed, with those of the other rows, to the engine's `select_adapters`."""
    slide: bool = False
    """When the window is full, forget the oldest tokens instead of stopping."""
    run_to_length: bool = False
    """Keep computing after the text has ended, for ranks that must stay in step."""


def continuation_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """`text` as it is. With no text, the model starts a new document."""
    return [*tokenizer.start_ids, *tokenizer.encode(text)] or [tokenizer.end_id]


class Generation:
    """A request under way. `text` grows until `finish_reason` is set."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.cancelled = False
        """Set from any thread to free the slot at the next step."""
        self.cached = 0
        """Tokens in this sequence's slot of the cache."""
        self._end_id = tokenizer.end_id
        self._sampler = Sampler(request.sampling)
        self._stream = TextStream(tokenizer, request.prompt)
        self._ended = False

    def advance(self, logits: Tensor, window_full: bool) -> None:
        token = self._sampler.choose(logits, self.tokens)
        self.tokens.append(token)
        self._ended |= token == self._end_id
        if not self._ended:
            self.text += self._stream.push(token)
        out_of_room = window_full and not self.request.slide
        if (
            len(self.tokens) == self.request.sampling.max_new_tokens
            or out_of_room
            or (self._ended and not self.request.run_to_length)
        ):
            self.text += self._stream.flush()
            self.finish_reason = "stop" if self._ended else "length"


class Engine:
    """One thread steps; any may submit."""

    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        *,
        slots: int = 16,
        context: int | None = None,
        device: torch.device | None = None,
        select_adapters: Callable[[list[Any]], None] = lambda adapters: None,
    ) -> None:
        self.model, self.tokenizer, self.slots = model.eval(), tokenizer, slots
        self.context = context or model.shape.context
        self.device = device or model.lm_head.weight.device
        self.select_adapters = select_adapters
        self.cache = KVCache(model.shape, model.lm_head.weight.dtype, self.device)
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        """Sequence i is in slot i, so the batch is always one unbroken stretch of the cache."""

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, request: Request) -> Generation:
        if len(request.prompt) > self.context and not request.slide:
            raise GraftError(
                f"the prompt has {len(request.prompt):,} tokens "
                f"and the model reads at most {self.context:,}"
            )
        generation = Generation(request, self.tokenizer)
        self.waiting.append(generation)
        return generation

    def complete(self, requests: Iterable[Request]) -> list[Generation]:
        generations = [self.submit(request) for request in requests]
        while self.busy:
            self.step()
        return generations

    @torch.no_grad()
    def step(self) -> None:
        """Give each running sequence one more token, and then start the ones that fit."""
        self._retire()
        for slot, generation in enumerate(self.running):
            if generation.cached == self.context:
                # Dropping a quarter at once pays for reading the rest again.
                seen = (generation.request.prompt + generation.tokens)[:-1]
                self._prefill(slot, seen[len(seen) - self.context * 3 // 4 :])
        if self.running:
            self._decode()
            self._retire()
        while self.waiting and len(self.running) < self.slots:
            generation = self.waiting.popleft()
            self.running.append(generation)
            if not generation.cancelled:
                prompt = generation.request.prompt[-self.context :]
                logits = self._prefill(len(self.running) - 1, prompt)
                generation.advance(logits, generation.cached == self.context)
            self._retire()

    def abandon_running(self) -> None:
        """Give up on the batch after a step has failed."""
        for generation in self.running:
            generation.finish_reason = generation.finish_reason or "error"
        self.running.clear()

    def _prefill(self, slot: int, tokens: list[int]) -> Tensor:
        generation = self.running[slot]
        generation.cached = len(tokens)
        attend = self.cache.prefill(slot, len(tokens))
        last = torch.tensor([len(tokens) - 1], device=self.device)
        return self._forward([generation], [tokens], attend, keep=last)[0]

    def _decode(self) -> None:
        lengths = [generation.cached for generation in self.running]
        tokens = [generation.tokens[-1:] for generation in self.running]
        positions = torch.tensor(lengths, device=self.device)[:, None]
        logits = self._forward(
            self.running, tokens, self.cache.decode(lengths), positions=positions
        )
        for generation, row in zip(self.running, logits, strict=True):
            generation.cached += 1
            generation.advance(row, generation.cached == self.context)

    def _forward(
        self,
        rows: list[Generation],
        tokens: list[list[int]],
        attend: Sequence[Attend],
        **where: Tensor,
    ) -> Tensor:
        self.select_adapters([generation.request.adapter for generation in rows])
        logits = self.model(torch.tensor(tokens, device=self.device), attend=attend, **where)
        # Rows past the vocabulary are padding, which no text has a token for.
        return logits.view(len(rows), -1)[:, : self.tokenizer.vocab_size].float().cpu()

    def _retire(self) -> None:
        for slot in reversed(range(len(self.running))):
            generation = self.running[slot]
            if generation.cancelled:
                generation.finish_reason = generation.finish_reason or "cancelled"
            if generation.finish_reason:
                last = self.running.pop()
                if last is not generation:
                    self.cache.move(len(self.running), slot, last.cached)
                    self.running[slot] = last
