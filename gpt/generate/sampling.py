"""Choosing the next token of every row at once, on the device that holds the logits."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt.errors import GraftError

MAX_STOPS, MAX_STOP_CHARS = 16, 256
MAX_NEW_TOKENS = 4096
"""The most that a server gives, and that a model's defaults may ask for."""
CANDIDATES = 256
"""Sorting the whole vocabulary is slow, and this many tokens nearly always hold `top_p`."""
NO_TOKEN = -1
"""Stands for a row whose logits are not numbers."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int = 0
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: float = 0.95
    """Draw from the fewest tokens that hold this much probability."""
    min_p: float = 0.0
    """Leave out tokens with less than this share of the likeliest one's probability."""
    repetition_penalty: float = 1.0
    """Above 1, makes the tokens of the answer so far less likely."""
    presence_penalty: float = 0.0
    """Taken off the logit of each token in the answer so far."""
    frequency_penalty: float = 0.0
    """Likewise, once for each time that it is there."""
    stop: Sequence[str] = ()
    """The answer ends before the first of these."""
    seed: int | None = None

    def __post_init__(self) -> None:
        for holds, rule in (
            (self.max_new_tokens >= 1, "max_new_tokens must be at least 1"),
            (0 <= self.temperature <= 100, "temperature must be from 0 to 100"),
            (self.top_k >= 0, "top_k cannot be negative"),
            (0 <= self.top_p <= 1, "top_p must be from 0 to 1"),
            (0 <= self.min_p <= 1, "min_p must be from 0 to 1"),
            (0.1 <= self.repetition_penalty <= 10, "repetition_penalty must be from 0.1 to 10"),
            (abs(self.presence_penalty) <= 2, "presence_penalty must be from -2 to 2"),
            (abs(self.frequency_penalty) <= 2, "frequency_penalty must be from -2 to 2"),
            (
                len(self.stop) <= MAX_STOPS
                and all(0 < len(s) <= MAX_STOP_CHARS for s in self.stop),
                f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARS} characters",
            ),
        ):
            if not holds:
                raise GraftError(rule)


class Constraint(Protocol):
    """Holds one answer to a grammar."""

    def allowed(self) -> Tensor:
        """Whether each token of the vocabulary may come next."""

    def accept(self, token: int) -> None: ...


class Sampler:
    """One request's choices. It has its own random state, so its neighbours cannot change them."""

    def __init__(self, settings: Sampling, constraint: Constraint | None = None) -> None:
        self.settings, self.constraint = settings, constraint
        self.random = random.Random(settings.seed)
        self.counts: Counter[int] = Counter()

    def adjust(self, logits: Tensor) -> None:
        settings = self.settings
        penalty, presence = settings.repetition_penalty, settings.presence_penalty
        if self.counts and (penalty != 1 or presence or settings.frequency_penalty):
            seen, counts = torch.tensor(list(self.counts.items()), device=logits.device).T
            scaled = logits[seen] * torch.where(logits[seen] > 0, 1 / penalty, penalty)
            logits[seen] = scaled - presence - settings.frequency_penalty * counts
        if self.constraint:
            logits.masked_fill_(~self.constraint.allowed().to(logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        self.counts[token] += 1
        if self.constraint:
            self.constraint.accept(token)


def choose(logits: Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """A token for each row of fp32 `logits`, which are overwritten."""
    for row, sampler in zip(logits, samplers, strict=True):
        sampler.adjust(row)
    best, tokens = logits.max(1)
    if rows := [i for i, sampler in enumerate(samplers) if sampler.settings.temperature >= 1e-5]:
        tokens[rows] = _draw(logits[rows], [samplers[row] for row in rows])
    return tokens.where(best.isfinite(), NO_TOKEN).tolist()


def _draw(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Each filter is a floor under the probabilities, and the highest one counts."""
    vocabulary, settings = logits.size(1), [sampler.settings for sampler in samplers]
    columns = [
        (own.temperature, own.top_p, own.min_p, 1 - sampler.random.random())
        for own, sampler in zip(settings, samplers, strict=True)
    ]
    temperature, top_p, min_p, point = logits.new_tensor(columns).split(1, dim=1)
    chances = (logits / temperature).softmax(1)
    floor = min_p * chances.amax(1, keepdim=True)
    if any(own.top_k or own.top_p < 1 for own in settings):
        top_k = [min(own.top_k, vocabulary) for own in settings]
        floor = floor.maximum(_least_kept(chances, top_k, top_p))
    running = chances.where(chances >= floor, 0).cumsum(1)
    return torch.searchsorted(running, point * running[:, -1:])[:, 0]


def _least_kept(chances: Tensor, top_k: list[int], top_p: Tensor) -> Tensor:
    k = torch.tensor(top_k, device=chances.device)[:, None]
    is_open = (k == 0) & (top_p == 1)
    likeliest = chances.topk(min(max(CANDIDATES, *top_k), chances.size(1))).values
    if ((k == 0) & ~is_open & (likeliest.sum(1, keepdim=True) < top_p)).any():
        likeliest = chances.sort(descending=True).values
    running, last = likeliest.cumsum(1), (k - 1).where(k > 0, likeliest.size(1) - 1)
    wanted = top_p * running.gather(1, last).where(k > 0, 1)
    needed = (F.pad(running[:, :-1], (1, 0)) < wanted).sum(1, keepdim=True).clamp(min=1) - 1
    return likeliest.gather(1, needed.minimum(last)).where(~is_open, 0)
