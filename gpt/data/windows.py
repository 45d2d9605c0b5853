"""Pretraining's rows: windows of the context length over a corpus."""

import numpy as np

from gpt.data.batches import Row
from gpt.data.order import Mix, draw, shuffled
from gpt.data.shards import Corpus, TokenStream
from gpt.errors import GraftError


def covering_windows(stream: TokenStream, context: int, max_tokens: int | None = None) -> list[Row]:
    """Windows that predict each token once or, past `max_tokens`, an evenly spread few of them."""
    starts = range(0, len(stream) - 1, context)
    count = len(starts) if max_tokens is None else min(len(starts), -(-max_tokens // context))
    chosen = (starts[index * len(starts) // count] for index in range(count))
    return [Row(stream.read(start, min(context + 1, len(stream) - start))) for start in chosen]


class WindowFeed:
    def __init__(
        self, corpus: Corpus, context: int, batch_tokens: int, eval_tokens: int | None, seed: int
    ) -> None:
        for split in corpus.splits:
            if len(split.train) <= context:
                raise GraftError(
                    f"the training text has {len(split.train):,} tokens, too few for a context of "
                    f"{context:,}: add text or lower model.context"
                )
        self.streams = [split.train for split in corpus.splits]
        self.mix = Mix([split.weight for split in corpus.splits])
        self.context, self.rows_per_step, self.seed = context, batch_tokens // context, seed
        self.validation = self._validation_rows(corpus, eval_tokens)
        if not self.validation:
            raise GraftError("no text is left for validation: add text or raise data.val_fraction")

    def _validation_rows(self, corpus: Corpus, eval_tokens: int | None) -> list[Row]:
        """As much as there is, or is asked for, with the sources in the proportions of training."""
        whole = sum(split.weight for split in corpus.splits)
        shares = [(split.val, split.weight / whole) for split in corpus.splits]
        tokens = min(eval_tokens or np.inf, *(len(val) / share for val, share in shares))
        return [
            row
            for val, share in shares
            for row in covering_windows(val, self.context, max(1, round(tokens * share)))
        ]

    def rows(self, step: int) -> list[Row]:
        positions = step * self.rows_per_step + np.arange(self.rows_per_step)
        sources, turns = self.mix.locate(positions)
        rows = []
        for source, stream in enumerate(self.streams):
            windows = (len(stream) - 1) // self.context
            epochs, indices = np.divmod(turns[sources == source], windows)
            for epoch in np.unique(epochs).tolist():
                key = draw(self.seed, source, epoch)
                # Later passes cut the text at other places, so no window comes back as it was.
                shift = key % self.context if epoch else 0
                starts = shuffled(indices[epochs == epoch], windows, key) * self.context + shift
                rows += [Row(stream.read(start, self.context + 1)) for start in starts.tolist()]
        return rows
