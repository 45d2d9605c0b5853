"""Token files on disk: Graft's shards with their manifest, and llm.c's and nanoGPT's."""

import pickletools
import zlib
from bisect import bisect_right
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpt.data.sources.parts import find_files, is_remote
from gpt.errors import GraftError
from gpt.notes import Notify, note
from gpt.storage.files import digest, read_record, write_versioned
from gpt.tokenizer import DESCRIPTION_FILE, CharTokenizer, Tokenizer, load_tokenizer

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
LLMC_MAGIC, LLMC_LLAMA_MAGIC, LLMC_HEADER_BYTES = 20240520, 20240801, 1024

Ids = NDArray[np.unsignedinteger[Any]]


class TokenStream:
    """Several arrays of tokens that read as one."""

    def __init__(self, arrays: list[Ids]) -> None:
        self.arrays = [np.asarray(array) for array in arrays if len(array)]
        self.starts = [0, *accumulate(map(len, self.arrays))]

    def __len__(self) -> int:
        return self.starts[-1]

    def between(self, start: int, stop: int) -> list[Ids]:
        first = bisect_right(self.starts, start) - 1
        last = min(bisect_right(self.starts, stop - 1), len(self.arrays))
        return [
            self.arrays[i][max(0, start - self.starts[i]) : stop - self.starts[i]]
            for i in range(first, last)
        ]

    def head(self, tokens: int | None, documents: int | None, end_id: int) -> "TokenStream":
        """The start of the stream, up to so many tokens or documents."""
        stop = min(tokens or len(self), len(self))
        for start in range(0, stop if documents else 0, 2**20):
            ends = np.flatnonzero(self.read(start, min(2**20, stop - start)) == end_id)
            if documents and len(ends) >= documents:
                return TokenStream(self.between(0, start + int(ends[documents - 1]) + 1))
            documents = documents and documents - len(ends)
        return TokenStream(self.between(0, stop))

    def read(self, start: int, count: int) -> Ids:
        """`count` tokens, going on from the first after the last. Usually a view, not a read."""
        parts = self.between(start, start + count)
        if start + count > len(self):
            parts += self.between(0, start + count - len(self))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True)
class Split:
    """One source of a mix."""

    train: TokenStream
    val: TokenStream
    weight: float


@dataclass(frozen=True)
class Corpus:
    splits: list[Split]
    tokenizer: Tokenizer
    fingerprint: str
    """Depends on the tokens, not on where or when they were written."""

    @property
    def train_tokens(self) -> int:
        return sum(len(split.train) for split in self.splits)


@dataclass
class Shard:
    file: str
    tokens: int = 0
    crc32: int = 0


@dataclass
class SourceEntry:
    """One source of a mix in the manifest, and how far its preparation has come."""

    names: list[str]
    weight: float
    train: list[Shard] = field(default_factory=list)
    val: list[Shard] = field(default_factory=list)
    documents: int = 0
    parts_read: int = 0
    pieces_read: int = 0
    complete: bool = False

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.train + self.val)


