"""Records from JSON, JSON Lines, CSV, TSV, Parquet and the hub, for corpora and examples alike."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice
from typing import IO, Any

from gpt.data.sources import RECORD_FORMATS, UNPACKING_ERRORS, File, HubShard, Part
from gpt.errors import GraftError

MAX_RECORD_CHARS = 2**28
"""The most that is parsed at once: a line, a cell, or a whole JSON file."""
MAX_TITLE_ROWS = 20


class MissingColumnError(GraftError):
    pass


@dataclass(frozen=True)
class Record:
    place: str
    """The file and position, for messages."""
    fields: dict[str, Any]
    """Values by `column_name`."""


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """One spelling for `Answer Text`, `answer-text` and ` answer_text`."""
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


@contextmanager
def reading(file: File) -> Iterator[IO[str]]:
    """The file as text, with its failures reported under its name."""
    try:
        with file.open_text() as text:
            yield text
    except UnicodeDecodeError:
        raise GraftError(f"{file} is not UTF-8 text: save it again as UTF-8") from None
    except UNPACKING_ERRORS as error:
        raise GraftError(f"{file} cannot be read: {error}") from None


def read_records(part: Part, columns: Collection[str]) -> Iterator[Record]:
    """`columns` are the names that the caller knows; they tell a table's header from its title."""
    if isinstance(part, HubShard):
        values = _numbered("row", part.rows())
    elif part.format == ".parquet":
        values = _numbered("row", _parquet_rows(part))
    elif part.format in (".csv", ".tsv"):
        values = _table_rows(part, columns)
    elif part.format in RECORD_FORMATS:
        values = _json_values(part)
    else:
        raise GraftError(f"{part} is not one of {', '.join(sorted(RECORD_FORMATS))}")
    for position, value in values:
        place = f"{part}, {position}"
        if not isinstance(value, dict):
            raise GraftError(f"{place}: expected named fields, found {value!r:.40}")
        fields = {column_name(name): field for name, field in value.items()}
        if len(fields) < len(value):
            raise GraftError(f"{place}: two of the fields {', '.join(value)} have the same name")
        yield Record(place, fields)


def _numbered(unit: str, values: Any) -> Iterator[tuple[str, Any]]:
    return ((f"{unit} {number}", value) for number, value in enumerate(values, 1))


def _within_limit(text: str, file: File) -> str:
    if len(text) > MAX_RECORD_CHARS:
        raise GraftError(
            f"{file} has over {MAX_RECORD_CHARS:,} characters in one piece: "
            "save it as JSON Lines, a record a line"
        )
    return text


def _lines(text: IO[str], file: File) -> Iterator[str]:
    for line in iter(partial(text.readline, MAX_RECORD_CHARS + 1), ""):
        yield _within_limit(line, file)


def _parse_json(text: str, file: File, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise GraftError(f"{file}, line {line}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError) as error:
        raise GraftError(f"{file}, line {first_line}: not usable JSON ({error})") from None


def _json_values(file: File) -> Iterator[tuple[str, Any]]:
    """JSON Lines or one JSON document; both turn up under both suffixes."""
    with reading(file) as text:
        lines = ((n, line) for n, line in enumerate(_lines(text, file), 1) if not line.isspace())
        for number, line in lines:
            may_go_on = file.format == ".json" or line.lstrip().startswith("[")
            if may_go_on and not line.rstrip().endswith(("}", "]")):
                line = _within_limit(line + text.read(MAX_RECORD_CHARS), file)
            value = _parse_json(line, file, number)
            if file.format == ".json" and isinstance(value, dict):
                wrapped = value.get("data")  # as in SQuAD: {"version": ..., "data": [...]}
                value = wrapped if isinstance(wrapped, list) and len(value) <= 2 else value
            if isinstance(value, list):
                yield from _numbered("record", value)
            else:
                yield f"line {number}", value


def _parquet_rows(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            for batch in table.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise GraftError(f"{file} cannot be read as Parquet: {error}") from None


def _find_header(top: list[str], file: File, columns: Collection[str]) -> tuple[int, str]:
    """The first line that names a known column, and the delimiter that shows the most of them."""
    delimiters = "\t,;|" if file.format == ".tsv" else ",;\t|"
    for index, line in enumerate(top):
        known = {
            delimiter: sum(
                column_name(cell) in columns
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            )
            for delimiter in delimiters
        }
        if any(known.values()):
            return index, max(known, key=known.__getitem__)
    raise MissingColumnError(
        f"{file} has no header with any of the columns {', '.join(columns)}: "
        f"it starts with {top[0].strip()!r:.80}"
    )


def _table_rows(file: File, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    with reading(file) as text:
        lines = _lines(text, file)
        top = list(islice(lines, MAX_TITLE_ROWS))
        if not top:
            return
        skipped, delimiter = _find_header(top, file, columns)
        rows = csv.reader(
            chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        position = f"line {skipped + 1}"
        try:
            header = [name.strip() for name in next(rows)]
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise csv.Error(f"there are two columns called {repeated[0]}")
            while True:
                position = f"line {skipped + rows.line_num + 1}"
                if (cells := next(rows, None)) is None:
                    return
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"more cells than columns; quote text that has {delimiter!r}")
                if any(cell.strip() for cell in cells) and [c.strip() for c in cells] != header:
                    named = zip(header, chain(cells, [""] * len(header)), strict=False)
                    yield position, {name: cell for name, cell in named if name}
        except csv.Error as error:
            raise GraftError(f"{file}, {position}: {error}") from None
