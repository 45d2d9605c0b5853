"""Reading a task's examples from files, and splitting them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from adapters.plugins import line_in_plugin
from adapters.tasks import Example, Fields, Task
from adapters.tasks.base import DESIRABLE
from adapters.tasks.fields import WatchedRecord
from adapters.tuning.columns import RECORD_ERRORS, ColumnChooser, ColumnUse, Layout
from gpt.data.formats.records import MissingColumnError, Record, read_records
from gpt.data.order import draw
from gpt.data.sources.parts import RECORD_FORMATS, Part, find_parts
from gpt.errors import GraftError
from gpt.notes import note

T = TypeVar("T")
SAMPLE_RECORDS = 200
"""How many records are looked at to choose between columns."""
FAR_SHARE, FAR_EXAMPLES = 0.2, 3
"""A split is far from its share if it is off by both this much of the whole and so many."""


class ExampleReader:
    """Each iteration reads the sources anew."""

    formats = RECORD_FORMATS
    """The files to take from a folder."""

    def __init__(
        self,
        task: Task,
        sources: Sequence[str],
        chosen_columns: Mapping[str, str | None] | None = None,
        answers: str | None = None,
    ) -> None:
        """`answers` is a file that holds more fields for the records, matched by `id`."""
        self.task, self.sources, self.answers = task, sources, answers
        self.is_streamed = any(source.startswith("hf:") for source in sources)
        self._chooser, self._use = ColumnChooser(task, chosen_columns or {}), ColumnUse()
        self._known = self._chooser.usual.union(self._chooser.named.values())
        self._notify = cache(note)  # each note once, however often the files are read
        self.blank = self.undesirable = 0

    def __iter__(self) -> Iterator[Example]:
        return (example for _, example in self.with_records())

    def with_records(self) -> Iterator[tuple[Record, Example]]:
        self._use = ColumnUse()
        answered = (r.fields for file in self._files(self.answers) for r in file)
        more = {str(fields.get("id")): fields for fields in answered}
        for source in self.sources:
            for file in self._files(source):
                yield from self._examples(self._flattened(file, more))

    def usable(self) -> Iterator[Example]:
        """Those with a prompt and an answer. The others are counted."""
        self.blank = self.undesirable = 0
        for example in self:
            if example.is_undesirable:
                self.undesirable += 1
            elif example.is_blank:
                self.blank += 1
            else:
                yield example

    def account_for_columns(self) -> str:
        """What became of them so far. One that the user named must have been used."""
        used = {column for column, _ in self._use.read}
        account = self._use.describe(list(self.task.columns))
        for name, column in self._chooser.named.items():
            if column not in used:
                way_on = "set the field that was read in its place to null"
                cause = way_on if column in self._use.unread else "there is no such column"
                raise GraftError(f"data.columns.{name}={column} is not used: {cause} ({account})")
        return account

    def _files(self, source: str | None) -> Iterator[Iterator[Record]]:
        return map(self._read, find_parts(source, self.formats, self._notify) if source else ())

    def _read(self, part: Part) -> Iterator[Record]:
        columns = self._chooser.columns
        headers = dict.fromkeys(c for name in columns if name != DESIRABLE for c in columns[name])
        return read_records(part, headers, self._notify)

    def _flattened(
        self, records: Iterable[Record], more: Mapping[str, dict[str, Any]]
    ) -> Iterator[Record]:
        may_nest = type(self.task).unnest is not Task.unnest
        for record in records:
            if self.answers:
                if (key := str(record.fields.get("id"))) == "None" or key not in more:
                    raise GraftError(f"{record.place}: {self.answers} has no record with id {key}")
                record = Record(record.place, record.fields | more[key])
            if not may_nest:
                yield record
                continue
            outer = WatchedRecord(record.fields, {})
            try:
                inner = list(self.task.unnest(outer))
            except RECORD_ERRORS as error:
                raise _placed(error, record) from None
            if len(inner) == 1 and inner[0] is outer and outer == record.fields:
                yield record
                continue
            self._use.note_unread(record.fields, set(outer.read).union(*inner))
            beside = {name: value for name, value in outer.items() if name not in outer.read}
            yield from (Record(record.place, dict(fields), beside | fields) for fields in inner)

    def _examples(self, records: Iterator[Record]) -> Iterator[tuple[Record, Example]]:
        layouts: dict[frozenset[str], Layout] = {}
        while batch := list(islice(records, SAMPLE_RECORDS)):
            keys = [self._known.intersection(record.fields) for record in batch]
            for record, key in zip(batch, keys, strict=True):
                try:
                    if key not in layouts:
                        alike = [r.fields for r, k in zip(batch, keys, strict=True) if k == key]
                        layouts[key] = self._chooser.layout(alike)
                    example = self._example(record.fields, layouts[key])
                except RECORD_ERRORS as error:
                    raise _placed(error, record) from None
                yield record, example

    def _example(self, record: dict[str, Any], layout: Layout) -> Example:
        chooser, use = self._chooser, self._use
        fields = Fields(record, chooser.columns, layout.present, chooser.named)
        example = self.task.example(fields)
        if marks := layout.present.get(DESIRABLE):
            fields.read |= dict.fromkeys(marks, DESIRABLE)
            if chooser.is_undesirable(record, marks):
                example = Example([], [], is_undesirable=True)
        use.read.update(fields.read.items())
        if len(fields.read) < len(record):
            use.note_unread(record, fields.read)
        if fields.ignored:
            use.unread.update(fields.ignored)
        # `dataclasses.replace` would add a third to the time that reading takes.
        object.__setattr__(example, "record", record)
        object.__setattr__(example, "renamed", layout.renamed)
        return example


def _placed(error: Exception, record: Record) -> GraftError:
    detail = ": ".join(filter(None, [line_in_plugin(error), repr(error)]))
    cause = error if isinstance(error, GraftError) else f"not a usable example ({detail})"
    return GraftError(f"{record.place}: {cause}")


@contextmanager
def naming_the_column_option() -> Iterator[None]:
    """For the commands that have `--column` where a recipe has `data.columns`."""
    try:
        yield
    except GraftError as error:
        message = re.sub(r"(data\.columns\.\w+)$", r"\1=COLUMN", str(error))
        message = message.replace("data.columns.", "--column ").replace("data.columns", "--column")
        needs_hint = isinstance(error, MissingColumnError) and "--column" not in message
        error.args = (message + "; name yours with --column FIELD=COLUMN" * needs_hint,)
        raise


def split_by_group(
    items: Sequence[T], groups: Sequence[str], fractions: Sequence[float], seed: int
) -> tuple[list[T], list[T], list[T]]:
    """Training, validation and test items, with each group whole in one of them.

    A group that would take the held-out items far past their shares is trained on.
    """
    members: dict[str, list[T]] = defaultdict(list)
    for item, group in zip(items, groups, strict=True):
        members[group].append(item)
    remaining, too_large = sorted(members, key=lambda group: draw(seed, group)), list[str]()
    held: list[list[T]] = [[], []]
    room = _tolerance(len(items))
    for split, fraction in zip(held, fractions[1:], strict=True):
        room += fraction * len(items)
        while len(split) < fraction * len(items) and len(remaining) > (not too_large):
            if len(members[group := remaining.pop()]) > room:
                too_large.append(group)
            else:
                split += members[group]
                room -= len(members[group])
    return [item for group in remaining + too_large for item in members[group]], held[0], held[1]


def _tolerance(total: int) -> float:
    return max(FAR_EXAMPLES, FAR_SHARE * total)


def check_shares(sizes: Sequence[int], groups: Sequence[str], fractions: Sequence[float]) -> None:
    """Refuse a split that is far from what was asked for."""
    wanted = [fraction * len(groups) for fraction in fractions]
    if (sizes[1] or not fractions[1]) and not any(
        abs(size - want) > _tolerance(len(groups)) or size < want / 2 - 1
        for size, want in zip(sizes, wanted, strict=True)
    ):
        return
    ((largest, count),) = Counter(groups).most_common(1)
    raise GraftError(
        f"the split would be {'/'.join(map(str, sizes))} examples, far from the "
        f"{'/'.join(f'{want:.0f}' for want in wanted)} of data.split, since those that share a "
        f"passage or prompt stay together and {count:,} share {largest[:40]!r}: "
        "add examples on other passages, or change data.split"
    )
