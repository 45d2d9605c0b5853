"""Tokenizing a corpus into shards: on all cores, in constant memory, resumably."""

import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from gpt.data.documents import PIECE_CHARS, Piece, read_pieces
from gpt.data.shards import MANIFEST_FILE, Manifest, Shard, SourceEntry
from gpt.data.sources import Part, find_parts, signature, without_secrets
from gpt.errors import GraftError
from gpt.files import digest, holds_files, locked, sync
from gpt.tokenizer import DESCRIPTION_FILE, CharTokenizer, Tokenizer, Tokens, load_tokenizer

SHARD_TOKENS = 2**25
"""Progress is recorded after each shard, so this is also the most work that a crash undoes."""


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

    def recipe(self) -> str:
        tokenizer = self.tokenizer and self.tokenizer.fingerprint
        sources = [signature(source) for source in self.sources]
        return digest(vars(self) | {"sources": sources, "tokenizer": tokenizer})


@dataclass
class _Parcel:
    """Enough text to be worth a thread's time, and the place in the sources just after it."""

    parts_read: int
    pieces_read: int
    pieces: list[Piece] = field(default_factory=list)


def prepare(job: Preparation, folder: Path, *, wait: bool = False) -> None:
    """Write or finish the shards in `folder`; do nothing if they are there already."""
    recipe = job.recipe()
    with locked(folder, wait=wait):
        manifest = _open_manifest(job, recipe, folder)
        if all(entry.complete for entry in manifest.sources):
            return
        if not (folder / DESCRIPTION_FILE).exists():
            (job.tokenizer or _fit_characters(job)).save(folder)
        tokenizer = job.tokenizer or load_tokenizer(folder)
        for index, (sources, _) in enumerate(job.mix()):
            if not manifest.sources[index].complete:
                writer = _ShardWriter(folder, manifest, index)
                _tokenize(job, _parts_of(sources), tokenizer, writer)


def _open_manifest(job: Preparation, recipe: str, folder: Path) -> Manifest:
    if (folder / MANIFEST_FILE).exists():
        manifest = Manifest.read(folder)
        if manifest.recipe == recipe:
            return manifest
        if any(entry.tokens for entry in manifest.sources):
            raise GraftError(
                f"{folder} holds shards of other sources or settings: "
                "restore those, choose another folder, or delete this one"
            )
        # No shard was finished, so a mended source may simply follow a broken one.
        for path in (*folder.glob("[0-9][0-9]-*-[0-9]*.bin"), folder / DESCRIPTION_FILE):
            path.unlink(missing_ok=True)
    elif holds_files(folder):
        raise GraftError(f"{folder} is not empty: choose another folder")
    entries = [SourceEntry(list(map(without_secrets, names)), share) for names, share in job.mix()]
    manifest = Manifest(recipe, "", job.val_fraction, entries)
    manifest.write(folder)
    return manifest


def _parts_of(sources: Sequence[str]) -> list[Part]:
    return [part for source in sources for part in find_parts(source)]


def _fit_characters(job: Preparation) -> Tokenizer:
    def texts(sources: list[str]) -> Iterator[str]:
        characters = documents = 0
        for parcel in _parcels(_parts_of(sources), job.column):
            for piece in parcel.pieces:
                yield piece.text
                characters, documents = characters + len(piece.text), documents + piece.ends
                if characters >= (job.max_tokens or np.inf) or documents == job.max_documents:
                    return

    return CharTokenizer.fit(text for sources, _ in job.mix() for text in texts(sources))


def _parcels(
    parts: list[Part], column: str | None, parts_read: int = 0, pieces_read: int = 0
) -> Iterator[_Parcel]:
    for index in range(parts_read, len(parts)):
        skipped = pieces_read if index == parts_read else 0
        parcel, characters = _Parcel(index, skipped), 0
        for piece in islice(read_pieces(parts[index], column), skipped, None):
            parcel.pieces.append(piece)
            parcel.pieces_read += 1
            characters += len(piece.text)
            if characters >= PIECE_CHARS:
                yield parcel
                parcel, characters = _Parcel(index, parcel.pieces_read), 0
        yield parcel


def _encode_ahead(
    parcels: Iterator[_Parcel], encode: Callable[[str], Tokens]
) -> Iterator[tuple[_Parcel, list[Tokens]]]:
    """Encode on every core, in order, never reading more than a few parcels ahead."""

    def work(parcel: _Parcel) -> tuple[_Parcel, list[Tokens]]:
        return parcel, [encode(piece.text) for piece in parcel.pieces]

    cores = os.cpu_count() or 1
    pending: deque[Future[tuple[_Parcel, list[Tokens]]]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for parcel in parcels:
            pending.append(pool.submit(work, parcel))
            if len(pending) > 4 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _ShardWriter:
    """Appends to one training and one validation file, which count once the manifest has them."""

    def __init__(self, folder: Path, manifest: Manifest, index: int) -> None:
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
    job: Preparation, parts: list[Part], tokenizer: Tokenizer, writer: _ShardWriter
) -> None:
    entry = writer.entry
    writer.manifest.dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    max_tokens, max_documents = (
        max(1, round(cap * entry.weight)) if cap else 2**62
        for cap in (job.max_tokens, job.max_documents)
    )
    start, end = (np.array(ids, np.uint32) for ids in (tokenizer.start_ids, [tokenizer.end_id]))
    written = entry.tokens
    parcels = _parcels(parts, job.column, entry.parts_read, entry.pieces_read)
    console = Console(stderr=True)
    columns = ("tokenizing", BarColumn(), "{task.fields[tokens]:,} tokens", TimeElapsedColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1, tokens=written)
        for parcel, encoded in _encode_ahead(parcels, tokenizer.encode_array):
            arrays: dict[str, list[Tokens]] = {"train": [], "val": []}
            for piece, text in zip(parcel.pieces, encoded, strict=True):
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
            entry.parts_read, entry.pieces_read = parcel.parts_read, parcel.pieces_read
            if entry.complete:
                break
            if writer.uncommitted >= SHARD_TOKENS:
                writer.commit()
            done = max(written / max_tokens, parcel.parts_read / len(parts))
            bar.update(task, completed=done, tokens=written)
        bar.update(task, completed=1, tokens=written)
    if not written:
        raise GraftError(f"there is no text in {', '.join(entry.names)}")
    entry.complete = True
    writer.commit()
