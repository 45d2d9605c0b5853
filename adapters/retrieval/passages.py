"""Users' documents, cut into passages that a small model can read several of."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from gpt.data.documents import TEXT_COLUMNS, read_pieces, text_of
from gpt.data.records import Record, column_name, read_records
from gpt.data.sources import RECORD_FORMATS, TEXT_FORMATS, File, Part
from gpt.errors import GraftError

FORMATS = RECORD_FORMATS | TEXT_FORMATS | {".markdown", ".pdf"}
COLUMNS = (*TEXT_COLUMNS, "context", "passage")
PASSAGE_CHARS = 1000
# Where to cut, best first: paragraphs, ends of lines that end a sentence, sentences, words.
BREAKS = [re.compile(b) for b in (r"\n\s*\n", r"[.!?]\n", r"[.!?]\s|[\u3002\n]", r"\s")]


class Passage(NamedTuple):
    text: str
    source: str
    """The document's title or file name, with no folder of the machine that indexed it."""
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


def read_passages(part: Part, name: str, column: str | None = None) -> Iterator[Passage]:
    for source, text in _documents(part, name, (column_name(column),) if column else COLUMNS):
        yield from (Passage(piece, source) for piece in cut(text) if piece)


def _documents(part: Part, name: str, columns: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(part, File) and part.format == ".pdf":
        for number, text in enumerate(_pdf_pages(part.path), 1):
            joined = re.sub(r"(?<=[a-z])-\n(?=[a-z])", "", text)  # words broken over two lines
            yield f"{name}, page {number}", joined.encode(errors="replace").decode()
    elif isinstance(part, File) and part.format not in RECORD_FORMATS:
        yield from ((name, piece.text) for piece in read_pieces(part))
    else:
        # Flat question files repeat their passage once a question.
        yield from (document for document, _ in groupby(_record_texts(part, name, columns)))


def _record_texts(part: Part, name: str, columns: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for record in read_records(part, columns):
        has_title = record.fields.get("title")
        title = text_of(record, ("title",)).replace("_", " ").strip() if has_title else name
        paragraphs = record.fields.get("paragraphs")
        if isinstance(paragraphs, list):  # SQuAD
            for fields in paragraphs:
                inner = fields if isinstance(fields, dict) else {"text": fields}
                yield title, text_of(Record(record.place, inner), columns)
        else:
            yield title, text_of(record, columns).replace("\r\n", "\n")


def _pdf_pages(path: Path) -> list[str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it comments on every repair
    try:
        return [page.extract_text() for page in pypdf.PdfReader(path).pages]
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise GraftError(f"{path} cannot be read as PDF: {error}") from None
