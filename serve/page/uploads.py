"""Reading a visitor's document, in a process of its own: a PDF can take long, and all that time
would hold Python's lock against the engine."""

import json
import subprocess
import sys
from base64 import b64decode
from pathlib import Path
from tempfile import TemporaryDirectory

from adapters.retrieval.passages import Passage, read_passages
from gpt.data.sources.parts import File
from gpt.errors import GraftError
from serve.children import start_module

FORMATS = (".txt", ".md", ".pdf", ".jsonl")
MAX_BYTES, MAX_CHARS, MAX_SECONDS = 5 * 2**20, 5 * 2**20, 120


def read_upload(name: str, encoded: str) -> list[Passage]:
    """The file is on disk only while it is read, and not under the visitor's name for it."""
    if (suffix := Path(name).suffix.lower()) not in FORMATS:
        raise GraftError(f"a document is one of {', '.join(FORMATS)}")
    if not 0 < len(content := b64decode(encoded)) <= MAX_BYTES:
        raise GraftError(f"a document has from 1 to {MAX_BYTES:,} bytes")
    with TemporaryDirectory() as folder:
        (path := Path(folder, f"document{suffix}")).write_bytes(content)
        with start_module(__name__, str(path), json.dumps(name)) as reader:
            try:
                output, _ = reader.communicate(timeout=MAX_SECONDS)
            except subprocess.TimeoutExpired:
                reader.kill()
                raise GraftError(f"{name} takes over {MAX_SECONDS} seconds to read") from None
    found = json.loads(output) if reader.returncode == 0 else f"{name} cannot be read"
    if isinstance(found, str):
        raise GraftError(found.replace(str(path), name))
    return [Passage(*passage) for passage in found]


def _passages_or_error(path: Path, name: str) -> list[Passage] | str:
    passages, characters = [], 0
    try:
        for passage in read_passages(File(path), name):
            passages.append(passage)
            if (characters := characters + len(passage.text)) > MAX_CHARS:
                return f"a document has up to {MAX_CHARS:,} characters"
    except GraftError as error:
        return str(error)
    return passages


if __name__ == "__main__":
    print(json.dumps(_passages_or_error(Path(sys.argv[1]), json.loads(sys.argv[2]))))
