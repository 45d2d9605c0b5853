"""The commands that run a model: eval, generate, chat and serve."""

import json
import sys
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import graft
from gpt.errors import GraftError
from launch.cli.options import (
    Adapter,
    Columns,
    Dtype,
    Index,
    Int8,
    Model,
    Port,
    Quantize,
    Stop,
    TaskFiles,
    Temperature,
    columns_in,
    sampling_in,
)

if TYPE_CHECKING:
    from adapters.evaluation.comparison import Evaluation


def _evaluation(given: Mapping[str, Any]) -> "Evaluation":
    """What the arguments of `graft eval` ask for, checked."""
    from adapters.evaluation.comparison import Evaluation
    from adapters.task_files import add_task_files

    add_task_files(given["task_files"] or ())
    options = {field.name: given[field.name] for field in fields(Evaluation)}
    options["columns"] = columns_in(given["columns"], "text")
    return Evaluation(**options)


def evaluate(
    model: Model,
    task: Annotated[str, Option(help="perplexity, mmlu, hellaswag, lambada, qa, ./my_task.py...")],
    data: Annotated[
        str | None, Option(help="The text or examples to score on; by default a benchmark's own.")
    ] = None,
    columns: Columns = None,
    shots: Annotated[int, Option(min=0, help="Solved examples before each question.")] = 0,
    shots_from: Annotated[str | None, Option(help="Where to take those from.")] = None,
    adapter: Annotated[list[str] | None, Option(help="Give several to compare them.")] = None,
    task_files: TaskFiles = None,
    versus: Annotated[list[str] | None, Option(help="Another model for the same table.")] = None,
    with_base: Annotated[bool, Option("--with-base", help="Score the model itself too.")] = False,
    limit: Annotated[
        int | None, Option(min=1, help="So many windows, or a sample of examples.")
    ] = None,
    window: Annotated[int | None, Option(min=1, help="Tokens in a window of perplexity.")] = None,
    answers: Annotated[str | None, Option(help="A file with the answers, matched by id.")] = None,
    index: Index = None,
    tools: Annotated[str, Option(help="Calls of tools: auto, none or required.")] = "auto",
    dtype: Annotated[str, Option(help="auto computes in float32; 16 bits are faster.")] = "auto",
    int8: Int8 = False,
    quantize: Quantize = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[Path | None, Option(help="A JSON file for the scores and all answers.")] = None,
) -> None:
    """Score a model or an adapter, or compare several."""
    given = dict(locals())
    from adapters.evaluation.results import check_scores_file, save, show

    if out:
        check_scores_file(out, [name for name in (data, answers, shots_from) if name])
    evaluation = _evaluation(given)
    results = evaluation.compare(model, adapter or [], versus or [], with_base)
    if out:
        save(results, out)
    metrics = {name: result.metrics for name, result in results.items()}
    if as_json:
        print(json.dumps(metrics if len(metrics) > 1 else next(iter(metrics.values()))))
    else:
        show(results)


def _load(given: Mapping[str, Any]) -> graft.Model:
    """With the one adapter, if there is one, which then answers by default."""
    adapters = {"it": given["adapter"]} if given["adapter"] else {}
    options = {name: given[name] for name in ("index", "dtype", "int8", "quantize")}
    return graft.load(given["model"], adapters, task_files=given["task_files"] or (), **options)


def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(show_default=False)] = None,
    source: Annotated[
        str | None, Option("--input", help="Records, or a text file with a prompt on each line.")
    ] = None,
    out: Annotated[Path | None, Option(help="A .jsonl, .csv or .tsv file for --input.")] = None,
    columns: Columns = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt, with no template.")] = False,
    adapter: Adapter = None,
    task_files: TaskFiles = None,
    temperature: Temperature = None,
    top_k: int | None = None,
    top_p: float | None = None,
    max_new_tokens: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: Stop = None,
    seed: int | None = None,
    index: Index = None,
    dtype: Dtype = "auto",
    int8: Int8 = False,
    quantize: Quantize = None,
) -> None:
    """Answer a prompt, or each record of a file. Run it again to resume a file.

    Sampling defaults to the task's.
    """
    given = dict(locals())
    options: dict[str, Any] = sampling_in(given) | {"raw": raw}
    if prompt is not None and not (source or out or columns):
        for piece in _load(given).stream(prompt, **options):
            print(piece, end="", flush=True)
        print()
    elif prompt is None and source and out:
        named = columns_in(columns, "prompt")
        try:
            counts = _load(given).generate_file(
                source, out, columns=named, progress=sys.stderr.isatty(), **options
            )
        except KeyboardInterrupt:
            print("stopped: run the same command to go on", file=sys.stderr)
            raise
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        print(f"{out}: {sum(counts.values()):,} records; finish_reason: {reasons}")
    else:
        raise GraftError("give either a prompt, or --input FILE and --out FILE")


def chat(
    model: Model,
    adapter: Adapter = None,
    task_files: TaskFiles = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: Temperature = None,
    top_k: int | None = None,
    top_p: float | None = None,
    max_new_tokens: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: Stop = None,
    seed: int | None = None,
    index: Index = None,
    dtype: Dtype = "auto",
    int8: Int8 = False,
    quantize: Quantize = None,
) -> None:
    """Chat in the terminal. Ctrl-C stops an answer, /clear starts afresh and Ctrl-D ends."""
    given = dict(locals())
    from launch.cli.terminal_chat import run_chat

    run_chat(_load(given), system, sampling_in(given))


def serve(
    model: Model,
    adapters: Annotated[Path | None, Option(help="A folder with a sub-folder for each.")] = None,
    task_files: TaskFiles = None,
    index: Index = None,
    host: Annotated[str, Option(help="Any but loopback needs GRAFT_KEY set.")] = "127.0.0.1",
    port: Port = 7860,
    dtype: Dtype = "auto",
    int8: Int8 = False,
    quantize: Quantize = None,
    slots: Annotated[int, Option(min=1, help="Answers in one batch, if they fit.")] = 32,
    context: Annotated[int, Option(min=2, help="Tokens for each, up to the model's.")] = 4096,
    compile: Annotated[bool | None, Option(help="By default, unless the model is tiny.")] = None,
    page: Annotated[bool, Option(help="Without it, only the API is served.")] = True,
    note: Annotated[str, Option(help="A line for the top of the page.")] = "",
    browse: Annotated[bool, Option("--browse", help="Open the page in a browser.")] = False,
) -> None:
    """Serve a model and its adapters on one page and an OpenAI-compatible API."""
    given = dict(locals())
    from adapters.task_files import add_task_files
    from serve.server import Settings, serve

    add_task_files(given.pop("task_files") or ())
    serve(Settings(**given))
