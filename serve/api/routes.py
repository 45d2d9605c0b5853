"""From an HTTP request to the engine and back."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette import requests, routing
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from adapters.answering.catalog import AUTO, UnknownModelError
from adapters.answering.exchange import Exchange, check_size
from adapters.answering.fitting import MAX_CHARS_PER_TOKEN
from adapters.answering.routing import Route
from adapters.retrieval.index import search_of
from adapters.tasks import Query, load_task
from gpt.errors import GraftError
from gpt.generate.engine import PromptTooLongError
from gpt.generate.request import Request, continuation_prompt
from serve.api.bodies import Body, ChatBody, CompletionBody
from serve.api.replies import Reply
from serve.guards import refusal
from serve.hot_swap import AdapterWatcher
from serve.worker import GenerationError, QueueFullError, Worker

STATUSES: dict[type, tuple[int, str | None]] = {
    UnknownModelError: (404, "model_not_found"),
    PromptTooLongError: (400, "context_length_exceeded"),
    QueueFullError: (429, "rate_limit_exceeded"),
    GenerationError: (500, None),
}
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _refusal_of(error: GraftError) -> Response:
    status, code = STATUSES.get(type(error), (400, None))
    return refusal(status, str(error), code)


@dataclass(frozen=True)
class Completions:
    """An ASGI endpoint, since only that hears a client hang up while it waits in the queue."""

    watcher: AdapterWatcher
    worker: Worker
    kind: type[ChatBody] | type[CompletionBody]

    def _prepare(self, content: bytes) -> tuple[Body, Route, Request, Exchange | None]:
        """In a thread: routing, searching and tokenizing take time."""
        try:
            body = self.kind.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "the body"
            raise GraftError(f"{place:.100}: {problem['msg']}") from None
        catalog, engine = self.watcher.catalog, self.worker.engine
        messages, functions = body.conversation(), body.functions()
        texts = [*(content for _, content in messages), *(one.describe() for one in functions)]
        check_size(texts, MAX_CHARS_PER_TOKEN * engine.context)
        asked = Query.of(messages).inputs["text"]
        route = catalog.pick(body.model, asked, catalog.index is not None, bool(functions))
        served = catalog.models[route.name]
        sampling = body.sampling(served)
        if isinstance(body, CompletionBody) and body.model != AUTO:
            prompt = continuation_prompt(engine.tokenizer, asked)
            return body, route, Request(prompt, sampling, served.adapter), None
        task = served.task
        if functions and not (task and task.uses_tools):  # any model can be held to a schema
            task = load_task("tools")
        query = Query.of(messages, task.parse if task else served.parse)
        query = replace(query, functions=functions, search=search_of(catalog.index))
        thinks = None
        if isinstance(body, ChatBody):
            thinks = (body.chat_template_kwargs or {}).get("enable_thinking")
            is_parallel = body.parallel_tool_calls is not False
            query = replace(query, must_call=body.must_call, parallel_calls=is_parallel)
        exchange = Exchange(engine, served, query, sampling, task, thinks=thinks)
        return body, route, replace(exchange.request(), slide=False), exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            content = await requests.Request(scope, receive).body()
            self.worker.check_room()
            body, route, request, exchange = await run_in_threadpool(self._prepare, content)
            request = replace(request, cache_salt=body.caller)
            with self.worker.start(route.name, request) as answer:
                hang_up = asyncio.ensure_future(receive())  # the one message that is left
                hang_up.add_done_callback(lambda _: answer.cancel())
                routed = route if body.model == AUTO else None
                reply = Reply(answer, exchange, routed, isinstance(body, ChatBody))
                try:
                    if body.stream:
                        await _stream(reply, body, send)
                    else:
                        await JSONResponse(await reply.whole())(scope, receive, send)
                finally:
                    hang_up.cancel()
        except GraftError as error:
            await _refusal_of(error)(scope, receive, send)
        except requests.ClientDisconnect:
            pass


async def _stream(reply: Reply, body: Body, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    async for event in reply.events(include_usage):
        await send({"type": "http.response.body", "body": event.encode(), "more_body": True})
    await send({"type": "http.response.body"})


async def _models(watcher: AdapterWatcher, request: requests.Request) -> Response:
    def entry(name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": 0, "owned_by": "graft"}

    if (name := request.path_params.get("name")) is None:
        return JSONResponse({"object": "list", "data": list(map(entry, watcher.catalog.names))})
    try:
        watcher.catalog.check(name)
    except UnknownModelError as error:
        return _refusal_of(error)
    return JSONResponse(entry(name))


def api_routes(watcher: AdapterWatcher, worker: Worker) -> list[routing.BaseRoute]:
    async def health(_: requests.Request) -> Response:
        if not worker.is_healthy:
            return JSONResponse({"status": "generation keeps failing"}, 503)
        return JSONResponse({"status": "ok", "compiled": worker.engine.decode.is_compiled})

    async def metrics(_: requests.Request) -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def post(path: str, kind: type[ChatBody | CompletionBody]) -> routing.Route:
        return routing.Route(path, Completions(watcher, worker, kind), methods=["POST"])

    return [
        post("/v1/chat/completions", ChatBody),
        post("/v1/completions", CompletionBody),
        routing.Route("/v1/models", partial(_models, watcher)),
        routing.Route("/v1/models/{name}", partial(_models, watcher)),
        routing.Route("/v1/{rest:path}", refusal(404, "there is no such endpoint")),
        routing.Route("/health", health),
        routing.Route("/metrics", metrics),
    ]
