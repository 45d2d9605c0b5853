"""Which column of a file is which field of a task, and the account of that for the user."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean
from typing import Any

from adapters.tasks import Example, Fields, Task
from adapters.tasks.base import DESIRABLE
from adapters.tasks.fields import Columns, as_flag, is_empty, present_columns
from gpt.data.formats.records import column_name
from gpt.errors import GraftError
from gpt.notes import listed

Values = Mapping[str, Any]
RECORD_ERRORS = (GraftError, LookupError, TypeError, ValueError, AttributeError)
"""What a task raises on a record of another shape than it expects."""
NAME_WORDS, NAME_CHARS = 4, 40
CLEAR_SHARE = 0.9


@dataclass(frozen=True)
class Layout:
    """How to read the records of a file that have the same columns."""

    present: Columns
    """For each field, its columns. Of several, the first that is filled counts."""
    renamed: Mapping[str, str]


class ColumnChooser:
    def __init__(self, task: Task, chosen: Mapping[str, str | None]) -> None:
        """`chosen` holds the user's columns, and None for a field that is to have none."""
        if unknown := chosen.keys() - task.columns.keys():
            raise GraftError(
                f"data.columns: {min(unknown)} is not one of {', '.join(task.columns)}"
            )
        self.task = task
        self.named = {name: column_name(column) for name, column in chosen.items() if column}
        self.columns: dict[str, Sequence[str]] = {
            name: [c for c in usual if name not in chosen and c not in self.named.values()]
            for name, usual in task.columns.items()
        } | {name: [column] for name, column in self.named.items()}
        self.usual = frozenset(column for usual in task.columns.values() for column in usual)

    def layout(self, sample: Sequence[Values]) -> Layout:
        """For records that have the same of the task's columns."""
        present = present_columns(sample[0], self.columns)
        marks = present.get(DESIRABLE, [])
        # Classes and scores go by the same names as marks do.
        unrelated = {c for c in marks if all(as_flag(r[c]) is None for r in sample if c in r)}
        for name, found in present.items():
            if name == DESIRABLE and name not in self.named:
                present[name] = [c for c in found if _are_marks(_filled(sample, c))]
            elif len(found) > 1:
                present[name] = self._choose(name, present, sample)
        kept = unrelated.union(*present.values())
        aside = {c: f"ignored_{c}" for c in sample[0] if c in self.usual and c not in kept}
        return Layout(present, aside | self._usual_names(present, aside, sample[0]))

    def is_undesirable(self, record: Values, marks: Sequence[str]) -> bool:
        for column in marks:
            mark, is_named = str(record[column]).strip(), DESIRABLE in self.named
            if is_named and as_flag(mark) is None and not is_empty(record[column]):
                raise GraftError(f"{column} is {mark!r:.40}, and not true, false, 1 or 0")
            if as_flag(mark) is False:
                if column == "label" and mark[0] == "0" and not is_named:
                    raise GraftError(
                        "label is 0, which may be a class or mark the answer as bad: set "
                        f"data.columns.{DESIRABLE}=label to leave these out; to keep them, set it "
                        "to null or rename the column"
                    )
                return True
        return False

    def _example(self, record: Values, present: Columns) -> Example | None:
        try:
            example = self.task.example(Fields(record, self.columns, present, self.named))
        except RECORD_ERRORS:
            return None
        return None if example.is_blank else example

    def _choose(self, name: str, present: Columns, sample: Sequence[Values]) -> list[str]:
        """Each candidate is tried on the task, which is how this serves any plugin."""
        trials = {
            column: [
                None if is_empty(r[column]) else self._example(r, {**present, name: [column]})
                for r in sample
            ]
            for column in present[name]
        }
        usable = [column for column, examples in trials.items() if any(examples)]
        rows = [list(filter(None, row)) for row in zip(*trials.values(), strict=True)]
        same_answers = all(e.answers[0] == row[0].answers[0] for row in rows for e in row)
        if same_answers and all(e.prompt == row[0].prompt for row in rows for e in row):
            return sorted(trials, key=lambda column: column not in usable)
        # An answer may well be a name or a number, so length says nothing about those.
        shares = {column: fmean(map(_is_name, _filled(sample, column))) for column in usable}
        texts = [column for column in usable if shares[column] < CLEAR_SHARE]
        if same_answers and len(texts) == 1 and shares[texts[0]] <= 1 - CLEAR_SHARE:
            return texts
        raise GraftError(
            f"{' and '.join(usable)} could each be the {name}: choose one, as in "
            f"data.columns.{name}={usable[0]}, or rename the others"
        )

    def _usual_names(
        self, present: Columns, aside: Mapping[str, str], record: Values
    ) -> dict[str, str]:
        """For the user's columns, names under which the task reads the same from `record`."""
        named = {name: column for name, column in self.named.items() if column in record}
        if not named:
            return {}
        staying = record.keys() - aside.keys() - set(named.values())
        free = ([c for c in self.task.columns[name] if c not in staying] for name in named)
        options = [dict(zip(named.values(), names, strict=True)) for names in product(*free)]
        wanted, plain = self._example(record, present), ColumnChooser(self.task, {})
        for option in options:
            renamed = with_names(record, {**aside, **option})
            if plain._example(renamed, present_columns(renamed, plain.columns)) == wanted:
                return option
        return options[0] if options else {}


def with_names(record: Values, renamed: Mapping[str, str]) -> dict[str, Any]:
    return {renamed.get(column, column): value for column, value in record.items()}


def _filled(sample: Sequence[Values], column: str) -> list[Any]:
    return [record[column] for record in sample if not is_empty(record[column])]


def _are_marks(values: Sequence[Any]) -> bool:
    """A stray value must not get the bad answers trained on."""
    return sum(as_flag(value) is not None for value in values) >= CLEAR_SHARE * len(values)


def _is_name(value: Any) -> bool:
    """Whether it is an id, a link, a number or a few words, and so no running text."""
    if isinstance(value, list | dict):
        return False
    text = str(value).strip()
    if (words := len(text.split())) == 1 and text.isascii():
        return True
    is_sentence = text.endswith((*".?!", "\u3002", "\uff1f", "\uff01"))
    return words <= NAME_WORDS and len(text) <= NAME_CHARS and not is_sentence


@dataclass
class ColumnUse:
    """What became of the columns of the records that were read."""

    read: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a column and a field."""
    unread: Counter[str] = field(default_factory=Counter)
    """For a column or a part of one, the records in which it was filled and ignored."""

    def note_unread(self, record: Values, read: Collection[str]) -> None:
        for column, value in record.items():
            if column not in read:
                self.unread[column] += not is_empty(value)

    def describe(self, fields: Sequence[str]) -> str:
        order = {name: index for index, name in enumerate(fields)}
        pairs = sorted(self.read, key=lambda pair: (order.get(pair[1], len(order)), pair))
        used = {column for column, _ in pairs}
        ignored = [
            f"{name} (in {count:,} of the records)" if name in used else name
            for name, count in self.unread.items()
            if count or name not in used
        ]
        mapped = ", ".join(f"{column} -> {name}" for column, name in pairs)
        return f"columns: {mapped}; ignored: {listed(ignored) or 'none'}"
