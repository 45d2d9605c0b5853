"""Turning what a user names (a file, folder, glob, URL or hub data set) into parts to read."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from gpt.data.sources.folders import files_matching, files_under
from gpt.data.sources.streams import HubShard, hub_shards
from gpt.errors import GraftError
from gpt.notes import Notify, listed, note
from gpt.storage.files import atomic, cache_dir, digest, locked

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
RECORD_FORMATS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx"}
MARKUP_FORMATS = {".html", ".htm", ".docx"}
TEXT_FORMATS = {".txt", ".text", ".md", ".rst"}
CORPUS_FORMATS = RECORD_FORMATS | MARKUP_FORMATS | TEXT_FORMATS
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


Part = File | HubShard


def find_parts(
    source: str, formats: set[str] = CORPUS_FORMATS, notify: Notify = note
) -> list[Part]:
    """`formats` are the files to take from a folder; `notify` is told how many others there are."""
    if source.startswith("hf:"):
        if not (name := HUB_NAME.fullmatch(source)):
            raise GraftError(f"{source}: write a hub data set as hf:OWNER/NAME[/CONFIG][@SPLIT]")
        return [*hub_shards(source, name["id"], name["config"], name["split"] or "train")]
    if source.startswith(("http://", "https://")):
        return [File(_download(source))]
    return [File(path) for path in find_files(source, formats, notify)]


def is_remote(source: str) -> bool:
    return source.startswith(("hf:", "http://", "https://"))


def find_files(source: str, formats: set[str], notify: Notify = note) -> list[Path]:
    """The file, the matches of the glob, or the folder's files in one of `formats`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder_files(path, formats, notify)
    if files := [path] if path.is_file() else files_matching(path):
        return files
    problem = f"{source}: no such file or folder"
    if HUB_NAME.fullmatch(f"hf:{source}") and not path.suffix and not path.parent.exists():
        problem += f" (for a hub data set, write hf:{source})"
    raise GraftError(problem)


def _folder_files(folder: Path, formats: set[str], notify: Notify) -> list[Path]:
    files, skipped = [], Counter[str]()
    for path in files_under(folder, skipped):
        if (kind := File(path).format) in formats:
            files.append(path)
        else:
            skipped[kind or "with no suffix"] += 1
    counts = listed([f"{count:,} {kind}" for kind, count in skipped.most_common()])
    summary = f"; skipped: {counts} (a quoted glob names files of any type)" if skipped else ""
    if not files:
        raise GraftError(f"{folder} holds no {', '.join(sorted(formats))} files{summary}")
    if skipped:
        notify(f"{folder}: {len(files):,} to read{summary}")
    return files


def check_outside(files: Iterable[File], out: Path) -> None:
    """Writing in a folder must put no input at risk."""
    folder = out.resolve()
    for file in files:
        if file.path.resolve().is_relative_to(folder):
            raise GraftError(f"{out} holds the input {file}: choose another folder")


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
