"""What training minimises. A job names one of these, and the trainer knows no more of it."""

from typing import Protocol

from torch import Tensor, nn

from gpt.data.batches import Batch


class Objective(Protocol):
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The sum, not the mean: only sums add up the same however a batch is cut."""


class NextTokenObjective:
    """The cross-entropy of the batch's targets, for pretraining and supervised fine-tuning."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch.tokens, batch.targets, batch.shortlist, **batch.layout)
