"""Ending every rank once one has failed.

A rank that waits for a dead peer inside NCCL notices nothing for ten minutes, and cannot answer
the launcher's signal. So a thread looks for word of a failure, and ends the process itself.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from threading import Event, Thread
from typing import Any, Self

import torch.distributed as dist

from gpt.train.ranks.world import World

POLL_SECONDS = 1
GRACE_SECONDS = 10
"""Usually all ranks have the same error, and end by themselves."""
_runs = count()


class Watchdog:
    def __init__(self, world: World) -> None:
        self.world, self.key, self.ended = world, f"graft-failure-{next(_runs)}", Event()
        # A connection of its own, since the main thread may be blocked on the group's.
        self.store: Any = world.control.get_group_store().clone() if world.size > 1 else None

    def __enter__(self) -> Self:
        if self.store:
            Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.ended.set()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Tells the other ranks before any cleaning up, which may itself wait for them."""
        try:
            yield
        except Exception as error:
            if self.store:
                summary = " ".join(f"{type(error).__name__}: {error}".split())
                failure = f"rank {self.world.rank} failed ({summary})"
                with suppress(dist.DistError):  # only the first is kept, which caused the others
                    self.store.compare_set(self.key, "", failure)
            raise

    def _failure(self) -> str | None:
        try:
            return self.store.get(self.key).decode() if self.store.check([self.key]) else None
        except dist.DistError:  # the store lives in the first rank or its launcher
            return "another rank has died"

    def _watch(self) -> None:
        while not self.ended.wait(POLL_SECONDS):
            if (failure := self._failure()) and not self.ended.wait(GRACE_SECONDS):
                advice = "run the same command to resume from the last checkpoint"
                print(f"error: {failure}; {advice}", file=sys.stderr, flush=True)
                os._exit(1)
