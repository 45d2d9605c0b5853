"""Sampled softmax, for models so small that the head is most of their work.

A step scores its targets against a shortlist: every target of the global batch, and a random draw
of the other tokens, each standing in for those not drawn. The softmax's denominator stays unbiased.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from gpt.config import TrainConfig
from gpt.data.batches import Row
from gpt.model.loss import Shortlist
from gpt.model.shape import Shape

DRAWN_TOKENS = 2048
"""The fewest that a step draws beside its targets."""
EXACT_SHARE = 0.05
"""The end of a run uses the whole vocabulary, which corrects the odds of rare tokens."""


def shortlist_size(shape: Shape, config: TrainConfig) -> int | None:
    """None where it would not pay, as in any run of a size for a GPU."""
    size = config.batch_tokens + DRAWN_TOKENS
    head_dominates = shape.embedding_rows > 12 * shape.layers * shape.width
    pays = head_dominates and 4 * size <= shape.embedding_rows
    return size if config.sampled_softmax and pays else None


def draw_shortlist(rows: Sequence[Row], vocabulary: int, size: int, seed: int) -> Shortlist:
    is_target = torch.zeros(vocabulary, dtype=torch.bool)
    is_target[np.concatenate([row.tokens[1:] for row in rows], dtype=np.int64)] = True
    noise = torch.rand(vocabulary, generator=torch.Generator().manual_seed(seed))
    tokens = (noise + 2 * is_target).topk(size).indices.sort().values
    targets = int(is_target.sum())
    stands_for = (vocabulary - targets) / (size - targets)
    return Shortlist(tokens, ~is_target[tokens] * math.log(stands_for))
