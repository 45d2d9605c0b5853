"""A corpus as a stream of pieces of text, none of them large, whatever the files are like."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from gpt.data.formats.markup import markup_text
from gpt.data.formats.records import read_records, reading
from gpt.data.formats.text_column import TextColumn
from gpt.data.sources.parts import MARKUP_FORMATS, RECORD_FORMATS, File, Part
from gpt.errors import GraftError

PIECE_CHARS = 2**18
READER_VERSION = 2
"""Raised whenever the same records or markup come to give other text."""
# Byte-pair tokenizers start a new word at whitespace after a letter, so a cut there changes no id.
_LAST_WORD_END = re.compile(r".*\w(?=\s)", re.DOTALL)


class Piece(NamedTuple):
    text: str
    starts: bool
    ends: bool
    """Whether a document ends here."""


def is_plain_text(part: Part) -> bool:
    return isinstance(part, File) and part.format not in RECORD_FORMATS | MARKUP_FORMATS


def read_pieces(part: Part, column: TextColumn | None = None) -> Iterator[Piece]:
    """Each record is a document, and so is any other file. Blank ones are skipped."""
    if isinstance(part, File) and part.format not in RECORD_FORMATS:
        blocks = _blocks_of_file(part) if is_plain_text(part) else _blocks(markup_text(part))
        yield from _cut(blocks)
        return
    column = column or TextColumn()
    for _, text in column.texts(read_records(part, column.names, column.notify), str(part)):
        yield from _cut(_blocks(text))


def _blocks(text: str) -> Iterator[str]:
    return (text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS))


def _blocks_of_file(file: File) -> Iterator[str]:
    with reading(file) as text:
        for block in iter(partial(text.read, PIECE_CHARS), ""):
            if "\0" in block:
                raise GraftError(f"{file} is not UTF-8 text: it has zero bytes in it")
            yield block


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
