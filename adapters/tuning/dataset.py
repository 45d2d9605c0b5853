"""Fine-tuning's rows: examples, fitted, split and put in order."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice, pairwise

import numpy as np

from adapters.answering.fitting import Fitter
from adapters.answering.routing import Profile
from adapters.config import ExamplesConfig
from adapters.tasks import Example, Task
from adapters.tasks.base import folded
from adapters.tuning.columns import with_names
from adapters.tuning.examples import ExampleReader, check_shares, split_by_group
from adapters.tuning.groups import groups_of, sample_groups
from gpt.chat.jinja import RefusedChatError
from gpt.data.batches import Row
from gpt.data.formats.numbers import to_json
from gpt.data.order import draw, shuffled
from gpt.data.sources.parts import without_secrets
from gpt.errors import GraftError
from gpt.notes import listed, note
from gpt.storage.files import digest

MAX_EXAMPLES = 5_000_000
"""Examples are held in memory, on every rank."""
FEW_LABELS, MAX_LABELS = 100, 10_000
"""More than a few must each have two examples on average, or they are no labels."""
MAX_CLUSTER = 8
"""More examples of one passage in a row would save little, and make the steps one-sided."""


@dataclass(frozen=True)
class Dataset:
    clusters: list[list[Row]]
    """The training rows, with those that share a passage together."""
    validation: list[Row]
    test_records: str
    """The test split as JSON Lines, for `graft eval`."""
    test_count: int
    profile: Profile
    cut: int
    blank: int
    too_long: int
    surplus_declines: int
    undesirable: int
    refused: int
    also_in_validation: int
    columns: str
    """Which column became which field, and which were ignored."""
    labels: list[str]
    has_reasoning: bool

    @cached_property
    def train(self) -> list[Row]:
        return [row for cluster in self.clusters for row in cluster]

    @property
    def tokens(self) -> int:
        return sum(row.length for row in self.train)

    @property
    def fingerprint(self) -> str:
        checksum = 0
        for row in self.train + self.validation:
            checksum = zlib.crc32(row.scored.tobytes(), zlib.crc32(row.tokens.tobytes(), checksum))
        return digest([checksum, len(self.train), len(self.validation)])

    @property
    def summary(self) -> str:
        rare = {
            "unanswerable ones beyond data.decline_share": self.surplus_declines,
            "marked as not to be learned": self.undesirable,
            "that are also in data.validation": self.also_in_validation,
            "that the chat template refuses": self.refused,
        }
        return (
            f"{len(self.train):,} training, {len(self.validation):,} validation and "
            f"{self.test_count:,} test examples; {self.cut:,} cut to fit; left out: "
            f"{self.too_long:,} too long, {self.blank:,} with no prompt or no answer"
        ) + "".join(f", {count:,} {reason}" for reason, count in rare.items() if count)


Usable = tuple[Example, tuple[Row, bool]]
"""With its tokens, and whether it was cut to fit."""


def _read_usable(
    task: Task,
    sources: Sequence[str],
    config: ExamplesConfig,
    fitter: Fitter,
    seed: int,
    validation: Iterable[Example] = (),
) -> tuple[list[Usable], Counter[str], str]:
    """Also how many were left out for each reason, and what became of the columns."""
    reader, counts = ExampleReader(task, sources, config.columns), Counter[str]()
    held_out = set(map(_content, validation))

    def screen(examples: Iterable[Example]) -> Iterator[Usable]:
        counts.clear()
        kept = declines = 0
        for example in examples:
            if held_out and _content(example) in held_out:
                counts["held_out"] += 1
            elif example.declines and declines > config.decline_share * kept:
                counts["surplus"] += 1
            elif fitted := _fitted(example, fitter, counts):
                kept, declines = kept + 1, declines + example.declines
                if kept > MAX_EXAMPLES:
                    raise GraftError(f"there are over {MAX_EXAMPLES:,} examples: set data.limit")
                yield example, fitted

    if config.limit and not reader.is_streamed:
        usable = sample_groups(reader.usable, screen, config.limit, seed)
    else:
        usable = list(islice(screen(reader.usable()), config.limit))
    columns = reader.account_for_columns()
    if len(usable) < (1 if config.validation else 2):
        shared = f", {counts['held_out']} that are also in data.validation" * bool(held_out)
        raise GraftError(
            f"{', '.join(map(without_secrets, sources))} has {len(usable)} usable examples "
            f"({reader.blank} with no prompt or no answer, {reader.undesirable} marked as not to "
            f"be learned, {counts['too_long']} whose question does not fit "
            f"{fitter.max_length} tokens{shared})"
        )
    counts.update(blank=reader.blank, undesirable=reader.undesirable)
    return usable, counts, columns


def _fitted(example: Example, fitter: Fitter, counts: Counter[str]) -> tuple[Row, bool] | None:
    try:
        fitted = fitter.row(example)
    except RefusedChatError as error:
        if not counts["refused"]:
            note(f"left out, with any others like it: {error}")
        counts["refused"] += 1
        return None
    counts["too_long"] += fitted is None
    return fitted


def _content(example: Example) -> str:
    """The same for copies of an example, whatever their layout, case and spacing."""
    return folded(" ".join([*example.questions, example.answers[0]]))


def load_dataset(task: Task, config: ExamplesConfig, fitter: Fitter, seed: int) -> Dataset:
    own, own_counts, own_columns, shares = list[Usable](), Counter[str](), "", config.split
    if config.validation:
        whole = config.model_copy(update={"limit": None, "decline_share": 1.0})
        own, own_counts, own_columns = _read_usable(task, config.validation, whole, fitter, seed)
        shares = shares[0] + shares[1], 0, shares[2]
    held_out = (example for example, _ in own)
    usable, counts, columns = _read_usable(task, config.path, config, fitter, seed, held_out)
    counts += own_counts
    groups = groups_of([example for example, _ in usable])
    *learning, test = split_by_group(range(len(usable)), groups, shares, seed)
    check_shares([*map(len, learning), len(test)], groups, shares)
    if own:
        added = range(len(usable), len(usable) + len(own))
        usable, groups = usable + own, groups + groups_of([example for example, _ in own])
        # `train.eval_tokens` takes the first, which must be a fair sample of a sorted file.
        learning[1] = sorted(added, key=lambda index: draw(seed, groups[index]))
        columns += f"\nvalidation {own_columns}" * (own_columns != columns)

    def arranged(indices: list[int]) -> list[tuple[Example, Row, str]]:
        """Within one split, so that nothing of it gets into the examples of another."""
        examples = [usable[index][0] for index in sorted(indices)]
        if (made := task.arrange(examples)) is examples:  # and so need no second fitting
            return [(usable[index][0], usable[index][1][0], groups[index]) for index in indices]
        refitted = [(example, fitter.row(example)) for example in made]
        counts["too_long"] += sum(fitted is None for _, fitted in refitted)
        return [(example, fitted[0], example.group) for example, fitted in refitted if fitted]

    train, validation = map(arranged, learning)
    return Dataset(
        clusters=_clusters(train),
        validation=[row for _, row, _ in validation],
        test_records="".join(_as_line(usable[index][0]) for index in test),
        test_count=len(test),
        profile=Profile.of(task, (example for example, _, _ in train)),
        cut=sum(was_cut for _, (_, was_cut) in usable),
        blank=counts["blank"],
        too_long=counts["too_long"],
        surplus_declines=counts["surplus"],
        undesirable=counts["undesirable"],
        also_in_validation=counts["held_out"],
        columns=columns,
        refused=counts["refused"],
        labels=_labels(task, [example for example, _, _ in train + validation]),
        has_reasoning=any(example.reasons for example, _, _ in train),
    )


def _labels(task: Task, examples: list[Example]) -> list[str]:
    labels = task.labels(examples)
    if len(labels) == 1 or len(labels) > min(MAX_LABELS, max(FEW_LABELS, len(examples) // 2)):
        raise GraftError(
            f"{len(examples):,} examples have {len(labels):,} different labels, such as "
            f"{labels[0]!r}: add examples, or name the labels' column with data.columns"
        )
    counts = Counter(map(folded, labels))
    if alike := [label for label in labels if counts[folded(label)] > 1]:
        note(f"these labels differ only in case or spacing, and stay apart: {listed(alike)}")
    return labels


def _as_line(example: Example) -> str:
    """With its columns so named that `graft eval` reads what training would have."""
    return to_json(with_names(example.record, example.renamed or {})) + "\n"


def _clusters(examples: list[tuple[Example, Row, str]]) -> list[list[Row]]:
    groups = ([row for _, row, _ in group] for _, group in groupby(examples, lambda e: e[2]))
    return [rows[i : i + MAX_CLUSTER] for rows in groups for i in range(0, len(rows), MAX_CLUSTER)]


class ExampleFeed:
    """Each epoch is shuffled, and cut into steps of whole examples and at most `batch_tokens`.

    Examples on one passage stay together, so that a step reads the passage once.
    """

    def __init__(
        self, dataset: Dataset, batch_tokens: int, eval_tokens: int | None, seed: int
    ) -> None:
        self.clusters, self.batch_tokens, self.seed = dataset.clusters, batch_tokens, seed
        lengths = np.cumsum([0] + [row.length for row in dataset.validation[:-1]])
        self.validation = dataset.validation[: lengths.searchsorted(eval_tokens or np.inf)]
        self._epoch, self._first_step, self._steps = 0, 0, self._steps_of(0)

    def _steps_of(self, epoch: int) -> list[list[Row]]:
        order = shuffled(np.arange(len(self.clusters)), len(self.clusters), draw(self.seed, epoch))
        rows = [row for index in order for row in self.clusters[index]]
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
