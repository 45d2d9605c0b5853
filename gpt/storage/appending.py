"""An output that grows a piece at a time, and goes on exactly where a kill left it."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from gpt.errors import GraftError
from gpt.storage.files import provisional_folder, read_versioned, scratch_path, write_versioned

FORMAT_VERSION = 1


class GrowingFile:
    """Each piece goes into a journal first, so that half of one is told from the user's edit."""

    def __init__(self, path: Path, file: IO[bytes], made_from: dict[str, str]) -> None:
        self._file, self._made_from = file, made_from
        self._journal, self._checksum = scratch_path(path, "progress"), hashlib.sha256()
        self.progress: dict[str, int] = {}
        """As it was given with the last piece."""
        if file.seek(0, os.SEEK_END):
            self._recover(path)

    def _recover(self, path: Path) -> None:
        saved: dict[str, Any] = {"size": 0, "checksum": None, "piece": ""}
        if self._journal.exists():
            saved |= read_versioned(self._journal, FORMAT_VERSION)
        self._file.seek(0)
        while block := self._file.read(min(2**20, saved["size"] - self._file.tell())):
            self._checksum.update(block)
        piece = saved["piece"].encode()
        written = self._file.read(len(piece) + 1)
        if self._checksum.hexdigest() != saved["checksum"] or not piece.startswith(written):
            raise GraftError(
                f"{path} was not written by this command, or has been changed since: "
                "choose another --out"
            )
        if changed := [k for k, now in self._made_from.items() if saved["from"].get(k) != now]:
            raise GraftError(
                f"{path} was begun with another {', '.join(changed)}: "
                "restore that, delete the file to start again, or choose another --out"
            )
        self.progress = saved["progress"]
        self._checksum.update(written)
        self._write(piece[len(written) :])

    def append(self, piece: str, progress: dict[str, int]) -> None:
        before = {"size": self._file.tell(), "checksum": self._checksum.hexdigest()}
        entry = {"from": self._made_from, **before, "piece": piece, "progress": progress}
        write_versioned(self._journal, FORMAT_VERSION, entry)
        self._write(piece.encode())

    def _write(self, content: bytes) -> None:
        self._checksum.update(content)
        self._file.write(content)
        self._file.flush()
        os.fsync(self._file.fileno())


@contextmanager
def growing(path: Path, made_from: dict[str, str]) -> Iterator[GrowingFile]:
    """`made_from` names what the content depends on, each with a digest that must not change."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise GraftError(f"{path} is not a plain file: choose another --out")
    is_new = not path.exists()
    with provisional_folder(path.parent), path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GraftError(f"{path} is in use by another Graft process") from None
        try:
            yield GrowingFile(path, file, made_from)
        finally:
            if is_new and not file.tell():
                path.unlink(missing_ok=True)
