"""What Word's and Excel's files share: they are zip archives of XML."""

from collections.abc import Iterator
from contextlib import contextmanager
from zipfile import ZipFile

from gpt.data.sources.parts import File
from gpt.errors import GraftError

MAX_XML_BYTES = {".docx": 2**27, ".xlsx": 2**31}
"""A Word document is parsed whole, and a sheet row by row."""


@contextmanager
def opening_office_file(file: File) -> Iterator[None]:
    """Refuse one that unpacks to too much, and report a parser's failure under its name."""
    limit = MAX_XML_BYTES[file.format]
    try:
        with ZipFile(file.path) as archive:
            size = sum(one.file_size for one in archive.infolist() if "/media/" not in one.filename)
        if size > limit:
            raise ValueError(f"it unpacks to over {limit:,} bytes, so split it")
        yield
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise GraftError(f"{file} cannot be read as {file.format}: {error}") from None
