"""`graft index`: an index as a folder, built whole and swapped in at once."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import bm25s
import numpy as np
import pyarrow

from adapters.retrieval.index import Index, Vectors, embed
from adapters.retrieval.passages import FORMATS, Passage, passage_column, read_passages
from gpt.data.formats.documents import READER_VERSION
from gpt.data.formats.records import MissingColumnError
from gpt.data.sources.parts import File, Part, check_outside, find_parts
from gpt.errors import GraftError
from gpt.storage.files import (
    LOCK_FILE,
    DamagedFileError,
    atomic,
    digest,
    locked,
    read_versioned,
    write_versioned,
)

FORMAT_VERSION = 1
DESCRIPTION_FILE = "graft-index.json"
PASSAGES_FILE, VECTORS_FILE = "passages.arrow", "vectors.npy"
BM25_FILES = {f"{name}.csc.index.npy" for name in ("data", "indices", "indptr")} | {
    "params.index.json",
    "vocab.index.json",
}
MAX_CHARS = 2 * 10**9
"""An index is built in memory, which takes about ten times its text."""


def _distinct_parts(sources: Sequence[str]) -> list[Part]:
    """Sources may overlap."""
    found: dict[Path | str, Part] = {}
    for part in (part for source in sources for part in find_parts(source, FORMATS, print)):
        found.setdefault(part.path.resolve() if isinstance(part, File) else str(part), part)
    return list(found.values())


def _source_names(parts: Sequence[Part]) -> list[str]:
    """A file is cited by the shortest end of its path that no other file has."""
    paths = [
        Path(os.path.abspath(p.path)).parts if isinstance(p, File) else (str(p),) for p in parts
    ]
    ends = [[path[-size:] for size in range(1, len(path) + 1)] for path in paths]
    counts = Counter(end for own in ends for end in own)
    return ["/".join(min(own, key=counts.__getitem__)) for own in ends]


def _passages(parts: Sequence[Part], column: str | None) -> Iterator[Passage]:
    total, text_column = 0, passage_column(column, print)
    for part, name in zip(parts, _source_names(parts), strict=True):
        before = total
        try:
            for passage in read_passages(part, name, text_column):
                if (total := total + len(passage.text)) > MAX_CHARS:
                    raise GraftError(f"an index holds up to {MAX_CHARS:,} characters")
                yield passage
        except MissingColumnError as error:  # a folder of documents may hold other tables too
            if total > before or len(parts) == 1:
                raise
            print(f"left out {error}")
        else:
            if total == before:
                print(f"{part} has no text")


def _vectors(texts: list[str], model: str, earlier: Index | None) -> Vectors:
    """Passages that have not changed keep theirs."""
    known = {}
    if earlier and earlier.embedding_model == model and earlier.vectors is not None:
        known = dict(zip(earlier.table["text"].to_pylist(), earlier.vectors, strict=True))
    if new := [text for text in texts if text not in known]:
        known.update(zip(new, embed(model, new), strict=True))
    return np.stack([known[text] for text in texts])


def build_index(
    sources: Sequence[str], out: Path, embedding_model: str | None, column: str | None = None
) -> Index:
    """Make `out` the index of `sources` as they are now."""
    out, description = out.resolve(), out / DESCRIPTION_FILE
    _check_is_index(out)
    parts = _distinct_parts(sources)
    files = [part for part in parts if isinstance(part, File)]
    check_outside(files, out)
    signatures = [file.signature() for file in files]
    state = digest([READER_VERSION, embedding_model, signatures, sources, column])
    with locked(out):
        earlier = None
        try:
            if description.exists():
                earlier = open_index(out)
        except DamagedFileError as error:
            print(f"starting afresh: {error}")
        if earlier and read_versioned(description, FORMAT_VERSION).get("state") == state:
            return earlier
        index = Index.of(list(dict.fromkeys(_passages(parts, column))))
        if embedding_model:
            vectors = _vectors(index.table["text"].to_pylist(), embedding_model, earlier)
            index = replace(index, embedding_model=embedding_model, vectors=vectors)
        with atomic(out) as scratch:
            _write(index, scratch, state)
            _check_is_index(out)  # again, as building can take hours
    return index


def _check_is_index(out: Path) -> None:
    """The folder is replaced whole, so it must hold an index's files and no others."""
    if not out.exists():
        return
    names = {path.name for path in out.iterdir()} - {LOCK_FILE} if out.is_dir() else {out.name}
    description = {}
    with suppress(DamagedFileError, OSError):
        description = read_versioned(out / DESCRIPTION_FILE, FORMAT_VERSION)
    # An index with a damaged description is still known by its other files.
    if names and "state" not in description and not names >= {DESCRIPTION_FILE, PASSAGES_FILE}:
        raise GraftError(f"{out} holds something other than an index: choose another folder")
    ours = BM25_FILES | {DESCRIPTION_FILE, PASSAGES_FILE}
    if description.get("embedding_model"):
        ours.add(VECTORS_FILE)
    if strays := names - ours:
        raise GraftError(f"{out} holds {min(strays)}, which is not the index's: move it away")


def _write(index: Index, folder: Path, state: str) -> None:
    index.bm25.save(folder, show_progress=False)
    with pyarrow.ipc.new_file(str(folder / PASSAGES_FILE), index.table.schema) as file:
        file.write_table(index.table)
    if index.vectors is not None:
        np.save(folder / VECTORS_FILE, index.vectors)
    content = {"state": state, "embedding_model": index.embedding_model}
    write_versioned(folder / DESCRIPTION_FILE, FORMAT_VERSION, content)


def open_index(folder: Path) -> Index:
    if not (folder / DESCRIPTION_FILE).exists():
        raise GraftError(f"{folder} holds no index: make one with graft index")
    model = read_versioned(folder / DESCRIPTION_FILE, FORMAT_VERSION).get("embedding_model")
    try:
        table = pyarrow.ipc.open_file(pyarrow.memory_map(str(folder / PASSAGES_FILE))).read_all()
        bm25 = bm25s.BM25.load(folder, allow_pickle=False, show_progress=False)
        return Index(table, bm25, model, np.load(folder / VECTORS_FILE) if model else None)
    except (OSError, ValueError, EOFError, KeyError) as error:
        raise DamagedFileError(f"the index in {folder} is damaged: {error}") from None
