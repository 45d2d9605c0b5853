"""A prompt or chat from a program or the command line, and its answer as it comes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from adapters.answering.catalog import Catalog
from adapters.answering.exchange import Exchange, run_exchanges, with_installed_tools
from adapters.retrieval.index import search_of
from adapters.tasks import Message, Query
from adapters.tasks.parsing.chats import read_request
from gpt.generate.engine import Engine
from gpt.notes import note


def start_exchange(
    engine: Engine,
    catalog: Catalog,
    name: str,
    prompt: str | Sequence[Mapping[str, Any]],
    sampling: Mapping[str, Any],
) -> Exchange:
    messages = [Message("user", prompt)] if isinstance(prompt, str) else read_request(prompt)
    query, search = Query.of(messages), search_of(catalog.index)
    served = catalog.models[catalog.pick(name, query.inputs["text"], search is not None).name]
    query = replace(query, inputs=served.parse(query.inputs["text"]), search=search)
    query = with_installed_tools(query, served)
    thinks = (settings := dict(sampling)).pop("enable_thinking", None)
    chosen = served.sampling_with(**settings)
    return Exchange(engine, served, query, chosen, may_forget=True, thinks=thinks)


def stream_text(exchange: Exchange) -> Iterator[str]:
    shown = rounds = 0
    for _ in run_exchanges(exchange.engine, [exchange]):
        if exchange.rounds > rounds:
            shown, rounds = 0, exchange.rounds
            yield "\n"
            note(f"-> {exchange.query.steps[-1].content}")
        if piece := exchange.answer[shown:]:
            shown += len(piece)
            yield piece
    for number, source in enumerate(exchange.sources(exchange.answer), 1):
        if source.was_read:
            note(f"[{number}] {source.source}")
