"""What happens when a visitor sends a message or a document. Nothing here knows of Gradio."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from adapters.answering.catalog import AUTO, Catalog
from adapters.answering.exchange import MAX_ROUNDS, Exchange, check_size, with_installed_tools
from adapters.answering.routing import Route
from adapters.retrieval.index import Index, search_of
from adapters.tasks import Message, Query, Source
from gpt.errors import GraftError
from gpt.storage.files import digest
from serve.worker import Worker

REDRAW_SECONDS = 0.05


@dataclass
class Turn:
    question: str
    name: str = ""
    route: Route | None = None
    """If `auto` chose."""
    steps: Sequence[Message] = ()
    answer: str = ""
    sources: Sequence[Source] = ()
    tokens: int = 0
    tokens_per_second: float = 0.0
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Visit:
    """All that one message depends on, so that visitors cannot affect each other."""

    catalog: Catalog
    worker: Worker
    session: str | None
    """What tells this visitor's browser tab from every other."""
    settings: Mapping[str, Any]
    earlier: Sequence[Turn] = ()
    document: Index | None = None

    def _exchange(self, turn: Turn, name: str, inputs: Mapping[str, str] | None) -> Exchange:
        check_size([turn.question])
        search = search_of(self.document, self.catalog.index)
        route = self.catalog.pick(name, turn.question, search is not None)
        turn.name, turn.route = route.name, route if name == AUTO else None
        served = self.catalog.models[route.name]
        history: list[Message] = []
        for old in self.earlier:
            if old.name == turn.name and old.answer and served.task and served.task.conversational:
                history += (
                    Message("user", old.question),
                    *old.steps,
                    Message("assistant", old.answer),
                )
        query = Query(inputs or served.parse(turn.question), history, search=search)
        sampling = served.sampling_with(**self.settings)
        query = with_installed_tools(query, served)
        return Exchange(self.worker.engine, served, query, sampling, may_forget=True)

    async def answer(
        self, turn: Turn, name: str, inputs: Mapping[str, str] | None = None
    ) -> AsyncGenerator[None, None]:
        """Fill in `turn`, and yield at each change. Without `inputs`, its text is parsed."""
        exchange = await asyncio.to_thread(self._exchange, turn, name, inputs)
        rounds = iter(exchange)
        while request := await asyncio.to_thread(next, rounds, None):
            request = replace(request, cache_salt=digest(["page", self.session or uuid4().hex]))
            turn.steps, before = exchange.query.steps, turn.tokens
            with self.worker.start(turn.name, request) as answer:
                async for turn.answer, is_finished in answer.updates():
                    turn.tokens = before + len(answer.generation.tokens)
                    turn.tokens_per_second = answer.tokens_per_second
                    turn.sources = exchange.sources(turn.answer)
                    if not is_finished:
                        yield
                        await asyncio.sleep(REDRAW_SECONDS)
            exchange.generation = answer.generation
        if exchange.forgotten:
            turn.remarks.append(f"the first {exchange.forgotten} turns no longer fit")
        if exchange.rounds == MAX_ROUNDS:
            turn.remarks.append(f"stopped after {MAX_ROUNDS} rounds")
        stopped = answer.generation.finish_reason == "stop"
        turn.remarks.append("finished" if stopped else "out of tokens")
        yield


async def side_by_side(
    answers: Sequence[AsyncGenerator[None, None]], fail: Callable[[int, GraftError], None]
) -> AsyncGenerator[None, None]:
    """Run all at once, and yield at a steady pace until the last has ended."""

    async def follow(number: int) -> None:
        try:
            async for _ in answers[number]:
                pass
        except GraftError as error:
            fail(number, error)

    tasks = [asyncio.create_task(follow(number)) for number in range(len(answers))]
    try:
        while not all(task.done() for task in tasks):
            await asyncio.wait(tasks, timeout=2 * REDRAW_SECONDS)
            yield
    finally:
        for task in tasks:
            task.cancel()
