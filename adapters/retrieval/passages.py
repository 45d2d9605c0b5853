"""Users' documents, cut into passages that a small model can read several of."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from gpt.data.formats.documents import read_pieces
from gpt.data.formats.records import Record, read_records
from gpt.data.formats.text_column import TEXT_COLUMNS, TextColumn, text_of
from gpt.data.sources.parts import CORPUS_FORMATS, RECORD_FORMATS, File, Part
from gpt.errors import GraftError
from gpt.notes import Notify, ignore

FORMATS = CORPUS_FORMATS | {".markdown", ".pdf"}
COLUMNS = (*TEXT_COLUMNS, "context", "passage")
PASSAGE_CHARS = 1000
# Where to cut, best first: paragraphs, ends of lines that end a sentence, sentences, words.
BREAKS = [re.compile(b) for b in (r"\n\s*\n", r"[.!?]\n", r"[.!?]\s|[\u3002\n]", r"\s")]


class Passage(NamedTuple):
    text: str
    source: str
    """The document's title or file name, with only the folders that tell it from a namesake."""
    score: float = 0.0
    """How well it matches, as a share of the best match."""


Search = Callable[[str, int], Sequence[Passage]]
"""The best passages for a question, up to a number of them."""


def cut(text: str) -> Iterator[str]:
    """Pieces of like size, each ending at the best break in its second half."""
    start = 0
    while (left := len(text) - start) > PASSAGE_CHARS:
        size = min(PASSAGE_CHARS, left * 2 // 3)  # so that the last piece is no scrap
        window = start + size // 2, start + size
        ends = ([found.end() for found in kind.finditer(text, *window)] for kind in BREAKS)
        end = next((found[-1] for found in ends if found), start + size)
        yield text[start:end].strip()
        start = end
    yield text[start:].strip()


def passage_column(chosen: str | None, notify: Notify) -> TextColumn:
    return TextColumn(chosen, notify, COLUMNS, also_used=("title",))


def read_passages(part: Part, name: str, column: TextColumn | None = None) -> Iterator[Passage]:
    """By default nothing is printed, which keeps a visitor's document out of a server's log."""
    for source, text in _documents(part, name, column or passage_column(None, ignore)):
        yield from (Passage(piece, source) for piece in cut(text) if piece)


def _documents(part: Part, name: str, column: TextColumn) -> Iterator[tuple[str, str]]:
    if isinstance(part, File) and part.format == ".pdf":
        for number, text in enumerate(_pdf_pages(part.path), 1):
            joined = re.sub(r"(?<=[a-z])-\n(?=[a-z])", "", text)  # words broken over two lines
            yield f"{name}, page {number}", joined.encode(errors="replace").decode()
    elif isinstance(part, File) and part.format not in RECORD_FORMATS:
        yield from ((name, piece.text) for piece in read_pieces(part))
    else:
        # Flat question files repeat their passage once a question.
        yield from (document for document, _ in groupby(_record_texts(part, name, column)))


def _record_texts(part: Part, name: str, column: TextColumn) -> Iterator[tuple[str, str]]:
    records = _paragraphs(read_records(part, column.names, column.notify))
    for record, text in column.texts(records, str(part)):
        title = text_of(record, "title") if record.fields.get("title") else ""
        yield title.replace("_", " ").strip() or name, text.replace("\r\n", "\n")


def _paragraphs(records: Iterator[Record]) -> Iterator[Record]:
    """SQuAD keeps an article's passages in one record."""
    for record in records:
        if not isinstance(paragraphs := record.fields.get("paragraphs"), list):
            yield record
            continue
        article = {name: value for name, value in record.fields.items() if name != "paragraphs"}
        for fields in paragraphs:
            inner = fields if isinstance(fields, dict) else {"text": fields}
            yield Record(record.place, article | inner)


def _pdf_pages(path: Path) -> list[str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it comments on every repair
    try:
        return [page.extract_text() for page in pypdf.PdfReader(path).pages]
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise GraftError(f"{path} cannot be read as PDF: {error}") from None
