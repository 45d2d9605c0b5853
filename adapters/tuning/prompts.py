"""Reading what records ask, by a task's columns as in training, where they have no answers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

from adapters.tasks import Example, Fields, Message, Query, Task
from adapters.tasks.base import DESIRABLE
from adapters.tuning.columns import RECORD_ERRORS
from adapters.tuning.examples import ExampleReader, naming_the_column_option
from gpt.data.formats.documents import is_plain_text
from gpt.data.formats.records import Record, reading
from gpt.data.sources.parts import RECORD_FORMATS, File, Part
from gpt.errors import GraftError

PROMPT = "prompt"
"""A field for any task: all that is asked in one text, as the command line takes it."""
UNKNOWN = "unknown_answer"
"""Stands in for the answer, and names its column."""


class _OwnNames(Fields):
    """A record in which each field that a task requires holds its own name."""

    def value(self, name: str) -> str:
        return name

    column = value


def _answer_field(task: Task) -> str | None:
    """A task does not declare it, but shows it. None if it makes something else of its answers."""
    with suppress(*RECORD_ERRORS):
        answer = task.example(_OwnNames({}, task.columns)).answers[0]
        return answer if answer in task.columns else None
    return None


class _Unanswered(Task):
    """`task`, reading records that may lack their answer. Each example has a `query`."""

    def __init__(self, task: Task) -> None:
        self.task, self.answer_field = task, _answer_field(task)
        usual = (PROMPT, "text") if len(task.inputs) == 1 else (PROMPT,)
        columns = {name: names for name, names in task.columns.items() if name != DESIRABLE}
        self.columns = columns | {PROMPT: columns.get(PROMPT, usual)}  # type: ignore[misc]

    def unnest(self, record: dict[str, Any]) -> Iterable[dict[str, Any]]:
        return self.task.unnest(record)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return self.task.score(answer, references)

    def example(self, fields: Fields) -> Example:
        try:
            query = self._as_in_training(fields)
        except RECORD_ERRORS:
            if all(box.name in fields for box in self.task.inputs):
                query = Query({box.name: fields.text(box.name) for box in self.task.inputs})
            elif PROMPT in fields:
                query = Query(self.task.parse(fields.text(PROMPT)))
            else:
                raise
        if query and (asked := self.task.ask(**query.inputs)):
            return Example([*query.history, *asked], [UNKNOWN], query=query)
        return Example([], [])

    def _as_in_training(self, fields: Fields) -> Query | None:
        record = dict(fields.record)
        present = {name: [fields.column(name)] if name in fields else [] for name in fields.columns}
        if self.answer_field:
            record[UNKNOWN], present[self.answer_field] = UNKNOWN, [UNKNOWN]
        completed = Fields(record, fields.columns, present, fields.named)
        # `parse` would have to guess where one input ends, so they are noted as they are given.
        task, given = copy(self.task), dict[Message, Mapping[str, str]]()

        def ask(**inputs: str) -> list[Message]:
            given.update(dict.fromkeys(messages := self.task.ask(**inputs), inputs))
            return messages

        task.ask = ask  # type: ignore[method-assign]
        if (example := task.example(completed)).is_plain_text:
            raise GraftError(f"it has only a text: name its column with data.columns.{PROMPT}")
        fields.read |= {
            column: name for column, name in completed.read.items() if column != UNKNOWN
        }
        if not example.prompt:
            return None
        query = Query.of(example.prompt, lambda t: given.get(Message("user", t)) or task.parse(t))
        if own := example.query:  # the task puts its listing of tools back in
            history = [m for m in query.history if m.role != "system" or m in own.history]
            return replace(query, history=history, functions=own.functions)
        return query


class PromptReader(ExampleReader):
    """A file of plain text has a prompt on each line."""

    formats = RECORD_FORMATS | {".txt"}

    def __init__(self, task: Task, source: str, columns: Mapping[str, str | None]) -> None:
        with naming_the_column_option():
            super().__init__(_Unanswered(task), [source], columns)

    def queries(self) -> Iterator[tuple[dict[str, Any], Query | None]]:
        """Each record as its file has it, and what it asks unless it is blank."""
        with naming_the_column_option():
            for record, example in self.with_records():
                yield record.original or record.fields, example.query
            self._notify(self.account_for_columns())

    def _read(self, part: Part) -> Iterator[Record]:
        if isinstance(part, File) and is_plain_text(part):
            return _lines(part)
        return super()._read(part)


def _lines(file: File) -> Iterator[Record]:
    with reading(file) as text:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise GraftError(f"{file} is not UTF-8 text: it has zero bytes in it")
            yield Record(f"{file}, line {number}", {PROMPT: line.removesuffix("\n")})
