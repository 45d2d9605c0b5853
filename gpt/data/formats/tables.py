"""Tables as people save them: where the header is, how cells are split, and which rows count."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from statistics import mode
from typing import NamedTuple

MAX_TITLE_ROWS = 20
TOP_ROWS = 2 * MAX_TITLE_ROWS
"""A header is judged by the rows below it."""
QUOTING_SAMPLE_LINES = 1000
_WELL_QUOTED = re.compile(r'[^"]*|"(?:[^"]|"")*+"')

Row = tuple[int, list[str]]
"""The number of the line that it starts on, and its cells."""


class TableError(Exception):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


@dataclass(frozen=True)
class Table:
    title: str
    """What stands above the header, or at the top if there is none."""
    header: int | None
    """The number of the header's row."""
    rows: Iterator[Row]
    """From the header on."""
    delimiter: str = ""

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        names: list[str] = []
        spellings: set[str] = set()
        for number, cells in self.rows:
            if not any(map(str.strip, cells)):
                continue
            # Joined files repeat the header, perhaps in another order.
            if not names or (
                cells[0].strip().lower() in spellings and _spellings(cells) == spellings
            ):
                names, spellings = _names(number, cells), _spellings(cells)
                is_all_named = all(names)
            elif is_all_named and len(cells) == len(names):
                yield number, dict(zip(names, cells, strict=True))
            else:
                yield number, self._fields(number, names, cells)

    def _fields(self, number: int, names: list[str], cells: list[str]) -> dict[str, str]:
        if self.delimiter and any(map(str.strip, cells[len(names) :])):
            problem = f"more cells than columns; quote text that has {self.delimiter!r}"
            raise TableError(number, problem)
        pairs = enumerate(zip_longest(names, cells, fillvalue=""), 1)
        return {name or f"unnamed_{n}": cell for n, (name, cell) in pairs if name or cell.strip()}


def _spellings(cells: list[str]) -> set[str]:
    return {cell.strip().lower() for cell in cells} | {""}


def _names(number: int, cells: list[str]) -> list[str]:
    names, seen = [cell.strip() for cell in cells], set()
    for name in filter(None, names):
        if name in seen:
            raise TableError(number, f"there are two columns called {name}")
        seen.add(name)
    return names


class _Header(NamedTuple):
    """A row that names a known column."""

    number: int
    delimiter: str
    cells: list[str]
    known: int
    fits: bool
    """Whether the rows below have as many cells."""

    @property
    def width(self) -> int:
        return max(n for n, cell in enumerate(self.cells, 1) if cell.strip())

    def makes_a_title_of(self, above: "_Header") -> bool:
        """A title may name a column too, but is narrower than the table, or has other words."""
        is_same_table = above.width == 1 or self.delimiter == above.delimiter
        mine, theirs = ((header.width, header.known == header.width) for header in (self, above))
        return self.fits and is_same_table and mine > theirs


def _headers(top: list[Row], delimiter: str, is_known: Callable[[str], bool]) -> Iterator[_Header]:
    filled = [(number, cells) for number, cells in top if any(map(str.strip, cells))]
    for index, (number, cells) in enumerate(filled):
        if number <= MAX_TITLE_ROWS and (known := sum(map(is_known, cells))):
            below = [len(cells) for _, cells in filled[index + 1 :]]
            yield _Header(number, delimiter, cells, known, mode(below or [0]) == len(cells))


def _choose_header(candidates: Iterable[_Header]) -> _Header | None:
    header = None
    for candidate in sorted(candidates, key=lambda one: (one.number, -one.known)):
        if header is None or candidate.makes_a_title_of(header):
            header = candidate
    return header


def _title(lines: Iterable[str]) -> str:
    return " ".join(filter(None, (line.strip(",;| \t\n") for line in lines)))


def sheet_table(cells: Iterator[list[str]], is_known: Callable[[str], bool]) -> Table:
    rows = enumerate(cells, 1)
    top = list(islice(rows, TOP_ROWS))
    width = max((len(cells) for _, cells in top), default=0)
    top = [(number, cells + [""] * (width - len(cells))) for number, cells in top]
    header = _choose_header(_headers(top, "", is_known))
    start = header.number - 1 if header else len(top)
    title = _title(cell for _, cells in top[:start] for cell in cells)
    return Table(title, header.number if header else None, chain(top[start:], rows))


def delimited_table(
    lines: Iterator[str], delimiters: str, is_known: Callable[[str], bool], max_cell_chars: int
) -> Table:
    """Of `delimiters`, the first that shows the most known columns is taken."""
    csv.field_size_limit(max_cell_chars)
    top = list(islice(lines, TOP_ROWS))
    header = _choose_header(
        header for mark in delimiters for header in _headers(_top_rows(top, mark), mark, is_known)
    )
    if header is None:
        return Table(_title(top), None, iter(()))
    number, delimiter = header.number, header.delimiter
    rest = chain(top[number - 1 :], lines)
    if delimiter == "\t" and len(header.cells) > 1:
        rows = _tab_rows(rest, number, len(header.cells))
    else:
        # A space after the delimiter is an indent, unless the header is spaced that way too.
        is_spaced = f"{delimiter} " in top[number - 1]
        rows = _quoted_rows(rest, number, delimiter, is_spaced=is_spaced)
    return Table(_title(top[: number - 1]), number, rows, delimiter)


def _top_rows(top: list[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(TableError):  # the real reading reports it, if this is the delimiter
        rows.extend(_quoted_rows(top, 1, delimiter, is_spaced=True, strict=False))
    return rows


def _quoted_rows(
    lines: Iterable[str], first: int, delimiter: str, *, is_spaced: bool, strict: bool = True
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=strict)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise TableError(number, f"{error}; check the quotes there") from None


def _tab_rows(lines: Iterator[str], first: int, width: int) -> Iterator[Row]:
    """Most programs write tabs with no quoting, but spreadsheets and pandas quote.

    The lines from the first quote on show which it is.
    """

    def is_row(line: str) -> bool:
        return line.count("\t") == width - 1 and not line.startswith("\t")

    def split(line: str) -> list[str]:
        return line.removesuffix("\n").split("\t")

    for number, line in enumerate(lines, first):
        if '"' in line:
            break
        yield number, split(line)
    else:
        return
    sample = [line, *islice(lines, QUOTING_SAMPLE_LINES)]
    is_well_quoted = all(_WELL_QUOTED.fullmatch(cell) for line in sample for cell in split(line))
    if not is_well_quoted and all(is_row(line) for line in sample if line.strip()):
        yield from enumerate(map(split, chain(sample, lines)), number)
        return
    for start, cells in _quoted_rows(chain(sample, lines), number, "\t", is_spaced=False):
        spanned = "\t".join(cells).split("\n")
        if len(spanned) > 1 and all(map(is_row, spanned)):
            raise TableError(start, "a quote here joins lines that look like rows: save it as CSV")
        yield start, cells
