"""How likely a model finds given tokens."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from gpt.data.batches import Row, collate, prefix_trees_of
from gpt.model.transformer import GPT
from gpt.notes import progress_bar

BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether each of the tokens was the model's first choice."""


def mean_with_error(name: str, values: Sequence[float]) -> dict[str, float]:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return {name: statistics.fmean(values), f"{name}_stderr": error}


def _batches(rows: Sequence[Row], max_tokens: int) -> Iterator[list[int]]:
    """Indices of rows, longest first, so that each batch's are of like length."""
    batch: list[int] = []
    tokens = 0
    for tree in prefix_trees_of(rows):
        if batch and tokens + tree.length > max_tokens:
            yield batch
            batch, tokens = [], 0
        batch += tree.members
        tokens += tree.length
    yield batch


@torch.no_grad()
def likelihoods(model: GPT, rows: Sequence[Row]) -> list[Likelihood]:
    """For each row's scored tokens. The head runs on those alone."""
    device, found = model.device, {}
    bar = progress_bar(len(rows), "texts")
    for indices in _batches(rows, BATCH_TOKENS[device.type]):
        bar.update(len(indices))
        batch = collate([rows[index] for index in indices]).to(device)
        hidden = model.hidden_states(batch.tokens, **batch.layout).flatten(0, -2)
        counts = [rows[index].target_count for index in indices]
        by_row = (x.cpu().split(counts) for x in model.log_probabilities(hidden, batch.targets))
        for index, score, hit in zip(indices, *by_row, strict=True):
            found[index] = Likelihood(score.double().sum().item(), bool(hit.all()))
    return [found[index] for index in range(len(rows))]


def mean_loss(losses: Sequence[float], counts: Sequence[int]) -> dict[str, float]:
    """The loss a token, from each row's sum. The error is over rows, which are independent."""
    loss, mean_count = sum(losses) / sum(counts), statistics.fmean(counts)
    spread = [
        loss + (total - loss * count) / mean_count
        for total, count in zip(losses, counts, strict=True)
    ]
    return mean_with_error("loss", spread)


def with_perplexity(metrics: dict[str, float]) -> dict[str, float]:
    perplexity = math.exp(min(metrics["loss"], 700))
    error = perplexity * metrics["loss_stderr"]
    return {"perplexity": perplexity, "perplexity_stderr": error} | metrics
