"""One task, of any kind, on several models and adapters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from adapters.answering.assistant import BASE, Assistant
from adapters.evaluation.answers import TaskResult, evaluate_task
from adapters.evaluation.benchmarks import lambada, multiple_choice
from adapters.evaluation.perplexity import perplexity
from adapters.retrieval.passages import Search
from adapters.retrieval.store import open_index
from adapters.tasks import Example, load_task, task_names
from adapters.tuning.examples import ExampleReader
from adapters.tuning.groups import sample_groups
from gpt.errors import GraftError
from gpt.notes import note

TOOL_CHOICES: dict[str, dict[str, Any]] = {
    "auto": {},
    "none": {"functions": ()},
    "required": {"must_call": True},
}
LIKELIHOOD_TASKS: dict[str, Callable[..., dict[str, float]]] = {
    "perplexity": perplexity,
    "lambada": lambada,
    "hellaswag": multiple_choice,
    "multiple-choice": multiple_choice,
}


@dataclass(frozen=True)
class Evaluation:
    task: str
    data: str
    limit: int | None = None
    answers: str | None = None
    index: str | Path | None = None
    tools: str = "auto"
    dtype: str = "auto"
    int8: bool = False
    window: int | None = None

    def __post_init__(self) -> None:
        if self.task not in (names := [*LIKELIHOOD_TASKS, *task_names()]):
            raise GraftError(f"there is no task called {self.task}; choose from {', '.join(names)}")
        if self.tools not in TOOL_CHOICES:
            raise GraftError(f"--tools is one of {', '.join(TOOL_CHOICES)}")
        if self.limit is not None and self.limit < 1:
            raise GraftError("limit must be at least 1")
        if self.window and self.task != "perplexity":
            raise GraftError("--window is for --task perplexity")

    @cached_property
    def search(self) -> Search | None:
        return open_index(Path(self.index)).search if self.index else None

    @cached_property
    def selection(self) -> tuple[list[Example], int]:
        """The examples to score, and how many rows made none."""
        task, plain = load_task(self.task), 0
        reader = ExampleReader(task, [self.data], answers=self.answers)

        def prompted() -> Iterator[Example]:
            nonlocal plain
            plain = 0
            for example in reader.usable():
                plain += example.is_plain_text
                if not example.is_plain_text:
                    yield example

        def read() -> Iterable[Example]:
            return prompted() if self.search else task.arrange(prompted())

        if self.limit and not reader.is_streamed:
            drawn = sample_groups(read, lambda all_: zip(all_, repeat(None)), self.limit, seed=0)
            examples = [example for example, _ in drawn]
        else:
            examples = list(islice(read(), self.limit))
        if plain and not examples:
            raise GraftError("the data is plain text with no prompts: use --task perplexity")
        note(reader.account_for_columns())
        changes = TOOL_CHOICES[self.tools]
        examples = [replace(e, query=e.query and replace(e.query, **changes)) for e in examples]
        return examples, reader.blank + reader.undesirable + plain

    def score(self, model: str, adapters: Sequence[str | None]) -> Iterator[TaskResult]:
        """A result for each adapter; None stands for the model itself."""
        assistant = Assistant(model, self.dtype, self.int8, scoring=True)
        for served in [assistant.load_adapter(adapter) for adapter in adapters]:
            if measure := LIKELIHOOD_TASKS.get(self.task):
                assistant.multi_lora.select_for_all(served.adapter)
                if self.window:
                    measure = partial(perplexity, window=self.window)
                metrics = measure(assistant.model, assistant.tokenizer, self.data, self.limit)
                yield TaskResult(metrics, [])
            else:
                task, (examples, left_out) = load_task(self.task), self.selection
                yield evaluate_task(assistant, served, task, examples, self.search, left_out)

    def compare(
        self, model: str, adapters: Sequence[str], others: Sequence[str], with_base: bool
    ) -> dict[str, TaskResult]:
        """One adapter is scored alone. In a comparison the base is scored too."""
        chosen: list[str | None] = [*adapters]
        if len(adapters) != 1 or others or with_base:
            chosen.insert(0, None)
        results = list(self.score(model, chosen))
        for other in others:
            results += self.score(other, [None])
        paths = [name or BASE for name in (*chosen, *others)]
        short = [Path(path).name for path in paths]
        return dict(zip(short if len(set(short)) == len(short) else paths, results, strict=True))
