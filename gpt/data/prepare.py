"""Tokenizing a corpus into shards: on all cores, in constant memory, resumably."""

import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from gpt.data.formats.documents import (
    PIECE_CHARS,
    READER_VERSION,
    Piece,
    is_plain_text,
    read_pieces,
)
from gpt.data.formats.text_column import TextColumn
from gpt.data.shards import MANIFEST_FILE, Shard, ShardManifest, SourceEntry
from gpt.data.sources.parts import File, Part, check_outside, find_parts, is_remote, without_secrets
from gpt.errors import GraftError
from gpt.notes import ignore, note
from gpt.storage.files import digest, holds_files, locked, sync
from gpt.tokenizer import (
    DEFINITION_FILE,
    DESCRIPTION_FILE,
    CharTokenizer,
    Tokenizer,
    Tokens,
    load_tokenizer,
)

SHARD_TOKENS = 2**25
"""Progress is recorded after each shard, so this is also the most work that a crash undoes."""
SHARD_NAME = re.compile(r"\d{2,}-(train|val)-\d{5,}\.bin")


@dataclass(frozen=True)
class Preparation:
    sources: Sequence[str]
    tokenizer: Tokenizer | None
    """None builds a character tokenizer from the sources."""
    weights: Sequence[float] | None = None
    val_fraction: float = 0.01
    column: str | None = None
    max_tokens: int | None = None
    max_documents: int | None = None

    def __post_init__(self) -> None:
        if self.weights and (len(self.weights) != len(self.sources) or not min(self.weights) > 0):
            raise GraftError(f"give one positive weight for each of {len(self.sources)} sources")
        if not 0 < self.val_fraction <= 0.5:
            raise GraftError("the validation fraction must be above 0 and at most 0.5")

    def mix(self) -> list[tuple[list[str], float]]:
        """Sources with their share of the whole. Without weights they are read as one."""
        if not self.weights:
            return [(list(self.sources), 1.0)]
        shares = (weight / sum(self.weights) for weight in self.weights)
        return [([source], share) for source, share in zip(self.sources, shares, strict=True)]

    @cached_property
    def local_parts(self) -> dict[str, list[Part]]:
        return {source: find_parts(source) for source in self.sources if not is_remote(source)}

    def parts_of(self, sources: Sequence[str]) -> list[Part]:
        return [part for name in sources for part in self.local_parts.get(name) or find_parts(name)]

    def files_of(self, source: str) -> list[File]:
        return [part for part in self.local_parts.get(source, []) if isinstance(part, File)]

    def recipe(self) -> str:
        """Changes when local files do. Remote data counts as fixed, so that it needs no network."""
        settings = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        tokenizer = self.tokenizer and self.tokenizer.fingerprint
        sources = [
            source if is_remote(source) else [file.signature() for file in self.files_of(source)]
            for source in self.sources
        ]
        return digest(settings | {"sources": sources, "tokenizer": tokenizer})

    def reader_version(self) -> int:
        """Plain text has always been read the same way."""
        is_plain = not any(map(is_remote, self.sources)) and all(
            map(is_plain_text, self.parts_of(self.sources))
        )
        return 1 if is_plain else READER_VERSION


@dataclass
class _Chunk:
    """Enough text to be worth a thread's time, and the place in the sources just after it."""

    parts_read: int
    pieces_read: int
    pieces: list[Piece] = field(default_factory=list)


def prepare(job: Preparation, folder: Path, *, wait: bool = False) -> None:
    """Write or finish the shards in `folder`; do nothing if they are there already."""
    recipe = job.recipe()
    with locked(folder, wait=wait):
        manifest = _earlier_manifest(job, recipe, folder)
        if manifest and manifest.is_complete:
            return
        # All are opened now: a wrong name should not come to light after hours.
        mix = [job.parts_of(sources) for sources, _ in job.mix()]
        before = set(folder.iterdir())
        manifest = manifest or _start(job, recipe, folder)
        try:
            if not (folder / DESCRIPTION_FILE).exists():
                _save_tokenizer(job.tokenizer or _fit_characters(job, mix), folder)
            tokenizer = job.tokenizer or load_tokenizer(folder)
            column = TextColumn(job.column)
            for index, parts in enumerate(mix):
                if not manifest.sources[index].complete:
                    _tokenize(job, parts, column, tokenizer, _ShardWriter(folder, manifest, index))
        except GraftError:
            if not any(entry.tokens for entry in manifest.sources):  # nothing to resume from
                ours = (MANIFEST_FILE, DEFINITION_FILE, DESCRIPTION_FILE)
                for path in set(folder.iterdir()) - before:
                    if path.name in ours or SHARD_NAME.fullmatch(path.name):
                        path.unlink()
            raise


