"""Perplexity on running text."""

import numpy as np

from adapters.evaluation.likelihood import likelihoods, mean_loss, with_perplexity
from gpt.data.formats.documents import read_pieces
from gpt.data.shards import Ids, TokenStream
from gpt.data.sources.parts import find_parts
from gpt.data.windows import covering_windows
from gpt.errors import GraftError
from gpt.model.transformer import GPT
from gpt.tokenizer import Tokenizer


def perplexity(
    model: GPT, tokenizer: Tokenizer, source: str, limit: int | None, window: int | None = None
) -> dict[str, float]:
    """Over the first `limit` windows, which do not overlap. By default each fills the context."""
    context = window or model.shape.context
    if context > model.shape.context:
        raise GraftError(f"the window is longer than the model's {model.shape.context:,} tokens")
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
    losses = [-found.log_probability for found in likelihoods(model, rows)]
    counts = [row.length for row in rows]
    return {"tokens": sum(counts)} | with_perplexity(mean_loss(losses, counts))
