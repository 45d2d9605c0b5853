"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt.errors import GraftError


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int = 0
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: float = 0.95
    """Draw from the fewest tokens that hold this much probability."""
    repetition_penalty: float = 1.0
    """Above 1, makes the tokens of the answer so far less likely."""
    seed: int | None = None

    def __post_init__(self) -> None:
        for holds, rule in (
            (self.max_new_tokens >= 1, "max_new_tokens must be at least 1"),
            (0 <= self.temperature <= 100, "temperature must be from 0 to 100"),
            (self.top_k >= 0, "top_k cannot be negative"),
            (0 < self.top_p <= 1, "top_p must be above 0 and at most 1"),
            (0.1 <= self.repetition_penalty <= 10, "repetition_penalty must be from 0.1 to 10"),
            (0 <= (self.seed or 0) < 2**63, "seed must be from 0 to 2**63 - 1"),
        ):
            if not holds:
                raise GraftError(rule)


class Sampler:
    """One request's choices. It has its own random state, so its neighbours cannot change them."""

    def __init__(self, settings: Sampling) -> None:
        self.settings = settings
        self.random = torch.Generator()
        if settings.seed is None:
            self.random.seed()
        else:
            self.random.manual_seed(settings.seed)

    def choose(self, logits: Tensor, answer: Sequence[int]) -> int:
        settings = self.settings
        if settings.repetition_penalty != 1 and answer:
            seen, penalty = torch.tensor(list(set(answer))), settings.repetition_penalty
            logits = logits.clone()
            logits[seen] *= torch.where(logits[seen] > 0, 1 / penalty, penalty)
        if settings.temperature < 1e-5:
            return int(logits.argmax())
        chances, tokens = self._candidates((logits / settings.temperature).softmax(0))
        running = chances.cumsum(0)
        point = torch.rand((), generator=self.random) * running[-1]
        return int(tokens[torch.searchsorted(running, point).clamp(max=len(tokens) - 1)])

    def _candidates(self, chances: Tensor) -> tuple[Tensor, Tensor]:
        top_k, top_p = min(self.settings.top_k, len(chances)), self.settings.top_p
        if not top_k and top_p == 1:
            return chances, torch.arange(len(chances))
        likeliest, tokens = chances.topk(top_k or min(256, len(chances)))
        if top_k:
            likeliest = likeliest / likeliest.sum()
        elif likeliest.sum() < top_p:  # sorting the whole vocabulary is slow, and seldom needed
            likeliest, tokens = chances.sort(descending=True)
        inside = likeliest.cumsum(0) - likeliest < top_p
        return likeliest[inside], tokens[inside]
