"""`graft eval`: one task on several models and adapters, and the table of their results."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from adapters.assistant import BASE, Assistant
from adapters.evaluation import TaskResult, evaluate_task
from adapters.examples import read_entries
from adapters.tasks import load_task, task_names
from gpt.errors import GraftError
from gpt.evaluation.benchmarks import lambada, multiple_choice
from gpt.evaluation.perplexity import perplexity

SHOWN_ANSWERS = 3
LIKELIHOOD_TASKS = {
    "perplexity": perplexity,
    "lambada": lambada,
    "hellaswag": multiple_choice,
    "multiple-choice": multiple_choice,
}


def score(
    model: str,
    adapters: Sequence[str | None],
    task_name: str,
    data: str,
    limit: int | None,
    dtype: str,
) -> Iterator[TaskResult]:
    """A result for each adapter; None stands for the model itself."""
    if task_name not in (names := [*LIKELIHOOD_TASKS, *task_names()]):
        raise GraftError(f"there is no task called {task_name}; choose from {', '.join(names)}")
    assistant = Assistant(model, dtype)
    for voice in [assistant.load_voice(adapter) for adapter in adapters]:
        if measure := LIKELIHOOD_TASKS.get(task_name):
            assistant.switchboard.select_for_all(voice.adapter)
            yield TaskResult(measure(assistant.model, assistant.tokenizer, data, limit), [])
        else:
            task = load_task(task_name)
            yield evaluate_task(assistant, voice, task, read_entries(task, [data]), limit)


def compare(
    model: str,
    adapters: Sequence[str],
    others: Sequence[str],
    task: str,
    data: str,
    limit: int | None,
    dtype: str,
) -> dict[str, TaskResult]:
    """One adapter is scored alone. In a comparison the base is scored too."""
    chosen: list[str | None] = [*adapters]
    if len(adapters) != 1 or others:
        chosen.insert(0, None)
    results = list(score(model, chosen, task, data, limit, dtype))
    for other in others:
        results += score(other, [None], task, data, limit, dtype)
    paths = [name or BASE for name in (*chosen, *others)]
    short = [Path(path).name for path in paths]
    return dict(zip(short if len(set(short)) == len(short) else paths, results, strict=True))


def _cell(metrics: dict[str, float], name: str) -> str:
    if isinstance(metrics[name], int):
        return f"{metrics[name]:,}"
    error = metrics.get(f"{name}_stderr")
    return f"{metrics[name]:,.2f}" + ("" if error is None else f" ± {error:,.2f}")


def show(results: dict[str, TaskResult]) -> None:
    first, table = next(iter(results.values())), Table("")
    for name in results:
        table.add_column(Text(name), justify="right")
    for metric in (name for name in first.metrics if not name.endswith("_stderr")):
        table.add_row(Text(metric), *(_cell(result.metrics, metric) for result in results.values()))
    Console().print(table)
    width = max(map(len, [*results, "reference"])) + 2
    for index, (example, _) in enumerate(first.answers[:SHOWN_ANSWERS]):
        print(f"\n{'prompt':{width}}{example.prompt[-1].content[-200:]!r}")
        print(f"{'reference':{width}}{example.answers[0]!r}")
        for name, result in results.items():
            print(f"{name:{width}}{result.answers[index][1]!r}")