@dataclass
class ShardManifest:
    recipe: str
    """A digest of the sources and settings, to tell a resumed preparation from another."""
    dtype: str
    val_fraction: float
    sources: list[SourceEntry]
    reader_version: int = 1
    """That of the readers which gave the text."""

    def write(self, folder: Path) -> None:
        write_versioned(folder / MANIFEST_FILE, FORMAT_VERSION, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_record(folder / MANIFEST_FILE, FORMAT_VERSION, cls)

    @property
    def is_complete(self) -> bool:
        return all(source.complete for source in self.sources)


def is_prepared(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists() and (folder / DESCRIPTION_FILE).exists()


def _map(path: Path, dtype: str, tokens: int, offset: int = 0) -> Ids:
    size = offset + tokens * np.dtype(dtype).itemsize
    if path.stat().st_size != size:
        raise GraftError(f"{path} is damaged: it has {path.stat().st_size:,} bytes, not {size:,}")
    return np.memmap(path, dtype, "r", offset) if tokens else np.empty(0, dtype)


def _hold_out_tail(arrays: list[Ids], count: int, end_id: int) -> tuple[list[Ids], list[Ids]]:
    """Cut off about the last `count` tokens: where a document ends, if one ends nearby."""
    stream = TokenStream(arrays)
    cut = len(stream) - count
    if reach := min(count // 2, cut // 2, 2**20):
        ends = np.flatnonzero(stream.read(cut - reach, 2 * reach) == end_id) + 1 - reach
        cut += int(min(ends, key=abs, default=0))
    return stream.between(0, cut), stream.between(cut, len(stream))


def open_shards(folder: Path) -> Corpus:
    manifest, tokenizer = ShardManifest.read(folder), load_tokenizer(folder)
    if not manifest.is_complete:
        raise GraftError(f"{folder} is only partly prepared: run the same `graft prepare` again")
    splits = []
    for source in manifest.sources:
        train, val = (
            [_map(folder / shard.file, manifest.dtype, shard.tokens) for shard in shards]
            for shards in (source.train, source.val)
        )
        wanted, held = round(source.tokens * manifest.val_fraction), sum(map(len, val))
        if held > max(source.tokens / 2, 2 * wanted):  # the draw fell on most of a few documents
            train, val, held = train + val, [], 0
        if held < wanted / 2:  # few documents, or long ones
            train, tail = _hold_out_tail(train, wanted - held, tokenizer.end_id)
            val += tail
        splits.append(Split(TokenStream(train), TokenStream(val), source.weight))
    content = [[s.weight, [shard.crc32 for shard in s.train + s.val]] for s in manifest.sources]
    return Corpus(splits, tokenizer, digest([content, manifest.val_fraction]))


def find_bin_files(source: str, notify: Notify = note) -> list[Path]:
    """The llm.c or nanoGPT files that `source` names, if that is what it names."""
    path = Path(source).expanduser()
    if is_remote(source) or is_prepared(path):
        return []
    if source.endswith(".bin") or (path.is_dir() and any(path.glob("*train*.bin"))):
        found = find_files(source, {".bin", ".pkl"}, notify)  # meta.pkl is read with them
        return [file for file in found if file.suffix != ".pkl"]
    return []


def _map_bin(path: Path) -> Ids:
    magic, _, count = np.resize(np.fromfile(path, "<i4", 3), 3).tolist()
    if magic == LLMC_LLAMA_MAGIC:
        raise GraftError(f"{path} holds Llama 3 tokens; only llm.c's GPT-2 files can be read")
    if magic == LLMC_MAGIC:
        return _map(path, "<u2", count, LLMC_HEADER_BYTES)
    return _map(path, "<u2", path.stat().st_size // 2)


def _bin_tokenizer(folder: Path) -> Tokenizer:
    if is_prepared(folder):
        raise GraftError(f"{folder} holds Graft's shards: name the folder, not files in it")
    if not (meta := folder / "meta.pkl").exists():
        return load_tokenizer("gpt2")
    # nanoGPT numbers its characters in sorted order. Listing the opcodes runs none of them.
    try:
        values = {value for _, value, _ in pickletools.genops(meta.read_bytes())}
    except ValueError as error:
        raise GraftError(f"{meta} is damaged: {error}") from None
    return CharTokenizer.of(value for value in values if isinstance(value, str) and len(value) == 1)


def open_bin_files(files: list[Path], val_fraction: float) -> Corpus:
    """Files with `val` as a word of their name validate; without any, the tail does."""
    tokenizer = _bin_tokenizer(files[0].parent)
    train: list[Ids] = []
    val: list[Ids] = []
    samples = []
    for path in files:
        tokens = _map_bin(path)
        sample = np.concatenate([tokens[: 2**16], tokens[-(2**16) :]])
        if sample.max(initial=0) >= tokenizer.vocab_size:
            raise GraftError(f"{path} was not made with the {tokenizer.kind} tokenizer")
        (val if "val" in path.stem.replace("-", "_").split("_") else train).append(tokens)
        samples.append([len(tokens), zlib.crc32(sample.tobytes())])
    if not val:
        wanted = round(sum(map(len, train)) * val_fraction)
        train, val = _hold_out_tail(train, wanted, tokenizer.end_id)
    split = Split(TokenStream(train), TokenStream(val), 1.0)
    return Corpus([split], tokenizer, digest([samples, len(split.val)]))
