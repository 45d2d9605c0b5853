"""How likely a model finds given tokens."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from gpt.data.batches import Row, collate
from gpt.model.loss import chunk_rows
from gpt.model.transformer import GPT

BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}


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
    for index in sorted(range(len(rows)), key=lambda index: -rows[index].length):
        if batch and (len(batch) + 1) * rows[batch[0]].length > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    yield batch


@torch.no_grad()
def likelihoods(model: GPT, rows: Sequence[Row]) -> list[Likelihood]:
    """For each row's scored tokens. The head runs on those alone, a chunk at a time."""
    device, found = model.lm_head.weight.device, {}
    chunk = chunk_rows(model.shape.embedding_rows, device.type)
    for indices in _batches(rows, BATCH_TOKENS[device.type]):
        batch = collate([rows[index] for index in indices]).map(lambda tensor: tensor.to(device))
        hidden = model.read(batch.tokens, **batch.layout).flatten(0, -2)
        scores, hits = [], []
        for part, targets in zip(hidden.split(chunk), batch.targets.split(chunk), strict=True):
            logits = model.lm_head(part).float()
            scores.append(logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1))
            hits.append(logits.argmax(1) == targets)
        counts = [rows[index].target_count for index in indices]
        by_row = (torch.cat(values).cpu().split(counts) for values in (scores, hits))
        for index, score, hit in zip(indices, *by_row, strict=True):
            found[index] = Likelihood(score.double().sum().item(), bool(hit.all()))
    return [found[index] for index in range(len(rows))]


def mean_loss(model: GPT, rows: Sequence[Row]) -> dict[str, float]:
    """The loss a token. Its error is taken over rows, as one row's tokens are not independent."""
    losses = [-found.log_probability for found in likelihoods(model, rows)]
    counts = [row.target_count for row in rows]
    loss, mean_count = sum(losses) / sum(counts), statistics.fmean(counts)
    spread = [
        loss + (total - loss * count) / mean_count
        for total, count in zip(losses, counts, strict=True)
    ]
    return mean_with_error("loss", spread)


def with_perplexity(metrics: dict[str, float]) -> dict[str, float]:
    perplexity = math.exp(min(metrics["loss"], 700))
    return {
        "perplexity": perplexity,
        "perplexity_stderr": perplexity * metrics["loss_stderr"],
    } | metrics
