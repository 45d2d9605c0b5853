"""Ending a command with one line, on one rank, instead of a traceback on each."""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from gpt.errors import GraftError, Interrupted

# gloo reports a dead peer as a plain RuntimeError.
LOST_PEER = re.compile(
    "Connection (closed|reset) by peer|Broken pipe|Read error|remote process exit"
)
FOLLOWER_DELAY_SECONDS = 5


def _leave_peers(error: Exception | None = None) -> None:
    """An orderly exit would wait for the other ranks, which are waiting for this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if error:
            traceback.print_exception(error)
        sys.stderr.flush()
        os._exit(1)


def _fail(message: str) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Usually every rank has the same error. The first prints it, and the launcher then ends
        # this one; had this one left first, the launcher might have ended the first unheard.
        time.sleep(FOLLOWER_DELAY_SECONDS)
    print("error:", " ".join(message.split()), file=sys.stderr, flush=True)
    _leave_peers()
    sys.exit(1)


@contextmanager
def exiting_as_signalled() -> Iterator[None]:
    try:
        yield
    except Interrupted as interruption:
        sys.exit(128 + interruption.signal_number)


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    try:
        yield
    except GraftError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        if "CUDA out of memory" in str(error):
            _fail("the GPU is out of memory: free some of it, or use a smaller model")
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            _fail("the host is out of memory: free some of it, or use a smaller model")
        if isinstance(error, RuntimeError) and LOST_PEER.search(str(error)):
            _fail("another rank has died; run the same command to resume from the last checkpoint")
        from adapters.plugins import line_in_plugin

        if line := line_in_plugin(error):
            _fail(f"{line}: {error!r}")
        _leave_peers(error)
        raise
