"""One task, of any kind, on several models and adapters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from adapters.answering.assistant import BASE, Assistant, ServedModel
from adapters.evaluation.answers import TaskResult, evaluate_task
from adapters.evaluation.benchmarks import BENCHMARKS
from adapters.evaluation.perplexity import WIKITEXT, documents, perplexity, wikitext
from adapters.evaluation.questions import Question
from adapters.retrieval.passages import Search
from adapters.retrieval.store import open_index
from adapters.task_files import open_task, task_name
from adapters.tasks import Example, load_task
from adapters.tuning.examples import ExampleReader, naming_the_column_option
from adapters.tuning.groups import sample_groups
from gpt.errors import GraftError
from gpt.notes import note

TOOL_CHOICES: dict[str, dict[str, Any]] = {
    "auto": {},
    "none": {"functions": ()},
    "required": {"must_call": True},
}
TEXT_READERS = {"perplexity": documents, "wikitext": wikitext}
HUB_DATA = {"wikitext": WIKITEXT} | {name: b.data for name, b in BENCHMARKS.items() if b.data}


@dataclass(frozen=True)
class Evaluation:
    task: str
    data: str | None = None
    """By default a benchmark's own."""
    limit: int | None = None
    answers: str | None = None
    index: str | Path | None = None
    tools: str = "auto"
    dtype: str = "auto"
    int8: bool = False
    window: int | None = None
    quantize: str | None = None
    columns: Mapping[str, str | None] = field(default_factory=dict)
    shots: int = 0
    shots_from: str | None = None

    def __post_init__(self) -> None:
        if self.task not in (by_likelihood := [*TEXT_READERS, *BENCHMARKS]):
            open_task(self.task, by_likelihood)
        if not self.data and self.task not in HUB_DATA:
            raise GraftError(f"give --data: only {', '.join(HUB_DATA)} have their own")
        if self.tools not in TOOL_CHOICES:
            raise GraftError(f"--tools is one of {', '.join(TOOL_CHOICES)}")
        if self.limit is not None and self.limit < 1:
            raise GraftError("limit must be at least 1")
        if self.window and self.task not in TEXT_READERS:
            raise GraftError(f"--window is for --task {' or '.join(TEXT_READERS)}")
        if self.task in TEXT_READERS and self.columns.keys() - {"text"}:
            raise GraftError(f"the only field for --column in {self.task} is text")
        if self.shots and self.task not in BENCHMARKS:
            raise GraftError(f"--shots is for {', '.join(BENCHMARKS)}")
        if self.shots < bool(self.shots_from):
            raise GraftError("--shots must be at least 1")

    @property
    def source(self) -> str:
        return self.data or HUB_DATA[self.task]

    @cached_property
    def questions(self) -> list[Question]:
        shots = self.shots, self.shots_from
        return BENCHMARKS[self.task].questions(self.source, self.limit, self.columns, *shots)

    @cached_property
    def search(self) -> Search | None:
        return open_index(Path(self.index)).search if self.index else None

    @cached_property
    def selection(self) -> tuple[list[Example], int]:
        """The examples to score, and how many rows made none."""
        task, plain = load_task(task_name(self.task)), 0
        reader = ExampleReader(task, [self.source], self.columns, self.answers)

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
        assistant = Assistant(model, self.dtype, self.int8, scoring=True, quantize=self.quantize)
        for served in [assistant.load_adapter(adapter) for adapter in adapters]:
            with naming_the_column_option():
                result = self._result(assistant, served)
            yield result

    def _result(self, assistant: Assistant, served: ServedModel) -> TaskResult:
        model, tokenizer = assistant.model, assistant.tokenizer
        assistant.multi_lora.select_for_all(served.adapter)
        if benchmark := BENCHMARKS.get(self.task):
            return TaskResult(benchmark.score(model, tokenizer, self.questions), [])
        if read := TEXT_READERS.get(self.task):
            pieces = read(self.source, self.columns.get("text"))
            return TaskResult(perplexity(model, tokenizer, pieces, self.limit, self.window), [])
        task, (examples, left_out) = load_task(task_name(self.task)), self.selection
        return evaluate_task(assistant, served, task, examples, self.search, left_out)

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
