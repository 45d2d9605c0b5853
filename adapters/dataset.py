"""Fine-tuning's rows: examples, fitted, split and put in order."""

import json
import zlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from adapters.config import ExamplesConfig
from adapters.examples import Entry, read_entries, split_by_group
from adapters.fitting import Fitter
from adapters.tasks import Task
from gpt.data.batches import Row
from gpt.data.order import draw, shuffled
from gpt.data.sources import without_secrets
from gpt.errors import GraftError
from gpt.files import digest

MAX_EXAMPLES = 5_000_000
"""Examples are held in memory, on every rank."""


@dataclass(frozen=True)
class Dataset:
    train: list[Row]
    validation: list[Row]
    test_records: str
    """The test split as JSON Lines, for `graft eval`."""
    test_count: int
    cut: int
    blank: int
    too_long: int

    @property
    def fingerprint(self) -> str:
        checksum = 0
        for row in self.train + self.validation:
            checksum = zlib.crc32(row.scored.tobytes(), zlib.crc32(row.tokens.tobytes(), checksum))
        return digest([checksum, len(self.train), len(self.validation)])

    @property
    def summary(self) -> str:
        return (
            f"{len(self.train):,} training, {len(self.validation):,} validation and "
            f"{self.test_count:,} test examples; {self.cut:,} cut to fit; left out: "
            f"{self.too_long:,} too long, {self.blank:,} with no prompt or no answer"
        )


def load_dataset(task: Task, config: ExamplesConfig, fitter: Fitter, seed: int) -> Dataset:
    usable: list[tuple[Entry, Row]] = []
    cut = blank = too_long = 0
    for entry in read_entries(task, config.path, config.columns):
        if entry.is_blank:
            blank += 1
        elif (fitted := fitter.row(entry.example)) is None:
            too_long += 1
        else:
            usable.append((entry, fitted[0]))
            cut += fitted[1]
        if len(usable) == config.limit:
            break
        if len(usable) > MAX_EXAMPLES:
            raise GraftError(f"there are over {MAX_EXAMPLES:,} examples: set data.limit")
    if len(usable) < 2:
        raise GraftError(
            f"{', '.join(map(without_secrets, config.path))} has {len(usable)} usable examples "
            f"({blank} with no prompt or no answer, {too_long} whose question does not fit "
            f"{fitter.max_length} tokens)"
        )
    groups = [entry.group for entry, _ in usable]
    train, validation, test = split_by_group(usable, groups, config.split, seed)
    records = "".join(json.dumps(entry.record, default=str) + "\n" for entry, _ in test)
    rows = [row for _, row in train], [row for _, row in validation]
    return Dataset(*rows, records, len(test), cut, blank, too_long)


class ExampleFeed:
    """Each epoch is shuffled, and cut into steps of whole examples and at most `batch_tokens`."""

    def __init__(
        self, dataset: Dataset, batch_tokens: int, eval_tokens: int | None, seed: int
    ) -> None:
        self.train, self.batch_tokens, self.seed = dataset.train, batch_tokens, seed
        lengths = np.cumsum([0] + [row.length for row in dataset.validation[:-1]])
        self.validation = dataset.validation[: lengths.searchsorted(eval_tokens or np.inf)]
        self._epoch, self._first_step, self._steps = 0, 0, self._steps_of(0)

    def _steps_of(self, epoch: int) -> list[list[Row]]:
        order = shuffled(np.arange(len(self.train)), len(self.train), draw(self.seed, epoch))
        rows = [self.train[index] for index in order]
        starts, tokens = [0], 0
        for index, row in enumerate(rows):
            if tokens and tokens + row.length > self.batch_tokens:
                starts.append(index)
                tokens = 0
            tokens += row.length
        return [rows[start:stop] for start, stop in pairwise([*starts, len(rows)])]

    def steps_in(self, epochs: float) -> int:
        whole, part = divmod(epochs, 1)
        steps = sum(len(self._steps_of(epoch)) for epoch in range(int(whole)))
        return max(1, steps + round(part * len(self._steps_of(int(whole)))))

    def rows(self, step: int) -> list[Row]:
        if step < self._first_step:
            self._epoch, self._first_step, self._steps = 0, 0, self._steps_of(0)
        while step >= self._first_step + len(self._steps):
            self._epoch, self._first_step = self._epoch + 1, self._first_step + len(self._steps)
            self._steps = self._steps_of(self._epoch)
        return self._steps[step - self._first_step]
