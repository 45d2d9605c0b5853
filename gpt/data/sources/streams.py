"""Streaming a data set from the Hugging Face hub, through outages."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gpt.errors import GraftError
from gpt.notes import note

PATIENCE_SECONDS = 2 * 3600
"""How long a stream waits for its next row. The hub's client alone retries a 500 for 23 s."""
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 5, 300


@dataclass(frozen=True)
class HubShard:
    """One file's worth of a streamed data set."""

    name: str
    index: int
    dataset: Any

    def __str__(self) -> str:
        return f"{self.name} shard {self.index}"

    def rows(self) -> Iterator[dict[str, Any]]:
        given = waited = 0
        while True:
            try:
                shard = self.dataset.shard(self.dataset.num_shards, self.index)
                for row in islice(shard, given, None):
                    given, waited = given + 1, 0
                    yield row
                return
            except Exception as error:  # datasets passes on whatever its readers raise
                if waited >= PATIENCE_SECONDS or not _is_transient(error):
                    raise GraftError(f"streaming {self} failed: {_explain(error)}") from error
                wait = min(waited + FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)
                note(f"streaming {self} is held up ({type(error).__name__}); next try in {wait} s")
                time.sleep(wait)
                waited += wait


def hub_shards(source: str, repository: str, config: str | None, split: str) -> list[HubShard]:
    import datasets

    try:
        dataset = datasets.load_dataset(repository, config, split=split, streaming=True)
    except Exception as error:  # datasets passes on whatever the hub client raises
        raise GraftError(f"could not open {source}: {_explain(error)}") from error
    return [HubShard(source, index, dataset) for index in range(dataset.num_shards)]


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _status(error: Exception) -> int | None:
    """Of the hub's reply, however the libraries have wrapped it."""
    replies = (getattr(cause, "response", None) for cause in _causes(error))
    return next(filter(None, (getattr(reply, "status_code", None) for reply in replies)), None)


def _is_transient(error: Exception) -> bool:
    if status := _status(error):
        return status in (408, 429) or status >= 500
    # datasets turns the HTTP client's network errors into ConnectionError.
    return any(isinstance(cause, ConnectionError | TimeoutError) for cause in _causes(error))


def _explain(error: Exception) -> str:
    from datasets.exceptions import DatasetNotFoundError  # which hides the reply

    problem = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, DatasetNotFoundError) or _status(error) in (401, 403):
        problem += " (if it is gated or private, get access on its page and run `hf auth login`)"
    return problem
