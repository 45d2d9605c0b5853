"""`graft index`: an index as a folder, built whole and swapped in at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import bm25s
import numpy as np
import pyarrow

from adapters.retrieval.index import Index, Vectors, embed
from adapters.retrieval.passages import FORMATS, Passage, read_passages
from gpt.data.records import MissingColumnError
from gpt.data.sources import File, Part, find_parts, public_name
from gpt.errors import GraftError
from gpt.files import (
    LOCK_FILE,
    DamagedFileError,
    atomic,
    digest,
    holds_files,
    locked,
    read_versioned,
    write_versioned,
)

FORMAT_VERSION = 1
DESCRIPTION_FILE = "graft-index.json"
PASSAGES_FILE, VECTORS_FILE = "passages.arrow", "vectors.npy"
MAX_CHARS = 2 * 10**9
"""An index is built in memory, which takes about ten times its text."""


def _passages(
    parts: Sequence[Part], column: str | None, notify: Callable[[str], None]
) -> Iterator[Passage]:
    total = 0
    for part in parts:
        before = total
        try:
            for passage in read_passages(part, public_name(str(part)), column):
                if (total := total + len(passage.text)) > MAX_CHARS:
                    raise GraftError(f"an index holds up to {MAX_CHARS:,} characters")
                yield passage
        except MissingColumnError as error:  # a folder of documents may hold other tables too
            if total > before or len(parts) == 1:
                raise
            notify(f"left out {error}")
        else:
            if total == before:
                notify(f"{part} has no text")


def _vectors(texts: list[str], model: str, earlier: Index | None) -> Vectors:
    """Passages that have not changed keep theirs."""
    known = {}
    if earlier and earlier.embedding_model == model and earlier.vectors is not None:
        known = dict(zip(earlier.table["text"].to_pylist(), earlier.vectors, strict=True))
    if new := [text for text in texts if text not in known]:
        known.update(zip(new, embed(model, new), strict=True))
    return np.stack([known[text] for text in texts])


def build_index(
    sources: Sequence[str],
    out: Path,
    embedding_model: str | None,
    notify: Callable[[str], None],
    column: str | None = None,
) -> Index:
    """Make `out` the index of `sources` as they are now."""
    out, description = out.resolve(), out / DESCRIPTION_FILE
    if out.is_file() or (out.exists() and holds_files(out) and not description.exists()):
        raise GraftError(f"{out} holds something other than an index: choose another folder")
    parts = [part for source in sources for part in find_parts(source, FORMATS)]
    state = digest(
        [embedding_model, [isinstance(p, File) and p.signature() for p in parts], sources, column]
    )
    with locked(out):
        earlier = None
        try:
            if description.exists():
                earlier = open_index(out)
        except DamagedFileError as error:
            notify(f"starting afresh: {error}")
        if earlier and read_versioned(description, FORMAT_VERSION)["state"] == state:
            return earlier
        index = Index.of(list(dict.fromkeys(_passages(parts, column, notify))))
        if embedding_model:
            vectors = _vectors(index.table["text"].to_pylist(), embedding_model, earlier)
            index = replace(index, embedding_model=embedding_model, vectors=vectors)
        with atomic(out) as scratch:
            _write(index, scratch, state)
            ours = {path.name for path in scratch.iterdir()} | {VECTORS_FILE}
            if strays := [path.name for path in out.iterdir() if path.name not in ours]:
                raise GraftError(f"{out} holds {strays[0]}, which is not the index's: move it away")
    return index


def _write(index: Index, folder: Path, state: str) -> None:
    index.bm25.save(folder, show_progress=False)
    with pyarrow.ipc.new_file(str(folder / PASSAGES_FILE), index.table.schema) as file:
        file.write_table(index.table)
    if index.vectors is not None:
        np.save(folder / VECTORS_FILE, index.vectors)
    (folder / LOCK_FILE).touch()  # which keeps an index inside its documents' folder unread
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
