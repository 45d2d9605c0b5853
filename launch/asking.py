"""`graft generate`: one answer, printed as it comes."""

import sys
from pathlib import Path

from adapters.assistant import Voice
from adapters.exchange import Exchange, with_installed_tools
from adapters.retrieval.passages import Search
from adapters.tasks import Query
from gpt.errors import GraftError
from gpt.generate.engine import Engine
from gpt.generate.sampling import Sampling


def search_in(index: Path | None) -> Search | None:
    if index is None:
        return None
    from adapters.retrieval.store import open_index

    return open_index(index).search


def print_answer(
    engine: Engine, voice: Voice, prompt: str, sampling: Sampling, search: Search | None
) -> None:
    """Tools' results and sources go to standard error, which leaves the model's text alone."""
    query = with_installed_tools(Query(voice.parse(prompt), search=search), voice)
    exchange = Exchange(engine, voice, query, sampling)
    while True:
        generation = engine.submit(exchange.request())
        while engine.busy:
            shown = len(generation.text)
            engine.step()
            print(generation.text[shown:], end="", flush=True)
        print(flush=True)
        if generation.finish_reason == "error":
            raise GraftError("the model's numbers overflowed: try --dtype float32")
        if not exchange.run_tools(generation.text):
            break
        print(f"-> {exchange.query.steps[-1].content}", file=sys.stderr)
    for number, source in enumerate(exchange.sources(generation.text), 1):
        if source.was_read:
            print(f"[{number}] {source.source}", file=sys.stderr)
