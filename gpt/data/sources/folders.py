"""Finding the files of a folder or glob: each once, with a count of what was passed over."""

import glob
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpt.storage.files import LOCK_FILE

HIDDEN = (".", "~$")  # the second starts the lock file of an open Office document
# Shards, runs and indexes may be kept inside the folder of the text that they come from.
# Each has one of these files, and the key tells it from someone else's file of that name.
OUTPUT_MARKS = {
    "manifest.json": "recipe",
    "run.json": "identity",
    "pipeline.json": "stages",
    "graft-index.json": "state",
    "graft-model.json": "format_version",
    "graft-tuning.json": "format_version",
    "graft-tokenizer.json": "format_version",
    "graft-space.json": "format_version",
}


def _is_output(folder: Path) -> bool:
    for name, key in OUTPUT_MARKS.items():
        if os.path.isfile(folder / name):
            with (folder / name).open("rb") as file:
                start = file.read(4096)
            if b'"format_version":' in start and f'"{key}":'.encode() in start:
                return True
    return False


def _walk(
    root: Path, skipped: Counter[str], is_left_out: Callable[[Path], bool] = lambda _: False
) -> Iterator[tuple[Path, list[Path]]]:
    """Each visible folder under `root`, with its files."""
    seen = set(root.resolve().parents)  # a link to one of these is a loop too
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            paths = sorted(folder.iterdir(), reverse=True)
        except PermissionError:
            skipped["unreadable"] += 1
            continue
        files = []
        for path in paths:
            if path.name == LOCK_FILE:
                continue
            if path.name.startswith(HIDDEN):
                skipped["hidden"] += 1
            elif path.is_file():
                files.append(path)
            elif not path.is_dir():
                skipped["unreadable"] += 1
            elif is_left_out(path):
                skipped["of Graft's own folders"] += 1
            elif path.is_symlink():  # last, so that a folder is found under its own name
                waiting.append(path)
            else:
                waiting.appendleft(path)
        yield folder, files


def _once_each(files: Iterable[Path]) -> list[Path]:
    """A file and the links to it are one file, which goes by its own name."""
    links_first = sorted(files, key=lambda file: (file.is_symlink(), file), reverse=True)
    return sorted({file.resolve(): file for file in links_first}.values())


def files_under(root: Path, skipped: Counter[str]) -> list[Path]:
    return _once_each(file for _, files in _walk(root, skipped, _is_output) for file in files)


def files_matching(pattern: Path) -> list[Path]:
    return _once_each(filter(Path.is_file, _matches(pattern.parts, Path())))


def _matches(parts: tuple[str, ...], start: Path) -> Iterator[Path]:
    """As `glob.glob`, whose own `**` goes round a loop of links until the system stops it."""
    if "**" not in parts:
        yield from (start / name for name in glob.glob(str(Path(*parts)), root_dir=start))
        return
    at = parts.index("**")
    for root in filter(Path.is_dir, _matches(parts[:at], start)):
        for folder, _ in _walk(root, Counter()):
            yield from _matches(parts[at + 1 :] or ("*",), folder)
