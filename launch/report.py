"""A pipeline's report: time, curves, scores and samples, as one Markdown file."""

import json
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

from adapters.config import TRAINING_CONFIGS
from adapters.evaluation.results import SHOWN_ANSWERS, cell, metric_names
from gpt.storage.files import write_text
from gpt.storage.run_folder import PLOT_FILE, read_metrics


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def _training(run: Path, folder: Path) -> Iterator[str]:
    rows = read_metrics(run)
    best = min(row["val_loss"] for row in rows if "val_loss" in row)
    steps, tokens = rows[-1]["step"], rows[-1]["tokens"]
    yield f"{steps:,} steps, {tokens:,} tokens; best validation loss {best:.4f}."
    yield f"![The loss curve]({quote(os.path.relpath(run / PLOT_FILE, folder))})"


def _scores(path: Path) -> Iterator[str]:
    results = json.loads(path.read_bytes())
    columns = [result["metrics"] for result in results.values()]
    rows = [[name, *(cell(metrics, name) for metrics in columns)] for name in metric_names(columns)]
    yield _table(["", *results], rows)
    for index, shown in enumerate(next(iter(results.values()))["answers"][:SHOWN_ANSWERS]):
        texts = [("prompt", shown["prompt"][-300:]), ("reference", shown["references"][0])]
        texts += [(name, result["answers"][index]["answer"]) for name, result in results.items()]
        # Indented and on one line each, no text can become markup.
        yield "\n".join(f"    {name}: {text!r}" for name, text in texts)


def write_report(
    path: Path, stages: Sequence[tuple[str, str, Path | None]], seconds: dict[str, float]
) -> None:
    """Each stage is its name, its command and its output."""
    times = [*seconds.items(), ("all", sum(seconds.values()))]
    parts = [
        "# Report",
        _table(["stage", "time"], [[name, str(timedelta(seconds=round(s)))] for name, s in times]),
    ]
    for name, command, output in stages:
        if output and command in TRAINING_CONFIGS:
            parts += [f"## {name}", *_training(output, path.parent)]
        elif output and command == "eval":
            parts += [f"## {name}", *_scores(output)]
    write_text(path, "\n\n".join(parts) + "\n")
