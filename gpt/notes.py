"""Telling the user what is going on, from one rank."""

import os
import sys
from collections.abc import Callable, Collection
from contextvars import ContextVar
from itertools import islice
from typing import Any

from tqdm.auto import tqdm

MAX_LISTED = 20

Notify = Callable[[str], None]
shows_bars = ContextVar("shows_bars", default=False)


def say(line: str, stream: str = "stdout") -> None:
    """A closed terminal or pipe is no reason to lose a run."""
    if os.environ.get("RANK", "0") == "0":
        file = getattr(sys, stream)
        try:
            tqdm.write(line, file)
            file.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def note(line: str) -> None:
    """Not on standard output, which may be JSON."""
    say(line, "stderr")


def progress_bar(total: int, unit: str, done: int = 0) -> Any:
    is_shown = shows_bars.get() and total > 1 and os.environ.get("RANK", "0") == "0"
    return tqdm(total=total, initial=done, unit=f" {unit}", leave=False, disable=not is_shown)


def ignore(line: str) -> None:
    """For a first look at sources, or where the user would not see it."""


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(islice(names, MAX_LISTED)) + more
