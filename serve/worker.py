"""The thread that owns the engine, and the streams of text that other threads read from it."""

import logging
from collections.abc import Generator
from threading import Condition, Thread

from gpt.errors import GraftError
from gpt.generate.engine import Engine, Generation, Request

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.changed = Condition()
        self.closed = False
        self.thread = Thread(target=self._work, name="engine", daemon=True)
        self.thread.start()

    def _work(self) -> None:
        while True:
            with self.changed:
                self.changed.notify_all()
                self.changed.wait_for(lambda: self.engine.busy or self.closed)
                if self.closed:
                    return
            try:
                self.engine.step()
            except Exception:  # out of memory, say: these requests fail and the server lives
                logger.exception("generation failed")
                self.engine.abandon_running()

    def stream(self, request: Request) -> Generator[Generation, None, None]:
        """Yield the generation whenever it has grown. Closing the iterator frees its slot."""
        with self.changed:
            generation = self.engine.submit(request)
            self.changed.notify_all()
        seen, finished = 0, False
        try:
            while not finished:
                with self.changed:
                    while len(generation.tokens) == seen and not generation.finish_reason:
                        if self.closed:
                            raise GraftError("the server is shutting down")
                        self.changed.wait()
                seen, finished = len(generation.tokens), generation.finish_reason is not None
                if generation.finish_reason == "error":
                    raise GraftError("the model could not answer; the server's log says why")
                yield generation
        finally:
            generation.cancelled = True

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()
        self.thread.join()
