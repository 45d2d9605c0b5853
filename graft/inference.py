"""A loaded model, and asking it."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from gpt.errors import GraftError
from graft.training import Columns, TaskFiles, running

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
    With `raw=True` a prompt is continued as it is, with no chat template.
    """

    def __init__(
        self, engine: "Engine", catalog: "Catalog", identity: Mapping[str, object]
    ) -> None:
        self._engine, self._catalog, self._identity = engine, catalog, identity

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

    def generate_file(
        self,
        source: str | Path,
        out: str | Path,
        adapter: str | None = None,
        *,
        columns: Columns | None = None,
        progress: bool = True,
        **sampling: Any,
    ) -> dict[str, int]:
        """Write each record of `source` to `out` with its answer, or resume that.

        Returns how many answers have each `finish_reason`.
        """
        from adapters.answering.whole_files import FileAnswerer, check_answers_file
        from adapters.tasks import load_task
        from adapters.tuning.prompts import PromptReader

        check_answers_file(out := Path(out).expanduser(), str(source))
        catalog, name = self._catalog_for(sampling), adapter or (self.adapters or ["base"])[0]
        catalog.check(name)
        if name == "auto" or (not adapter and len(self.adapters) > 1):
            raise GraftError(f"name one adapter for the file: {', '.join(catalog.names[1:])}")
        served = catalog.models[name]
        reader = PromptReader(served.task or load_task("instruction"), str(source), columns or {})
        settings = served.sampling_with(**sampling)
        answerer = FileAnswerer(self._engine, served, settings, catalog.index, self._identity)
        with running(progress):
            return answerer.answer(reader.queries, out)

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
        sampling = dict(sampling)
        return start_exchange(self._engine, self._catalog_for(sampling), name, prompt, sampling)

    def _catalog_for(self, options: dict[str, Any]) -> "Catalog":
        """Takes `raw` out of them, which leaves the sampling."""
        return self._catalog.as_raw() if options.pop("raw", False) else self._catalog


def load(
    model: str | Path,
    adapters: str | Path | Mapping[str, str | Path] | None = None,
    *,
    index: str | Path | None = None,
    dtype: str = "auto",
    int8: bool = False,
    quantize: str | None = None,
    task_files: TaskFiles = (),
) -> Model:
    """`model` is a run, a model folder or a hub id.

    `adapters` is one, a folder of them, or a mapping from names to adapters. `task_files` hold
    those of their tasks that are not installed.
    """
    from adapters.answering.assistant import Assistant
    from adapters.answering.catalog import open_catalog
    from adapters.task_files import add_task_files

    add_task_files(task_files)
    assistant = Assistant(model, dtype, int8, quantize=quantize)
    identity = {"model": sorted(assistant.identities), "precision": [dtype, assistant.quantize]}
    return Model(assistant.engine, open_catalog(assistant, adapters, index), identity)