def _earlier_manifest(job: Preparation, recipe: str, folder: Path) -> ShardManifest | None:
    """The one to go on with, or None if the folder is free for a new start."""
    manifest = ShardManifest.read(folder) if (folder / MANIFEST_FILE).exists() else None
    if manifest is None and holds_files(folder):
        raise GraftError(f"{folder} is not empty: choose another folder")
    check_outside((file for source in job.sources for file in job.files_of(source)), folder)
    # If no shard was finished, a mended source may simply follow a broken one.
    if manifest is None or not any(entry.tokens for entry in manifest.sources):
        return None
    is_stale = manifest.reader_version != job.reader_version()
    if manifest.recipe != recipe:
        raise GraftError(
            f"{folder} holds shards of other sources or settings"
            + ", or of a release that read other files of a folder" * is_stale
            + ": restore those, choose another folder, or delete this one"
        )
    if not is_stale:
        return manifest
    changed = "by another release of Graft, which may have read the sources differently"
    if manifest.is_complete:  # a run may be training on them
        note(f"{folder} was made {changed}, and is kept: to read them anew, choose another folder")
        return manifest
    note(f"{folder} was begun {changed}, so it starts again")
    return None


def _start(job: Preparation, recipe: str, folder: Path) -> ShardManifest:
    entries = [SourceEntry(list(map(without_secrets, names)), share) for names, share in job.mix()]
    manifest = ShardManifest(recipe, "", job.val_fraction, entries, job.reader_version())
    manifest.write(folder)
    unfinished = [path for path in folder.iterdir() if SHARD_NAME.fullmatch(path.name)]
    if (folder / DESCRIPTION_FILE).exists():
        unfinished += [folder / DEFINITION_FILE, folder / DESCRIPTION_FILE]
    for path in unfinished:
        path.unlink(missing_ok=True)
    return manifest


def _save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    path = folder / DEFINITION_FILE
    # A crash may have left the start of this very one.
    if path.exists() and not tokenizer.definition.encode().startswith(path.read_bytes()):
        raise GraftError(f"{path} is not these shards' tokenizer: move it away")
    tokenizer.save(folder)


def _fit_characters(job: Preparation, mix: list[list[Part]]) -> Tokenizer:
    max_characters, max_documents = job.max_tokens or np.inf, job.max_documents or np.inf

    def texts(parts: list[Part]) -> Iterator[str]:
        characters = documents = 0
        for chunk in _chunks(parts, TextColumn(job.column, ignore)):
            for piece in chunk.pieces:  # all of them, as a chunk is encoded whole
                yield piece.text
                characters, documents = characters + len(piece.text), documents + piece.ends
            if characters >= max_characters or documents >= max_documents:
                return

    return CharTokenizer.fit(text for parts in mix for text in texts(parts))


def _chunks(
    parts: list[Part], column: TextColumn, parts_read: int = 0, pieces_read: int = 0
) -> Iterator[_Chunk]:
    for index in range(parts_read, len(parts)):
        skipped = pieces_read if index == parts_read else 0
        chunk, characters = _Chunk(index, skipped), 0
        for piece in islice(read_pieces(parts[index], column), skipped, None):
            chunk.pieces.append(piece)
            chunk.pieces_read += 1
            characters += len(piece.text)
            if characters >= PIECE_CHARS:
                yield chunk
                chunk, characters = _Chunk(index, chunk.pieces_read), 0
        yield chunk


