"""The `graft` command. Each command imports what it needs, so that `--help` answers at once."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import graft
from launch.cli import inference
from launch.cli.options import LocalRank, Model, Overrides, Port, Recipe
from launch.exits import exiting_as_signalled, exiting_cleanly

app = Typer(
    help="Train a GPT, graft LoRA adapters onto it, and serve them all from one page.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
adapters_app = Typer(help="List, inspect, merge and bind adapters.", no_args_is_help=True)
app.add_typer(adapters_app, name="adapters")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("graft", version("graft-gpt"))
        raise Exit


@app.callback()
def main_options(
    version: Annotated[bool, Option("--version", callback=_print_version)] = False,
) -> None:
    pass


@app.command()
def demo(
    serve: Annotated[bool, Option(help="Open the page afterwards.")] = True,
    folder: Annotated[Path, Option("--dir", help="Where to keep the runs.")] = Path("runs/demo"),
    port: Port = 7860,
) -> None:
    """Train a toy model and three adapters, with no download and no GPU."""
    from launch.demo import run_demo
    from launch.pipeline import Pipeline

    run_demo(Pipeline(app, "demo", [f"dir={folder}", f"vars.port={port}"]), serve=serve)


@app.command(hidden=True)
def toy_data(out: Annotated[Path, Option()]) -> None:
    """Write the demo's data, and the examples for its page."""
    from launch.toy_data import write_toy_data

    write_toy_data(out)


@app.command()
def run(
    pipeline: Annotated[str, Argument(help="A YAML file, or demo, adapters, 3080ti or 8gpu.")],
    overrides: Overrides = None,
    serve: Annotated[bool, Option(help="Go on to its serve stage, if it has one.")] = True,
) -> None:
    """Go from raw data to a served model. Run it again to resume."""
    from launch.pipeline import Pipeline

    stages = Pipeline(app, pipeline, overrides or [])
    stages.work()
    print(f"\nthe report is {stages.report()}", flush=True)
    if serve:
        stages.serve()


@app.command()
def prepare(
    sources: Annotated[list[str], Argument(help="Files, folders, globs, URLs or hf:OWNER/NAME.")],
    out: Annotated[Path, Option(help="The folder for the shards.")],
    tokenizer: Annotated[str, Option(help="gpt2, char, a model folder or a hub id.")] = "gpt2",
    weight: Annotated[list[float] | None, Option(help="Once for each source, to mix them.")] = None,
    column: Annotated[str | None, Option(help="The column that holds the text.")] = None,
    val_fraction: Annotated[float, Option(help="The share to hold out.")] = 0.01,
    max_tokens: Annotated[int | None, Option(min=1, help="Stop after this many.")] = None,
) -> None:
    """Tokenize text into shards. Run it again to resume."""
    from gpt.data.prepare import Preparation, prepare
    from gpt.data.shards import open_shards
    from gpt.tokenizer import load_tokenizer

    chosen = None if tokenizer == "char" else load_tokenizer(tokenizer)
    prepare(Preparation(sources, chosen, weight, val_fraction, column, max_tokens), out)
    corpus = open_shards(out)
    val = sum(len(split.val) for split in corpus.splits)
    print(f"{out}: {corpus.train_tokens:,} training and {val:,} validation tokens")


