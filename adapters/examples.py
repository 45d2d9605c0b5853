"""Reading a task's examples from files, and splitting them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from adapters.tasks import Example, Fields, Task
from gpt.data.order import draw
from gpt.data.records import Record, read_records
from gpt.data.sources import RECORD_FORMATS, find_parts
from gpt.errors import GraftError

T = TypeVar("T")


def read_examples(
    task: Task,
    sources: Sequence[str],
    chosen_columns: Mapping[str, str] | None = None,
    answers: str | None = None,
) -> Iterator[Example]:
    """`answers` is a file that holds more fields for the records, matched by `id`."""
    columns = task.columns_with(chosen_columns or {})
    known = dict.fromkeys(name for names in columns.values() for name in names)

    def records(source: str) -> Iterator[Record]:
        return (r for part in find_parts(source, RECORD_FORMATS) for r in read_records(part, known))

    more = {str(r.fields.get("id")): r.fields for r in records(answers)} if answers else {}
    for record in (record for source in sources for record in records(source)):
        try:
            if answers and str(record.fields["id"]) not in more:
                raise GraftError(f"{answers} has no record with the id {record.fields['id']}")
            for fields in task.unnest(record.fields | more.get(str(record.fields.get("id")), {})):
                yield replace(task.example(Fields(fields, columns)), record=fields)
        except GraftError as error:
            raise GraftError(f"{record.place}: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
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
