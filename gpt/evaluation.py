"""Language-model evaluation."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch

from gpt.data.batches import collate, deal, passes_needed
from gpt.data.documents import read_pieces
from gpt.data.shards import Ids, TokenStream
from gpt.data.sources import find_parts
from gpt.data.windows import covering_windows
from gpt.errors import GraftError
from gpt.model.transformer import GPT
from gpt.tokenizer import Tokenizer

BATCH_TOKENS = 4096


def mean_with_error(name: str, values: Sequence[float]) -> dict[str, float]:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return {name: statistics.fmean(values), f"{name}_stderr": error}


@torch.no_grad()
def perplexity(
    model: GPT, tokenizer: Tokenizer, source: str, limit: int | None = None
) -> dict[str, float]:
    """Over the first `limit` windows of the model's context, which do not overlap."""
    context, device = model.shape.context, model.lm_head.weight.device
    arrays: list[Ids] = []
    count = 0
    for piece in (piece for part in find_parts(source) for piece in read_pieces(part)):
        if piece.starts:
            between = [tokenizer.end_id] if arrays else []
            arrays.append(np.array(between + tokenizer.start_ids, np.uint32))
        arrays.append(tokenizer.encode_array(piece.text))
        count += len(arrays[-1])
        if limit and count > limit * context:
            break
    rows = covering_windows(TokenStream(arrays), context)[:limit]
    if not rows:
        raise GraftError(f"{source} has too little text to evaluate on")
    tokens = sum(row.length for row in rows)
    hands = deal(rows, min(len(rows), passes_needed(tokens, BATCH_TOKENS)))
    loss = sum(collate(hand).loss(model, device).item() for hand in hands) / tokens
    return {"perplexity": math.exp(loss), "loss": loss, "tokens": tokens}
