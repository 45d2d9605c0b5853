"""A loaded model, and asking it."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from graft.training import running

if TYPE_CHECKING:
    from adapters.answering.catalog import Catalog
    from adapters.answering.exchange import Exchange
    from gpt.generate.engine import Engine

Chat = Sequence[Mapping[str, Any]]
"""Messages as OpenAI writes them: `{"role": "user", "content": "Hello"}`."""


class Model:
    """A base and its adapters, for one thread at a time.

    `adapter` is a name, `"base"` or `"auto"`. By default it is the only adapter, or else `"auto"`.
    `sampling` takes the fields of `adapters.tasks.Sampling`; what is left out is the task's own.
    """

    def __init__(self, engine: "Engine", catalog: "Catalog") -> None:
        self._engine, self._catalog = engine, catalog

    @property
    def adapters(self) -> list[str]:
        return self._catalog.names[1:-1]

    @overload
    def generate(self, prompts: str, adapter: str | None = None, **sampling: Any) -> str: ...

    @overload
    def generate(
        self, prompts: Sequence[str], adapter: str | None = None, **sampling: Any
    ) -> list[str]: ...

    def generate(
        self, prompts: str | Sequence[str], adapter: str | None = None, **sampling: Any
    ) -> str | list[str]:
        """The answer to a prompt or, computed in one batch, to each of a list."""
        if isinstance(prompts, str):
            return self._answers([prompts], adapter, sampling)[0]
        return self._answers(prompts, adapter, sampling)

    def chat(self, messages: Chat, adapter: str | None = None, **sampling: Any) -> str:
        """The assistant's next message."""
        return self._answers([messages], adapter, sampling)[0]

    def stream(
        self, prompt: str | Chat, adapter: str | None = None, **sampling: Any
    ) -> Iterator[str]:
        """The answer in pieces, as it comes. Tools' results and sources go to standard error."""
        from adapters.answering.streaming import stream_text

        return stream_text(self._exchange(prompt, adapter, sampling))

    def _answers(
        self, prompts: Sequence[str | Chat], adapter: str | None, sampling: dict[str, Any]
    ) -> list[str]:
        from adapters.answering.exchange import run_exchanges

        exchanges = [self._exchange(prompt, adapter, sampling) for prompt in prompts]
        with running(progress=True):
            deque(run_exchanges(self._engine, exchanges), maxlen=0)
        return [exchange.answer for exchange in exchanges]

    def _exchange(
        self, prompt: str | Chat, adapter: str | None, sampling: dict[str, Any]
    ) -> "Exchange":
        from adapters.answering.streaming import start_exchange

        name = adapter or (self.adapters[0] if len(self.adapters) == 1 else "auto")
        return start_exchange(self._engine, self._catalog, name, prompt, sampling)


def load(
    model: str | Path,
    adapters: str | Path | Mapping[str, str | Path] | None = None,
    *,
    index: str | Path | None = None,
    dtype: str = "auto",
    int8: bool = False,
) -> Model:
    """`model` is a run, a model folder or a hub id.

    `adapters` is one, a folder of them, or a mapping from names to adapters.
    """
    from adapters.answering.assistant import Assistant
    from adapters.answering.catalog import open_catalog

    assistant = Assistant(model, dtype, int8)
    return Model(assistant.engine, open_catalog(assistant, adapters, index))
