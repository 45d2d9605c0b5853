"""The one generation path, by continuous batching: requests join and leave at any token."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gpt.errors import GraftError
from gpt.generate.decoding import Adapters, DecodePass
from gpt.generate.kv_cache import KVCache
from gpt.generate.prefix_cache import Prefix, PrefixStore
from gpt.generate.request import Generation, Listener, Request
from gpt.generate.sampling import NO_TOKEN, choose
from gpt.model.attention import changing_shapes
from gpt.model.transformer import GPT
from gpt.notes import progress_bar
from gpt.tokenizer import Tokenizer

CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}
"""Chunked prefill: the prompt tokens that are computed between two decoding steps."""
PASS_TOKENS = {"cpu": 1, "cuda": 512}
"""What the shortest prompt counts as: on a GPU, a pass costs its launches whatever its size."""
CACHE_SHARE = 0.5
"""Of the memory that a model leaves. The rest is for growing, adapters, prefixes and prompts."""
CHUNKS_WHEN_IDLE = 8
"""While nothing is being decoded, this many chunks are prefilled in one pass."""


class PromptTooLongError(GraftError):
    def __init__(self, length: int, most: int, unit: str = "tokens") -> None:
        super().__init__(f"the prompt has {length:,} {unit} and the model reads at most {most:,}")


class Engine:
    """One thread steps; any may submit."""

    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        *,
        slots: int = 32,
        context: int | None = None,
        adapters: Adapters | None = None,
        graphed: bool = False,
        cache_budget: float = math.inf,
    ) -> None:
        """Requests wait while the cache that they would need is over `cache_budget` bytes."""
        self.cache_budget = cache_budget
        self.model, self.tokenizer, self.slots = model.eval(), tokenizer, slots
        self.context = context or model.shape.context
        self.adapters = adapters or Adapters()
        self.cache, self.prefixes = KVCache(model), PrefixStore()
        self.decode = DecodePass(model, self.cache, self.adapters, graphed)
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        """Sequence i is in slot i, so the batch is always one unbroken stretch of the cache."""

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, request: Request, notify: Listener = lambda _: None) -> Generation:
        """`notify` is called, on the stepping thread, after each change to the generation."""
        length = len(request.prompt) + len(request.reference[:-1])
        if length > self.context and not request.slide:
            raise PromptTooLongError(length, self.context)
        generation = Generation(request, self.tokenizer, self.context, notify)
        self.waiting.append(generation)
        return generation

    def complete(self, requests: Iterable[Request]) -> list[Generation]:
        generations = [self.submit(request) for request in requests]
        deque(self.steps([*self.running, *self.waiting]), maxlen=0)
        return generations

    def steps(self, generations: Sequence[Generation]) -> Iterator[None]:
        """Until these are finished. If the caller gives up, they are cancelled, and no others."""
        try:
            with progress_bar(len(generations), "answers") as bar:
                while left := sum(not generation.finish_reason for generation in generations):
                    bar.update(len(generations) - left - bar.n)
                    self.step()
                    yield
        except (Exception, KeyboardInterrupt):  # the step may be half done
            self.abandon_running()
            raise
        finally:
            for generation in generations:
                generation.cancelled = not generation.finish_reason

    @torch.no_grad()
    def step(self) -> None:
        """Decode one token of each answer under way, and then prefill a chunk of prompts."""
        kind = self.model.device.type
        with changing_shapes():
            self._retire()
            if self._is_decoding:
                self._decode()
                self._retire()
            room = CHUNK_TOKENS[kind]
            while room > 0 and (slot := self._next_to_prefill()) is not None:
                room -= max(self._prefill(slot), PASS_TOKENS[kind])
                self._retire()

    def abandon_running(self) -> None:
        """Give up on the batch after a step has failed."""
        for generation in self.running:
            generation.end("error")
        self.running.clear()

    def fall_back(self) -> None:
        """Decode in the plainest way from now on."""
        self.decode = DecodePass(self.model, self.cache, self.adapters, graphed=False)

    @property
    def _is_decoding(self) -> bool:
        return not all(generation.is_prefilling for generation in self.running)

    def _decode(self) -> None:
        """A sequence in prefill is computed too, and its next chunk overwrites the result."""
        batch = self.running
        logits = self.decode(
            [generation.window[-1] for generation in batch],
            [generation.cached for generation in batch],
            [generation.request.adapter for generation in batch],
        )
        slots = [slot for slot, generation in enumerate(batch) if not generation.is_prefilling]
        for slot in slots:
            batch[slot].cached += 1
        self._advance(slots, logits if len(slots) == len(batch) else logits[slots])

    def _advance(self, slots: list[int], logits: Tensor) -> None:
        # Columns past the vocabulary are padding, which no text has a token for.
        logits = logits[:, : self.tokenizer.vocab_size]
        tokens = choose(logits, [self.running[slot].sampler for slot in slots])
        for slot, token in zip(slots, tokens, strict=True):
            if token == NO_TOKEN:
                self.running[slot].end("error")
            else:
                self.running[slot].advance(token)

    def _next_to_prefill(self) -> int | None:
        for slot, generation in enumerate(self.running):
            if generation.is_prefilling:
                return slot
        if not self.waiting or len(self.running) == self.slots or not self._make_room():
            return None
        slot, generation = len(self.running), self.waiting.popleft()
        self.running.append(generation)
        self.cache.reserve(slot + 1, len(generation.window))
        wanted = self._prefix(slot, len(generation.window) - 1)  # the last token gives the logits
        known = (self._prefix(other, self.running[other].cached) for other in range(slot))
        generation.cached = generation.reused = self.prefixes.fill(wanted, known)
        return slot

    def _make_room(self) -> bool:
        """For the next request and those under way, each at its longest. One alone always runs."""
        requests = [generation.request for generation in (*self.running, self.waiting[0])]
        longest = max(
            len(request.prompt) + max(request.sampling.max_new_tokens, len(request.reference))
            for request in requests
        )
        if self.cache.bytes_for(len(requests), min(longest, self.context)) <= self.cache_budget:
            return True
        if not self.running:  # many short slots may have to give way to a few long ones
            self.cache.release()
        return not self.running

    def _prefix(self, slot: int, length: int) -> Prefix:
        generation = self.running[slot]
        tokens = generation.window[:length]
        return Prefix.of(generation.request, tokens, self.cache.part(slot, length))

    def _prefill(self, slot: int) -> int:
        """One chunk of a prompt. Returns its size."""
        generation, device = self.running[slot], self.model.device
        most = CHUNK_TOKENS[device.type] * (1 if self._is_decoding else CHUNKS_WHEN_IDLE)
        start = generation.cached
        tokens = generation.window[start : start + most]
        generation.cached += len(tokens)
        is_last = generation.cached == len(generation.window)
        reference = list(generation.request.reference) if is_last else []
        inputs = torch.tensor([tokens + reference[:-1]], device=device)
        end = start + inputs.size(1)
        positions = torch.arange(start, end, device=device)
        layout = {
            "positions": positions[None],
            "attend": self.cache.chunk(slot, positions, end),
            "keep": positions[len(tokens) - 1 :] - start,
        }
        self.adapters.select_for_all(generation.request.adapter)
        if reference:
            hidden = self.model.hidden_states(inputs, **layout)  # type: ignore[arg-type]
            scores, _ = self.model.log_probabilities(hidden, inputs.new_tensor(reference))
            generation.reference_loss = -float(scores.sum())
            logits = self.model.lm_head(hidden[:1])
        else:
            logits = self.model(inputs, **layout)
        if is_last:
            self._advance([slot], logits)
        return len(tokens)

    def _retire(self) -> None:
        for generation in [waiting for waiting in list(self.waiting) if waiting.cancelled]:
            self.waiting.remove(generation)
            generation.end("cancelled")
        for slot in reversed(range(len(self.running))):
            generation = self.running[slot]
            if generation.cancelled and not generation.finish_reason:
                generation.end("cancelled")
            if not generation.finish_reason:
                continue
            prefix = self._prefix(slot, generation.cached)
            if prefix.memory[-1].sum(dtype=torch.float32).isfinite():
                self.prefixes.keep(prefix)
            else:  # a mask does not hide an overflow from the slot's next sequence
                self.cache.part(slot).zero_()
            last = self.running.pop()
            if last is not generation:
                self.running[slot] = last
                moved = self.cache.part(len(self.running), last.cached)
                self.cache.part(slot, last.cached).copy_(moved)
