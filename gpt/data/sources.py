"""Turning what a user names (a file, folder, glob, URL or hub data set) into parts to read."""

import bz2
import glob
import gzip
import io
import lzma
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from gpt.errors import GraftError
from gpt.files import LOCK_FILE, atomic, cache_dir, digest, locked

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
UNPACKING_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError)
RECORD_FORMATS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
TEXT_FORMATS = {".txt", ".text", ".md", ".rst"}
HUB_NAME = re.compile(r"hf:(?P<id>[\w.-]+/[\w.-]+)(/(?P<config>[^@]+))?(@(?P<split>\w+))?")


@dataclass(frozen=True)
class File:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def format(self) -> str:
        """The suffix, under any compression."""
        compressed = self.path.suffix.lower() in COMPRESSIONS
        return (self.path.with_suffix("") if compressed else self.path).suffix.lower()

    def open_text(self) -> IO[str]:
        unpacked = COMPRESSIONS.get(self.path.suffix.lower(), open)(self.path, "rb")
        return io.TextIOWrapper(unpacked, encoding="utf-8-sig")

    def signature(self) -> Any:
        """Changes when the file does."""
        status = self.path.stat()
        return [str(self.path.resolve()), status.st_size, status.st_mtime_ns]


@dataclass(frozen=True)
class HubShard:
    """One file's worth of a streamed data set."""

    name: str
    index: int
    dataset: Any

    def __str__(self) -> str:
        return f"{self.name} shard {self.index}"

    def rows(self) -> Iterator[dict[str, Any]]:
        try:
            yield from self.dataset.shard(self.dataset.num_shards, self.index)
        except Exception as error:  # datasets passes on whatever its readers raise
            raise GraftError(f"streaming {self} failed: {error!r}") from error


Part = File | HubShard


def find_parts(source: str, formats: set[str] = RECORD_FORMATS | TEXT_FORMATS) -> list[Part]:
    """`formats` are the files to take from a folder."""
    if source.startswith("hf:"):
        return _hub_shards(source)
    if source.startswith(("http://", "https://")):
        return [File(_download(source))]
    return [File(path) for path in find_files(source, formats)]


def signature(source: str) -> Any:
    """Changes when local files do. Remote data counts as fixed, so resuming needs no network."""
    if is_remote(source):
        return source
    return [part.signature() for part in find_parts(source) if isinstance(part, File)]


def is_remote(source: str) -> bool:
    return source.startswith(("hf:", "http://", "https://"))


def find_files(source: str, formats: set[str]) -> list[Path]:
    """The file, the matches of the glob, or the folder's files in one of `formats`."""
    path = Path(source).expanduser()
    if path.is_dir():
        visible = glob.glob("**", root_dir=path, recursive=True)  # leaves out hidden ones
        found = [
            path / name
            for name in map(Path, visible)
            if File(name).format in formats
            # Shards and runs may be kept inside the folder of the text that they come from.
            and not any((path / parent / LOCK_FILE).exists() for parent in name.parents[:-1])
        ]
        problem = f"{source} holds no {', '.join(sorted(formats))} files; name others with a glob"
    else:
        found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
        problem = f"{source}: no such file or folder"
        if HUB_NAME.fullmatch(f"hf:{source}") and not path.suffix and not path.parent.exists():
            problem += f" (for a hub data set, write hf:{source})"
    files = sorted(file for file in found if file.is_file())
    if not files:
        raise GraftError(problem)
    return files


def _download(url: str) -> Path:
    folder = cache_dir() / "downloads" / digest(url)
    target = folder / (Path(urlsplit(url).path).name or "download")
    with locked(folder, wait=True):
        if target.exists():
            return target
        try:
            with atomic(target) as scratch, urlopen(url, timeout=60) as reply:
                with scratch.open("wb") as file:
                    shutil.copyfileobj(reply, file)
                if reply.length:
                    raise HTTPException(f"the last {reply.length} bytes never came")
        except (OSError, HTTPException, ValueError) as error:
            raise GraftError(f"could not download {without_secrets(url)}: {error}") from None
    return target


def without_secrets(source: str) -> str:
    """`source` as it may be shown or stored: signed links carry a key in their query."""
    if not source.startswith(("http://", "https://")):
        return source
    url = urlsplit(source)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def public_name(source: str) -> str:
    """`source` as a file that may be published names it: with no local folders in it."""
    path = Path(source).expanduser()
    is_local = not is_remote(source) and (path.exists() or path.is_absolute() or "*" in source)
    return path.resolve().name if is_local else without_secrets(source)


def _hub_shards(source: str) -> list[Part]:
    name = HUB_NAME.fullmatch(source)
    if name is None:
        raise GraftError(f"{source}: write a hub data set as hf:OWNER/NAME[/CONFIG][@SPLIT]")
    import datasets

    try:
        split = name["split"] or "train"
        dataset = datasets.load_dataset(name["id"], name["config"], split=split, streaming=True)
    except Exception as error:  # datasets passes on whatever the hub client raises
        raise GraftError(f"could not open {source}: {error}") from error
    return [HubShard(source, index, dataset) for index in range(dataset.num_shards)]
