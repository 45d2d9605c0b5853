"""This rank's share of each step's rows, ready before the step starts."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpt.data.batches import Batch, Padding, Row, collate, passes_needed, split_evenly
from gpt.data.order import draw
from gpt.data.sampled_softmax import EXACT_SHARE, draw_shortlist
from gpt.train.job import Job
from gpt.train.ranks.world import World
from gpt.train.sizing.execution import Execution


@dataclass(frozen=True)
class Step:
    batches: list[Batch]
    tokens: int
    target_count: int
    """Like `tokens`, over all ranks."""


@dataclass(frozen=True)
class Loader:
    job: Job
    execution: Execution
    world: World
    seed: int
    shortlist_size: int | None

    def steps(self, first: int) -> Iterator[Step]:
        """Each is read while the one before it runs."""
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self._load, first)
            for index in range(first, self.job.steps):
                step, coming = coming.result(), reader.submit(self._load, index + 1)
                yield step

    def validation(self) -> Iterator[Batch]:
        rows = self.job.feed.validation
        tokens = sum(row.length for row in rows)
        passes = passes_needed(tokens, self.execution.micro_tokens, self.world.size)
        return map(self._pinned, self._share(rows, passes))

    def _load(self, index: int) -> Step:
        if self.world.device.type == "cuda":  # a new thread would pin through GPU 0
            torch.cuda.set_device(self.world.device)
        rows, shortlist = self.job.feed.rows(index), None
        if self.shortlist_size and index + 1 <= (1 - EXACT_SHARE) * self.job.steps:
            vocabulary, seed = self.job.model.shape.embedding_rows, draw(self.seed, index, "tokens")
            shortlist = draw_shortlist(rows, vocabulary, self.shortlist_size, seed)
        batches = [
            replace(b, shortlist=shortlist) for b in self._share(rows, self.execution.passes)
        ]
        if self.execution.compiled:  # the last micro-batches may be a window short
            count = self.execution.micro_tokens // self.job.sequence_length
            batches = [batch if batch.packing else batch.with_windows(count) for batch in batches]
        batches = list(map(self._pinned, batches))
        return Step(batches, sum(row.length for row in rows), sum(row.target_count for row in rows))

    def _share(self, rows: list[Row], passes: int) -> Iterator[Batch]:
        padding = Padding(self.execution.micro_tokens, self.job.sequence_length)
        most = self.execution.fullest_tokens if self.world.device.type == "cuda" else math.inf
        parts = split_evenly(rows, passes * self.world.size, most)
        for part in parts[self.world.rank :: self.world.size]:
            yield collate(part, padding if self.execution.varlen else None)

    def _pinned(self, batch: Batch) -> Batch:
        return batch.map(Tensor.pin_memory) if self.world.device.type == "cuda" else batch
