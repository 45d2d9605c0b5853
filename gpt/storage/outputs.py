"""The rule for every output: replace only what Graft wrote for that purpose, and never an input."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path

from gpt.errors import GraftError
from gpt.storage.files import atomic, provisional_folder, write_text

CHECKSUMS_FILE = ".graft-checksums"
"""A line for each version of an output that was written in this folder, as `sha256sum` has it."""

Recogniser = Callable[[str], object]
"""Tells an output by its form, where its folder has no checksum of it."""

_INPUTS = ContextVar[tuple[str, ...]]("inputs", default=())


@contextmanager
def reading_from(*inputs: str) -> Iterator[None]:
    """No output replaces these within the block, however far from here it is written."""
    token = _INPUTS.set((*_INPUTS.get(), *inputs))
    try:
        yield
    finally:
        _INPUTS.reset(token)


def _checksum_line(path: Path, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {path.name}"


def _checksum_lines(path: Path) -> list[str]:
    checksums = path.with_name(CHECKSUMS_FILE)
    lines = checksums.read_text(errors="replace").splitlines() if checksums.exists() else []
    return [line for line in lines if line.partition("  ")[2] == path.name]


def record_output(path: Path, content: bytes) -> None:
    if (line := _checksum_line(path, content)) not in _checksum_lines(path):
        with path.with_name(CHECKSUMS_FILE).open("a") as checksums:
            checksums.write(f"{line}\n")


def _objection(path: Path, recognise: Recogniser, inputs: Iterable[str]) -> str | None:
    """Why `path` may not be written, if it may not."""
    if not os.path.lexists(path):
        nearest = next(parent for parent in path.absolute().parents if parent.exists())
        return None if nearest.is_dir() else f"{nearest} is not a folder"
    if path.is_dir():
        return f"{path} is a folder"
    inputs = (*inputs, *_INPUTS.get())
    if any(os.path.exists(name) and path.resolve() == Path(name).resolve() for name in inputs):
        return f"{path} is an input of this command"
    if path.is_file() and not path.is_symlink():
        content, written = path.read_bytes(), _checksum_lines(path)
        with suppress(ValueError):  # not text, or not in the output's format
            is_recorded = _checksum_line(path, content) in written
            if is_recorded or (not written and recognise(content.decode())):
                return None
    return f"{path} was not written by this command, or has been changed since"


def check_output(
    path: Path, recognise: Recogniser, way_on: str, inputs: Iterable[str] = ()
) -> None:
    """For a file that can have no other name. Call it before the work, and before writing."""
    if objection := _objection(path, recognise, inputs):
        raise GraftError(f"{objection}: {way_on}")


def write_output(
    path: Path,
    text: str,
    notify: Callable[[str], None],
    recognise: Recogniser = lambda _: False,
    inputs: Sequence[str] = (),
) -> None:
    """Write `text` to `path` or, if the user has made that file their own, beside it."""
    while objection := _objection(path, lambda old: old == text or recognise(old), inputs):
        if _checksum_lines(path)[-1:] == [_checksum_line(path, text.encode())]:
            return  # the user's version was made from this very text
        if path.is_file() and path.read_bytes() == text.encode():
            return
        path = path.with_suffix(f".new{path.suffix}")
        notify(f"{objection}, so it stays as it is; Graft's version is {path.name}")
    record_output(path, text.encode())  # first, so that a crash leaves no file unaccounted for
    write_text(path, text)


@contextmanager
def creating(target: Path) -> Iterator[Path]:
    """`atomic`, for something that the user has named and that must replace nothing."""

    def check() -> None:
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise GraftError(f"{target} exists already: choose another name, or delete it")

    check()
    with provisional_folder(target.resolve().parent), atomic(target.resolve()) as scratch:
        yield scratch
        check()  # the work may have taken long
        if target.is_dir() and scratch.is_file():
            target.resolve().rmdir()


def unused_path(path: Path) -> Path:
    """`path`, or else the first free one of `path.old-1`, `path.old-2` and so on."""
    names = (path.with_name(f"{path.name}.old-{n}") if n else path for n in count())
    return next(name for name in names if not os.path.lexists(name))
