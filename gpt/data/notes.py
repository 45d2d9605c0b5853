"""Telling the user what a reader used and what it left out."""

import os
import sys
from collections.abc import Callable, Collection
from itertools import islice

MAX_LISTED = 20

Notify = Callable[[str], None]


def note(line: str) -> None:
    """From one rank, and not on standard output, which may be JSON."""
    if os.environ.get("RANK", "0") == "0":
        print(line, file=sys.stderr, flush=True)


def ignore(line: str) -> None:
    """For a first look at sources, or where the user would not see it."""


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(islice(names, MAX_LISTED)) + more
