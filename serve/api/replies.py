"""An answer in the form of OpenAI's API, whole or as a stream of chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from adapters.answering.exchange import Exchange
from adapters.answering.routing import Route
from gpt.chat.calls import PLAIN_CALLS, read_calls
from gpt.generate.text import before_stop
from serve.guards import error_body
from serve.worker import Answer, GenerationError

Json = dict[str, Any]


class Reply:
    def __init__(
        self, answer: Answer, exchange: Exchange | None, route: Route | None, is_chat: bool
    ) -> None:
        self.answer, self.exchange, self.is_chat = answer, exchange, is_chat
        self.may_call = bool(exchange and exchange.query.functions)
        self.heading: Json = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": answer.name,
        }
        if exchange and exchange.unread:
            self.heading["unread_messages"] = exchange.unread
        if route:
            self.heading["routing"] = {
                "confidence": route.confidence,
                "fallback": route.is_fallback,
            }

    def _usage(self) -> Json:
        generation = self.answer.generation
        prompt, completion = len(generation.request.prompt), len(generation.tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": generation.reused},
        }

    def _body(self, message: Json, key: str, is_last: bool = False) -> Json:
        content = {key: message} if self.is_chat else {"text": message.get("content") or ""}
        reason: str | None = self.answer.generation.finish_reason if is_last else None
        if reason == "stop" and "tool_calls" in message:
            reason = "tool_calls"
        body = self.heading | {
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]
        }
        task = self.exchange and self.exchange.task
        if is_last and self.exchange and task and task.uses_search:
            sources = self.exchange.sources(self.answer.generation.text)
            body["sources"] = [source._asdict() for source in sources]
        return body

    def _message(self, written: str) -> Json:
        text, calls = read_calls(written) if self.may_call else (written, [])
        if not calls:
            return {"content": text}
        tool_calls = [
            {
                "index": index,
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for index, (name, arguments) in enumerate(calls)
        ]
        return {"content": text or None, "tool_calls": tool_calls}

    async def whole(self) -> Json:
        message = {"role": "assistant"} | self._message(await self.answer.whole())
        return self._body(message, "message", is_last=True) | {"usage": self._usage()}

    async def _chunks(self, include_usage: bool) -> AsyncIterator[Json]:
        if self.is_chat:
            self.heading["object"] = "chat.completion.chunk"
            yield self._body({"role": "assistant", "content": ""}, "delta")
        sent = 0
        async for text, _ in self.answer.updates():
            shown, _ = before_stop(text, sent, [PLAIN_CALLS.tag] * self.may_call)
            if shown > sent:
                yield self._body({"content": text[sent:shown]}, "delta")
                sent = shown
        rest = self._message(self.answer.generation.text[sent:])
        filled = {key: value for key, value in rest.items() if value}
        yield self._body(filled, "delta", is_last=True)
        if include_usage:
            yield self.heading | {"choices": [], "usage": self._usage()}

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks(include_usage):
                yield f"data: {json.dumps(chunk)}\n\n"
        except GenerationError as error:
            yield f"data: {json.dumps(error_body(500, str(error)))}\n\n"
        yield "data: [DONE]\n\n"
