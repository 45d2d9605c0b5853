"""Reading a task's examples from files, and splitting them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from adapters.tasks import Example, Fields, Task
from gpt.data.order import draw
from gpt.data.records import read_records
from gpt.data.sources import RECORD_FORMATS, find_parts
from gpt.errors import GraftError

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    example: Example
    record: dict[str, Any]

    @property
    def is_blank(self) -> bool:
        return not (self.example.prompt and self.example.answers)

    @property
    def group(self) -> str:
        """Entries with the same group must not be on both sides of a split."""
        asked = next(content for role, content in self.example.prompt if role == "user")
        return " ".join((self.example.passage or asked).lower().split())


def read_entries(
    task: Task, sources: Sequence[str], chosen_columns: Mapping[str, str] | None = None
) -> Iterator[Entry]:
    columns = task.columns_with(chosen_columns or {})
    known = dict.fromkeys(name for names in columns.values() for name in names)
    for part in (part for source in sources for part in find_parts(source, RECORD_FORMATS)):
        for record in read_records(part, known):
            try:
                for fields in task.unnest(record.fields):
                    yield Entry(task.example(Fields(fields, columns)), fields)
            except GraftError as error:
                raise GraftError(f"{record.place}: {error}") from None
            except (LookupError, TypeError, ValueError) as error:
                raise GraftError(f"{record.place}: not a usable example ({error!r})") from None


def split_by_group(
    items: Sequence[T], groups: Sequence[str], fractions: Sequence[float], seed: int
) -> tuple[list[T], list[T], list[T]]:
    """Training, validation and test items, with each group whole in one of them."""
    members: dict[str, list[T]] = defaultdict(list)
    for item, group in zip(items, groups, strict=True):
        members[group].append(item)
    remaining = sorted(members, key=lambda group: draw(seed, group))
    held: list[list[T]] = [[], []]
    for split, fraction in zip(held, fractions[1:], strict=True):
        while len(split) < fraction * len(items) and len(remaining) > 1:
            split += members[remaining.pop()]
    if not held[0]:
        raise GraftError(
            "validation needs examples of its own, and all of these share one passage or prompt"
        )
    return [item for group in remaining for item in members[group]], held[0], held[1]