def _encode_ahead(
    chunks: Iterator[_Chunk], encode: Callable[[str], Tokens]
) -> Iterator[tuple[_Chunk, list[Tokens]]]:
    """Encode on every core, in order, never reading more than a few chunks ahead."""

    def work(chunk: _Chunk) -> tuple[_Chunk, list[Tokens]]:
        return chunk, [encode(piece.text) for piece in chunk.pieces]

    cores = os.cpu_count() or 1
    pending: deque[Future[tuple[_Chunk, list[Tokens]]]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for chunk in chunks:
            pending.append(pool.submit(work, chunk))
            if len(pending) > 4 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _ShardWriter:
    """Appends to one training and one validation file, which count once the manifest has them."""

    def __init__(self, folder: Path, manifest: ShardManifest, index: int) -> None:
        self.folder, self.manifest, self.index = folder, manifest, index
        self.entry = manifest.sources[index]
        self.open: dict[str, Shard] = {}

    @property
    def uncommitted(self) -> int:
        return sum(shard.tokens for shard in self.open.values())

    def append(self, split: str, arrays: list[Tokens]) -> None:
        if not arrays:
            return
        name = f"{self.index:02d}-{split}-{len(getattr(self.entry, split)):05d}.bin"
        shard = self.open.setdefault(split, Shard(name))
        tokens = np.concatenate(arrays).astype(self.manifest.dtype)
        with (self.folder / name).open("ab" if shard.tokens else "wb") as file:
            file.write(tokens.data)
        shard.tokens += len(tokens)
        shard.crc32 = zlib.crc32(tokens.data, shard.crc32)

    def commit(self) -> None:
        for split, shard in self.open.items():
            sync(self.folder / shard.file)
            getattr(self.entry, split).append(shard)
        self.open = {}
        self.manifest.write(self.folder)


def _is_held_out(piece: Piece, fraction: float) -> bool:
    # Drawn from the text, so that copies of a document all land on the same side.
    return piece.starts and piece.ends and zlib.crc32(piece.text.encode()) < fraction * 2**32


def _tokenize(
    job: Preparation,
    parts: list[Part],
    column: TextColumn,
    tokenizer: Tokenizer,
    writer: _ShardWriter,
) -> None:
    entry = writer.entry
    writer.manifest.dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    max_tokens, max_documents = (
        max(1, round(cap * entry.weight)) if cap else 2**62
        for cap in (job.max_tokens, job.max_documents)
    )
    start, end = (np.array(ids, np.uint32) for ids in (tokenizer.start_ids, [tokenizer.end_id]))
    written = entry.tokens
    chunks = _chunks(parts, column, entry.parts_read, entry.pieces_read)
    console = Console(stderr=True)
    columns = ("tokenizing", BarColumn(), "{task.fields[tokens]:,} tokens", TimeElapsedColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1, tokens=written)
        for chunk, encoded in _encode_ahead(chunks, tokenizer.encode_array):
            arrays: dict[str, list[Tokens]] = {"train": [], "val": []}
            for piece, text in zip(chunk.pieces, encoded, strict=True):
                tokens = np.concatenate([start] * piece.starts + [text] + [end] * piece.ends)
                split = "val" if _is_held_out(piece, job.val_fraction) else "train"
                arrays[split].append(tokens[: max_tokens - written])
                written += len(arrays[split][-1])
                entry.documents += piece.ends
                if written == max_tokens or entry.documents == max_documents:
                    entry.complete = True
                    break
            for split, new in arrays.items():
                writer.append(split, new)
            entry.parts_read, entry.pieces_read = chunk.parts_read, chunk.pieces_read
            if entry.complete:
                break
            if writer.uncommitted >= SHARD_TOKENS:
                writer.commit()
            done = max(written / max_tokens, chunk.parts_read / len(parts))
            bar.update(task, completed=done, tokens=written)
        bar.update(task, completed=1, tokens=written)
    if not written:
        raise GraftError(f"there is no text in {', '.join(entry.names)}")
    entry.complete = True
    writer.commit()
