"""Perplexity on running text."""

from collections.abc import Iterable, Iterator

import numpy as np

from adapters.evaluation.likelihood import likelihoods, mean_loss, with_perplexity
from gpt.data.formats.documents import Piece, is_plain_text, read_pieces
from gpt.data.formats.records import MissingColumnError, read_records
from gpt.data.formats.text_column import TextColumn, text_of
from gpt.data.shards import Ids, TokenStream
from gpt.data.sources.parts import find_parts
from gpt.data.windows import covering_windows
from gpt.errors import GraftError
from gpt.model.transformer import GPT
from gpt.tokenizer import Tokenizer

WIKITEXT = "hf:Salesforce/wikitext/wikitext-2-raw-v1@test"


def documents(source: str, column: str | None = None) -> Iterator[Piece]:
    text_column = TextColumn(column)
    return (piece for part in find_parts(source) for piece in read_pieces(part, text_column))


def wikitext(source: str, column: str | None = None) -> Iterator[Piece]:
    """The hub has a row for each line of the original file, and empty ones for its blank lines."""
    (name,) = TextColumn(column or "text").names
    for part in find_parts(source):
        if is_plain_text(part):
            yield from read_pieces(part)
            continue
        lines = []
        for record in read_records(part, [name]):
            if name not in record.fields:
                raise MissingColumnError(f"{record.place}: no column called {name}")
            lines.append(text_of(record, name) or " \n")
        yield Piece("".join(lines), starts=True, ends=True)


def perplexity(
    model: GPT,
    tokenizer: Tokenizer,
    pieces: Iterable[Piece],
    limit: int | None,
    window: int | None = None,
) -> dict[str, float]:
    """Over the first `limit` windows, which do not overlap. By default each fills the context."""
    context = window or model.shape.context
    if context > model.shape.context:
        raise GraftError(f"the window is longer than the model's {model.shape.context:,} tokens")
    arrays: list[Ids] = []
    count = 0
    for piece in pieces:
        if piece.starts:
            between = [tokenizer.end_id] if arrays else []
            arrays.append(np.array(between + tokenizer.start_ids, np.uint32))
        arrays.append(tokenizer.encode_array(piece.text))
        count += len(arrays[-1])
        if limit and count > limit * context:
            break
    rows = covering_windows(TokenStream(arrays), context)[:limit]
    if not rows:
        raise GraftError("the data has too little text to evaluate on")
    losses = [-found.log_probability for found in likelihoods(model, rows)]
    counts = [row.length for row in rows]
    return {"tokens": sum(counts)} | with_perplexity(mean_loss(losses, counts))
