"""The thread that owns the engine, and the answers that the event loop follows from outside."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, suppress
from threading import Event, Thread

from gpt.errors import GraftError
from gpt.generate.engine import Engine, PromptTooLongError
from gpt.generate.request import Generation, Request
from gpt.generate.sampling import MAX_NEW_TOKENS
from serve.metrics import Metrics

MAX_WAITING = 256
IDLE_TASK_PATIENCE_SECONDS = 60
FAILURES_TO_FALL_BACK, FAILURES_TO_BE_UNHEALTHY = 2, 4
logger = logging.getLogger(__name__)


class QueueFullError(GraftError):
    pass


class GenerationError(GraftError):
    pass


class Answer(AbstractContextManager["Answer"]):
    """A generation as one reader sees it. Leaving the `with` block frees its slot."""

    def __init__(self, worker: "Worker", name: str, request: Request) -> None:
        self.name, self._worker, self._metrics = name, worker, worker.metrics
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._started, self._first_token = time.perf_counter(), 0.0
        self._is_followed = False
        self.generation = worker.engine.submit(request, self._notify)

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        self.generation.cancelled = True

    def _notify(self, generation: Generation) -> None:
        """On the engine's thread."""
        if generation.tokens and not self._first_token:
            self._first_token = time.perf_counter()
            self._metrics.first_token.labels(self.name).observe(self._first_token - self._started)
        if generation.finish_reason:
            self._metrics.count(self.name, generation)
            if generation.finish_reason in ("stop", "length"):
                self._worker.failures = 0
            generation.notify = lambda _: None  # it is counted once, and leaves no cycle
        if generation.finish_reason or self._is_followed:  # a woken loop takes a core from the step
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._changed.set)

    @property
    def tokens_per_second(self) -> float:
        return len(self.generation.tokens) / (time.perf_counter() - self._started)

    async def updates(self) -> AsyncIterator[tuple[str, bool]]:
        """The text so far and whether that is all. A slow reader gets fewer, larger updates."""
        self._is_followed, is_finished = True, False
        if self.generation.tokens:
            self._changed.set()
        while not is_finished:
            text, is_finished = await self._next_update()
            yield text, is_finished

    async def whole(self) -> str:
        return (await self._next_update())[0]

    async def _next_update(self) -> tuple[str, bool]:
        await self._changed.wait()
        self._changed.clear()
        reason = self.generation.finish_reason
        if reason == "error":
            raise GenerationError("the model could not answer this request")
        return self.generation.text, reason is not None


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.metrics = engine, Metrics(engine)
        self.failures = 0
        """Steps that have failed since an answer was last finished."""
        self._woken, self._is_closed = Event(), False
        self._idle_task: tuple[Callable[[], None], float] | None = None
        self._thread = Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        return self.failures < FAILURES_TO_BE_UNHEALTHY

    def check_room(self) -> None:
        if len(self.engine.waiting) >= MAX_WAITING:
            raise QueueFullError(f"{MAX_WAITING} requests are waiting already: try again soon")

    def start(self, name: str, request: Request) -> Answer:
        """Called on the event loop. `name` is who answers, for the metrics."""
        if request.sampling.max_new_tokens > MAX_NEW_TOKENS:
            raise GraftError(f"an answer has up to {MAX_NEW_TOKENS:,} tokens")
        if len(request.prompt) > self.engine.context:  # even where the window may slide later
            raise PromptTooLongError(len(request.prompt), self.engine.context)
        self.check_room()
        answer = Answer(self, name, request)
        self._woken.set()
        return answer

    def when_idle(self, task: Callable[[], None]) -> None:
        """Run `task` on the engine's thread at the next pause or, failing that, in a minute."""
        self._idle_task = task, time.monotonic() + IDLE_TASK_PATIENCE_SECONDS
        self._woken.set()

    def _work(self) -> None:
        while not self._is_closed:
            try:
                if self._idle_task and (
                    not self.engine.busy or time.monotonic() > self._idle_task[1]
                ):
                    (task, _), self._idle_task = self._idle_task, None
                    task()
                elif self.engine.busy:
                    self.engine.step()
                else:
                    self._woken.wait()
                    self._woken.clear()
            except Exception:  # out of memory, say: these requests fail and the server lives
                logger.exception("generation failed")
                self.failures += 1
                if self.failures == FAILURES_TO_FALL_BACK:
                    self.engine.fall_back()
                self.engine.abandon_running()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        self._thread.join()
