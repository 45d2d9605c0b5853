"""The sheets of an Excel workbook, with each cell as the text that the sheet shows."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

from gpt.data.formats.office import opening_office_file
from gpt.data.sources.parts import File

# A number format's literal text, its digits, and more literal text: "$"#,##0.00 or 0.0%.
_LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[$€£¥% ()+-])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})((?:[#0]+,)*[#0]+)(?:\.(0*)(#*))?({_LITERAL})")
_LITERAL_MARKS = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]')


def read_sheets(file: File) -> Iterator[tuple[str, Iterator[list[str]]]]:
    import openpyxl

    # It warns of each style and extension that it would lose in saving.
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
    with opening_office_file(file):
        workbook = openpyxl.load_workbook(file.path, read_only=True, data_only=True)
    with closing(workbook):
        for sheet in workbook.worksheets:
            yield sheet.title, _rows(sheet, file)


def _rows(sheet: Any, file: File) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs state too small a size, which would hide rows
    with opening_office_file(file):
        for row in sheet.iter_rows():
            yield [_shown(cell) for cell in row]


def _shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _format_number(value, cell.number_format)
        case datetime() if value.time() == time():
            return str(value.date())
        case _:
            return unescape(str(value)).replace("\r\n", "\n")


def _format_number(value: float, number_format: str) -> str:
    """Fractions, exponents and other rare formats give the plain number."""
    plain = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel keeps 15 digits
    sections = number_format.split(";")
    has_negative = value < 0 and len(sections) > 1
    if not (found := _NUMBER_FORMAT.fullmatch(sections[has_negative])):
        return plain
    before, whole, zeros, optional, after = found.groups("")
    is_percent = "%" in _LITERAL_MARKS.sub("", before + after)
    with localcontext(rounding=ROUND_HALF_UP):
        size = abs(Decimal(plain)) * (100 if is_percent else 1)
        integer, _, fraction = f"{size:.{len(zeros + optional)}f}".partition(".")
    integer = f"{int(integer):0{whole.count('0')}{',' * (',' in whole)}d}"
    digits = f"{integer}.{fraction.rstrip('0').ljust(len(zeros), '0')}".removesuffix(".")
    before, after = (_LITERAL_MARKS.sub(r"\1\2\3", text) for text in (before, after))
    return "-" * (value < 0 and not has_negative) + f"{before}{digits}{after}".strip()