@app.command()
def plan(
    config: Recipe,
    overrides: Overrides = None,
    card: Annotated[
        str | None, Option(help="3080ti, h100, 20gb, cpu...; by default this machine's.")
    ] = None,
    gpus: Annotated[int, Option(min=1, help="The number of ranks.")] = 1,
    command: Annotated[
        str | None, Option("--for", help="pretrain or sft, if the recipe would suit both.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say what a run needs before starting it: tokens, memory and time."""
    from launch.planning import plan_recipe

    result = plan_recipe(config, overrides or [], card, gpus, command)
    print(json.dumps(vars(result)) if as_json else result.report())


@app.command()
def pretrain(config: Recipe, overrides: Overrides = None, local_rank: LocalRank = 0) -> None:
    """Train a model on text. Run it again to resume."""
    with exiting_as_signalled():
        graft.pretrain(config, overrides or [], progress=False)


@app.command()
def sft(
    config: Recipe,
    overrides: Overrides = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the data.")] = False,
    local_rank: LocalRank = 0,
) -> None:
    """Fine-tune an adapter or a whole model on examples. Run it again to resume."""
    if dry_run:
        from adapters.tuning.sft import dry_run as describe

        print(describe(config, overrides or []))
        return
    with exiting_as_signalled():
        graft.sft(config, overrides or [], progress=False)


app.command("eval")(inference.evaluate)
app.command()(inference.generate)
app.command()(inference.chat)
app.command()(inference.serve)


@app.command("index")
def make_index(
    sources: Annotated[list[str], Argument(help="Documents, tables, JSON or folders.")],
    out: Annotated[Path, Option(help="The folder for the index.")],
    column: Annotated[str | None, Option(help="The column that holds the text.")] = None,
    hybrid: Annotated[bool, Option("--hybrid", help="Rank by meaning too.")] = False,
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2",
) -> None:
    """Index documents for grounded answers. Run it again to pick up changes."""
    from adapters.retrieval.store import build_index

    index = build_index(sources, out, embedding_model if hybrid else None, column)
    print(f"{out}: {len(index.table):,} passages")


@app.command()
def export(
    model: Model,
    kind: Annotated[str, Option("--format", help="hf, gguf or space.")],
    out: Annotated[Path, Option(help="A new folder or file.")],
    adapter: Annotated[
        str | None, Option(help="An adapter, or for a space a folder of them.")
    ] = None,
    index: Annotated[Path | None, Option(help="An index for a space to hold.")] = None,
    merge: Annotated[bool, Option("--merge/--separate", help="The adapter and its base.")] = True,
    dtype: Annotated[
        str, Option(help="float32, bfloat16, float16 or, for gguf, q8_0 or q4_0.")
    ] = "float32",
) -> None:
    """Write a model for transformers, vLLM, llama.cpp or a Hugging Face Space."""
    if kind == "space":
        from serve.space import export_space

        export_space(model, adapter, index, out)
    else:
        from adapters.publish.export import export

        export(model, adapter, kind, out, dtype, merge=merge)
    print(f"wrote {out}")


@app.command()
def push(
    path: Annotated[Path, Argument(help="A run, a model, an adapter or an exported space.")],
    repo_id: str,
    public: Annotated[bool, Option("--public", help="Let everyone see it.")] = False,
    data_licence: Annotated[str | None, Option(help="Your data's licence, for the card.")] = None,
) -> None:
    """Upload to the Hugging Face hub, privately unless asked otherwise."""
    from adapters.publish.push import push

    print(f"pushed to {push(path, repo_id, public, data_licence)}")


@adapters_app.command("list")
def list_adapters(folder: Path) -> None:
    """Show the adapters in a folder."""
    from adapters.lora.store import adapter_folders, open_adapter

    for adapter in map(open_adapter, adapter_folders(folder)):
        manifest = adapter.manifest
        scores = "".join(f"  {name} {value:.3f}" for name, value in manifest.scores.items())
        print(
            f"{adapter.name:20} {manifest.task:14} rank {adapter.rank}  "
            f"on {manifest.base_name}{scores}"
        )


@adapters_app.command()
def inspect(adapter: str) -> None:
    """Print an adapter's manifest and LoRA settings."""
    from dataclasses import asdict

    from adapters.lora.store import open_adapter

    stored = open_adapter(adapter)
    lora = {key: value for key, value in stored.peft_config.items() if value}
    print(json.dumps(asdict(stored.manifest) | {"peft": lora}, indent=2))


@adapters_app.command()
def merge(
    adapters: list[str],
    out: Annotated[Path, Option(help="A new folder.")],
    base: Annotated[str | None, Option(help="Merge into this model, giving a model.")] = None,
    weight: Annotated[list[float] | None, Option(help="Once for each; equal by default.")] = None,
) -> None:
    """Merge adapters by weight into one, or into their base."""
    from adapters.lora.merge import merge_adapters

    merge_adapters(adapters, weight, base, out)
    print(f"wrote {out}")


@adapters_app.command()
def bind(
    adapter: str,
    base: Annotated[str, Option(help="The model that the copy is to run on.")],
    out: Annotated[Path, Option(help="A new folder.")],
) -> None:
    """Copy an adapter for use on a base other than the one that it names."""
    from adapters.lora.merge import bind_adapter

    bind_adapter(adapter, base, out)
    print(f"wrote {out}")


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    with exiting_cleanly():
        app(arguments, prog_name="graft")
