"""Choosing the column that holds a record's text, by its name and its content."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from gpt.data.formats.records import MissingColumnError, Record, column_name
from gpt.errors import GraftError
from gpt.notes import Notify, listed, note

TEXT_COLUMNS = ("text", "content", "document", "article", "body", "story", "code", "description")
SAMPLE_RECORDS, SAMPLE_CHARS = 200, 2**20
MIN_WORDS = 3
"""On average, in running text. Ids, labels and addresses have fewer."""
CLEAR_RATIO = 10
"""A column with so many times the text of another is the text, and the other a caption."""
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\s{_UNSPACED}]+|[{_UNSPACED}]{{1,2}}")


def text_of(record: Record, column: str) -> str:
    value = record.fields[column]
    if not isinstance(value, str | int | float | None):
        raise GraftError(f"{record.place}: {column} holds a {type(value).__name__}, not text")
    if value is None or value != value:  # tables hold NaN for an empty cell
        return ""
    # Half a surrogate pair, as scraped JSON often has, cannot be encoded.
    return str(value).encode(errors="replace").decode()


@dataclass
class TextColumn:
    """Finds the text in the records of many files, and says how once for each layout."""

    chosen: str | None = None
    notify: Notify = note
    usual: Sequence[str] = TEXT_COLUMNS
    also_used: Collection[str] = ()
    _said: set[str] = field(default_factory=set)

    @property
    def names(self) -> Sequence[str]:
        return (column_name(self.chosen),) if self.chosen else self.usual

    def texts(self, records: Iterator[Record], source: str) -> Iterator[tuple[Record, str]]:
        """The records that have any text, each with it."""
        sample, names = _sample(records), self.names
        columns: dict[tuple[str, ...], str] = {}
        sampled, late, blank = set(_columns_of(sample)), dict[str, None](), 0
        try:
            for record in chain(sample, records):
                offered = tuple(filter(record.fields.__contains__, names))
                if offered not in columns:
                    alike = [r for r in sample if r.fields.keys() & names == set(offered)]
                    columns[offered] = self._choose(offered, alike or [record])
                    self._say(source, columns[offered], alike or [record])
                    sampled.update(record.fields)
                if not sampled.issuperset(record.fields):
                    late |= {name: None for name in record.fields if name not in sampled}
                if (text := text_of(record, columns[offered])) and not text.isspace():
                    yield record, text
                else:
                    blank += 1
        finally:  # a cap on tokens ends the reading early
            if ignored := [name for name in late if name not in self.also_used]:
                self.notify(f"{source}: ignored in later records: {listed(ignored)}")
            if blank:
                self.notify(f"{source}: left out {blank:,} with no text")

    def _choose(self, offered: Sequence[str], sample: list[Record]) -> str:
        present = _columns_of(sample)
        if not offered:
            raise MissingColumnError(
                f"{sample[0].place}: no column called {' or '.join(self.names)}; choose one of "
                f"{listed(present)} with --column or data.column"
            )
        if self.chosen:
            return offered[0]
        values = {name: _strings(sample, name) for name in present if name not in self.also_used}
        sizes = {name: sum(map(len, strings)) for name, strings in values.items()}
        running = [name for name, strings in values.items() if _is_running_text(strings)]
        if rivals := [name for name in offered if name in running]:
            best = max(rivals, key=sizes.__getitem__)
        else:  # the name may be that of an id, beside text under a name that is not known
            best = max(offered, key=sizes.__getitem__)
            rivals = [*offered, *(name for name in running if sizes[name] > sizes[best])]
        rivals = [
            name for name in rivals if name == best or sizes[name] * CLEAR_RATIO > sizes[best]
        ]
        if len(rivals) > 1:
            raise GraftError(
                f"{sample[0].place}: any of the columns {listed(rivals)} could be the text; "
                "choose one with --column or data.column"
            )
        return best

    def _say(self, source: str, column: str, sample: list[Record]) -> None:
        ignored = [name for name in _columns_of(sample) if name not in (column, *self.also_used)]
        line = f"the text is the column {column}" + f"; ignored: {listed(ignored)}" * bool(ignored)
        if line not in self._said:
            self._said.add(line)
            self.notify(f"{source}: {line}")


def _sample(records: Iterator[Record]) -> list[Record]:
    sample, characters = [], 0
    for record in records:
        sample.append(record)
        characters += sum(len(value) for value in record.fields.values() if isinstance(value, str))
        if len(sample) == SAMPLE_RECORDS or characters > SAMPLE_CHARS:
            break
    return sample


def _columns_of(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.fields))


def _strings(sample: list[Record], column: str) -> set[str]:
    """Each once, so that a notice that every record carries does not weigh as its text."""
    values = (record.fields.get(column) for record in sample)
    return {value for value in values if isinstance(value, str) and value.strip()}


def _is_running_text(strings: set[str]) -> bool:
    words = sum(len(_WORD.findall(string[:200])) for string in strings)
    return bool(strings) and words >= MIN_WORDS * len(strings)
