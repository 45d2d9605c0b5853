"""Stopping on a signal, at the same point on every rank."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import TypeVar

from gpt.errors import Interrupted
from gpt.train.ranks.world import World

T = TypeVar("T")


class StopSignals:
    def __init__(self, world: World) -> None:
        self.world = world
        self.received = 0

    def _note(self, number: int, _: object) -> None:
        self.received = number

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Note Ctrl-C, SIGTERM and a closed terminal instead of dying of them."""
        numbers = [signal.SIGINT, signal.SIGTERM] if current_thread() is main_thread() else []
        if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def watch(self, passes: Iterable[T]) -> Iterator[T]:
        """Raise before any pass once a rank has had a signal.

        Launchers wait 30 s before they kill, and a whole step can take longer than that.
        """
        for item in passes:
            if number := self.world.largest(self.received):
                raise Interrupted(number)
            yield item
