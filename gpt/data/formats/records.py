"""Records from JSON, JSON Lines, tables, Parquet and the hub, for corpora and examples alike."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import IO, Any

from gpt.data.formats.numbers import JSON_DECODER
from gpt.data.formats.tables import Table, TableError, delimited_table, sheet_table
from gpt.data.formats.workbooks import read_sheets
from gpt.data.sources.parts import RECORD_FORMATS, UNPACKING_ERRORS, File, Part
from gpt.data.sources.streams import HubShard
from gpt.errors import GraftError
from gpt.notes import Notify, listed, note

MAX_RECORD_CHARS = 2**28
"""The most that is parsed at once: a line, a cell, a JSON value or a page."""
# Files that were joined with `cat` keep their byte-order marks.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


Values = Iterator[tuple[str, Any]]
"""What a file holds, each with its position there."""


class MissingColumnError(GraftError):
    pass


@dataclass(frozen=True)
class Record:
    place: str
    """The file and position, for messages."""
    fields: dict[str, Any]
    """Values by `column_name`."""
    original: dict[str, Any] | None = None
    """Under the names that the file has."""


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


def read_records(part: Part, columns: Collection[str], notify: Notify = note) -> Iterator[Record]:
    """`columns` are the names that the caller knows; they tell a table's header from its title."""
    if isinstance(part, HubShard):
        values = _numbered("row", part.rows())
    elif part.format == ".parquet":
        values = _numbered("row", _parquet_rows(part))
    elif part.format in (".csv", ".tsv"):
        values = _delimited_rows(part, columns, notify)
    elif part.format == ".xlsx":
        values = _workbook_rows(part, columns, notify)
    elif part.format in RECORD_FORMATS:
        values = _json_records(part, columns, notify)
    else:
        raise GraftError(f"{part} is not one of {', '.join(sorted(RECORD_FORMATS))}")
    for position, value in values:
        place = f"{part}, {position}"
        if not isinstance(value, dict):
            raise GraftError(f"{place}: expected named fields, found {value!r:.40}")
        fields = {column_name(name): field for name, field in value.items()}
        if len(fields) < len(value):
            raise GraftError(f"{place}: two of the fields {', '.join(value)} have the same name")
        yield Record(place, fields, value)


def _numbered(unit: str, values: Any) -> Values:
    return ((f"{unit} {number}", value) for number, value in enumerate(values, 1))


def _check_size(characters: int, file: File) -> None:
    if characters > MAX_RECORD_CHARS:
        raise GraftError(
            f"{file} has over {MAX_RECORD_CHARS:,} characters in one piece: "
            "save it as JSON Lines, a record a line"
        )


def _lines(text: IO[str], file: File) -> Iterator[str]:
    for line in iter(partial(text.readline, MAX_RECORD_CHARS + 1), ""):
        _check_size(len(line), file)
        yield line


def _json_values(file: File) -> Iterator[tuple[int, Any]]:
    """One JSON value after another, with their lines, however they are laid out."""
    with reading(file) as text:
        held, at, line = "", 0, 1
        while True:
            blank = _BETWEEN_VALUES.match(held, at)
            start = blank.end() if blank else at
            line, at = line + held.count("\n", at, start), start
            try:
                value, end = JSON_DECODER.raw_decode(held, at)
            except json.JSONDecodeError as error:
                # Whole lines are held and no string spans two, so only this can be a cut.
                is_cut = error.pos == len(held)
                _check_size(len(held) - at if is_cut else 0, file)
                size = min(max(2**16, 64 * (len(held) - at)), MAX_RECORD_CHARS)
                if is_cut and (more := text.read(size) + next(_lines(text, file), "")):
                    held, at = held[at:] + more, 0
                    continue
                if at == len(held):
                    return
                raise _invalid_json(error, file, line, at) from None
            except (RecursionError, ValueError) as error:
                raise GraftError(f"{file}, line {line}: not usable JSON ({error})") from None
            _check_size(end - at, file)
            yield line, value
            line, at = line + held.count("\n", at, end), end


def _invalid_json(error: json.JSONDecodeError, file: File, line: int, start: int) -> GraftError:
    """The value began at `start` of the parsed text, which is on `line` of the file."""
    before = error.doc[start : error.pos + 1].rstrip()
    found = line + before.count("\n")
    near = (before[-20:] + error.doc[error.pos + 1 : error.pos + 20].partition("\n")[0]).strip()
    within = f", in the value that starts on line {line}" if found > line else ""
    return GraftError(f"{file}, line {found}: not valid JSON ({error.msg}, near {near!r}{within})")


def _json_records(file: File, columns: Collection[str], notify: Notify) -> Values:
    may_wrap = file.format == ".json"
    for line, value in _json_values(file):
        # As in SQuAD: {"version": ..., "data": [...]}
        is_wrapped = may_wrap and isinstance(value, dict) and isinstance(value.get("data"), list)
        if is_wrapped and not any(_is_among(columns, name) for name in value):
            if others := [name for name in value if name != "data"]:
                notify(f"{file}: the records are in data; ignored: {listed(others)}")
            value = value["data"]
        if isinstance(value, list):
            yield from _numbered("record", value)
        else:
            yield f"line {line}", value


def _parquet_rows(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            for batch in table.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise GraftError(f"{file} cannot be read as Parquet: {error}") from None


def _delimited_rows(file: File, columns: Collection[str], notify: Notify) -> Values:
    delimiters = "\t,;|" if file.format == ".tsv" else ",;\t|"
    with reading(file) as text:
        lines = (line.removeprefix("\ufeff") for line in _lines(text, file))
        is_known = partial(_is_among, columns)
        table = delimited_table(lines, delimiters, is_known, MAX_RECORD_CHARS)
        yield from _table_rows(table, file, "line", columns, notify)


def _workbook_rows(file: File, columns: Collection[str], notify: Notify) -> Values:
    missing, is_read = [], False
    for name, rows in read_sheets(file):
        table = sheet_table(rows, partial(_is_among, columns))
        try:
            yield from _table_rows(table, file, f"sheet {name}, row", columns, notify)
            is_read = is_read or bool(table.header)
        except MissingColumnError as error:
            missing.append((name, error))
    if missing and not is_read:
        raise missing[0][1]
    if missing:
        names = listed([name for name, _ in missing])
        notify(f"{file}: left out the sheets that have none of the columns: {names}")


def _is_among(columns: Collection[str], cell: str) -> bool:
    return len(cell) < 1000 and column_name(cell) in columns


def _table_rows(
    table: Table, file: File, unit: str, columns: Collection[str], notify: Notify
) -> Values:
    if table.title and not table.header:
        raise MissingColumnError(
            f"{file} has no header with any of the columns {', '.join(columns)}: "
            f"it starts with {table.title!r:.80}"
        )
    if table.title:
        notify(f"{file}: left out the title above the header: {table.title!r:.80}")
    try:
        for number, fields in table.records():
            yield f"{unit} {number}", fields
    except TableError as error:
        raise GraftError(f"{file}, {unit} {error.number}: {error}") from None
