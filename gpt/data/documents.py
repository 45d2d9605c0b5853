"""A corpus as a stream of pieces of text, none of them large, whatever the files are like."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from gpt.data.records import MissingColumnError, Record, column_name, read_records, reading
from gpt.data.sources import RECORD_FORMATS, File, Part
from gpt.errors import GraftError

PIECE_CHARS = 2**18
TEXT_COLUMNS = ("text", "content", "document", "article", "body", "story", "code")
# Byte-pair tokenizers start a new word at whitespace after a letter, so a cut there changes no id.
_LAST_WORD_END = re.compile(r".*\w(?=\s)", re.DOTALL)


class Piece(NamedTuple):
    text: str
    starts: bool
    ends: bool
    """Whether a document ends here."""


def read_pieces(part: Part, column: str | None = None) -> Iterator[Piece]:
    """A text file is one document; in other formats each record is one. Blank ones are skipped."""
    if isinstance(part, File) and part.format not in RECORD_FORMATS:
        yield from _cut(_blocks_of_file(part))
        return
    columns = (column_name(column),) if column else TEXT_COLUMNS
    for record in read_records(part, columns):
        text = text_of(record, columns)
        yield from _cut(text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS))


def _blocks_of_file(file: File) -> Iterator[str]:
    with reading(file) as text:
        for block in iter(partial(text.read, PIECE_CHARS), ""):
            if "\0" in block:
                raise GraftError(f"{file} is not UTF-8 text: it has zero bytes in it")
            yield block


def text_of(record: Record, columns: tuple[str, ...]) -> str:
    name = next((name for name in columns if name in record.fields), None)
    if name is None:
        raise MissingColumnError(
            f"{record.place}: no column called {' or '.join(columns)}; choose one of "
            f"{', '.join(record.fields)} with --column or data.column"
        )
    value = record.fields[name]
    if not isinstance(value, str | int | float | None):
        raise GraftError(f"{record.place}: {name} holds a {type(value).__name__}, not text")
    # Half a surrogate pair, as scraped JSON often has, cannot be encoded.
    return "" if value is None else str(value).encode(errors="replace").decode()


def _cut(blocks: Iterable[str]) -> Iterator[Piece]:
    held, starts = "", True
    for block in blocks:
        if held:
            word_end = _LAST_WORD_END.match(held, max(0, len(held) - 4096))
            cut = word_end.end() if word_end else len(held)
            yield Piece(held[:cut], starts, ends=False)
            held, starts = held[cut:], False
        held += block
    if held.strip() or not starts:
        yield Piece(held, starts, ends=True)
