"""Scores as a table in the terminal, and as the JSON file of `--out`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from adapters.evaluation.answers import TaskResult
from gpt.storage.files import write_text
from gpt.storage.outputs import check_output

SHOWN_ANSWERS = 3


def check_scores_file(path: Path, inputs: Sequence[str] = ()) -> None:
    """Refuse a `path` that holds anything but what `save` wrote."""

    def is_scores(text: str) -> bool:
        with suppress(AttributeError, TypeError):
            results = json.loads(text).values()
            rows = (row for result in results for row in result["answers"])
            is_table = results and all(one.keys() == {"metrics", "answers"} for one in results)
            return is_table and all(
                row.keys() == {"prompt", "references", "answer"} for row in rows
            )
        return False

    way_on = "it holds no scores that may be replaced, so choose another --out"
    check_output(path, is_scores, way_on, inputs)


def save(results: dict[str, TaskResult], path: Path) -> None:
    """Each one's metrics, and all its answers beside their prompts and references."""
    content = {
        name: {
            "metrics": result.metrics,
            "answers": [
                {"prompt": e.prompt[-1].content, "references": e.answers, "answer": answer}
                for e, answer in result.answers
            ],
        }
        for name, result in results.items()
    }
    check_scores_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(content, indent=2) + "\n")


def cell(metrics: dict[str, float], name: str) -> str:
    if name not in metrics:
        return ""
    if isinstance(metrics[name], int):
        return f"{metrics[name]:,}"
    error = metrics.get(f"{name}_stderr")
    return f"{metrics[name]:,.2f}" + ("" if error is None else f" ± {error:,.2f}")


def metric_names(columns: Sequence[dict[str, float]]) -> list[str]:
    names = dict.fromkeys(name for metrics in columns for name in metrics)
    return [name for name in names if not name.endswith("_stderr")]


def show(results: dict[str, TaskResult]) -> None:
    first, table = next(iter(results.values())), Table("")
    for name in results:
        table.add_column(Text(name), justify="right")
    for metric in metric_names([result.metrics for result in results.values()]):
        table.add_row(Text(metric), *(cell(result.metrics, metric) for result in results.values()))
    Console().print(table)
    width = max(map(len, [*results, "reference"])) + 2
    for index, (example, _) in enumerate(first.answers[:SHOWN_ANSWERS]):
        print(f"\n{'prompt':{width}}{example.prompt[-1].content[-200:]!r}")
        print(f"{'reference':{width}}{example.answers[0]!r}")
        for name, result in results.items():
            print(f"{name:{width}}{result.answers[index][1]!r}")
