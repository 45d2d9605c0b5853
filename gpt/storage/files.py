"""Writing files so that a crash leaves the old ones whole, and reading versioned ones back."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from gpt.errors import GraftError

LOCK_FILE = ".graft-lock"
T = TypeVar("T")


def cache_dir() -> Path:
    """Where downloads and token shards that nobody named a folder for are kept."""
    return Path(os.environ.get("GRAFT_CACHE") or Path.home() / ".cache" / "graft")


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of files, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def scratch_path(target: Path, purpose: str) -> Path:
    """Names that begin `.graft-` are Graft's own, so what a kill left there can be removed."""
    return target.with_name(f".graft-{target.name}.{purpose}")


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder that becomes `target` only once it is complete."""
    scratch, replaced = scratch_path(target, "partial"), scratch_path(target, "replaced")
    _remove(scratch)
    try:
        yield scratch
        for path in (*scratch.glob("*"), scratch):
            sync(path)
        if target.is_dir() and scratch.is_dir():  # a rename cannot overwrite a folder
            _remove(replaced)
            target.rename(replaced)
        scratch.replace(target)
        sync(target.parent)
        _remove(replaced)
    finally:
        _remove(scratch)


@contextmanager
def provisional_folder(folder: Path) -> Iterator[None]:
    """Make `folder` and its parents. If the block fails, the new ones that are empty go again."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for path in missing:
            with suppress(OSError):
                path.rmdir()
        raise


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


class DamagedFileError(GraftError):
    """A file that Graft wrote no longer holds what was written."""


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read what `write_versioned` wrote, refusing formats newer than `version`."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        found = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedFileError(f"{path} is damaged, or was not written by Graft") from None
    if found > version:
        raise GraftError(
            f"{path} has format version {found} and this Graft reads up to {version}: upgrade Graft"
        )
    return content


def read_record(path: Path, version: int, kind: type[T]) -> T:
    """A versioned file as the dataclass that it was written from."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(read_versioned(path, version))
    except ValidationError:
        raise DamagedFileError(f"{path} is damaged, or was not written by Graft") from None


def _acquire(lock: IO[str], folder: Path, wait: bool) -> bool:
    """False if the last holder removed the file meanwhile, so that it now keeps nobody out."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        return os.path.samestat(os.fstat(lock.fileno()), (folder / LOCK_FILE).stat())
    except BlockingIOError:
        raise GraftError(f"{folder} is in use by another Graft process") from None
    except FileNotFoundError:
        return False


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold `folder` for this process. The kernel releases it however the process ends.

    A block that fails without adding anything leaves no lock file or new folder behind.
    """
    path = folder / LOCK_FILE
    while True:
        existed = path.exists()
        with provisional_folder(folder), path.open("a") as lock:
            if not _acquire(lock, folder, wait):
                continue
            before = set(folder.iterdir())
            try:
                yield
            except BaseException:
                with suppress(OSError):
                    if not existed and set(folder.iterdir()) <= before:
                        path.unlink()
                raise
            return


def holds_files(folder: Path) -> bool:
    """Whether `folder` has anything in it besides locks and scratch files."""
    return any(not path.name.startswith(".") for path in folder.iterdir())
