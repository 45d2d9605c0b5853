"""The options that several commands have."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gpt.errors import GraftError

Recipe = Annotated[str, Option("--config", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", show_default=False)]
LocalRank = Annotated[int, Option("--local_rank", hidden=True)]  # deepspeed passes it
Model = Annotated[str, Argument(help="A run folder, a model folder or a Hugging Face id.")]
Adapter = Annotated[str | None, Option(help="An adapter's folder or run folder.")]
Dtype = Annotated[
    str, Option(help="float32, bfloat16, float16, or auto for the fastest, which may round.")
]
Index = Annotated[Path | None, Option(help="A folder from graft index, for grounded answers.")]
Quantize = Annotated[str | None, Option(help="nf4 for 4-bit weights, or int8.")]
Int8 = Annotated[bool, Option("--int8", help="8-bit weights: smaller, and a little less exact.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")]
TaskFiles = Annotated[
    list[Path] | None,
    Option("--task-file", help="The Python file of an adapter's task, if that is not installed."),
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=COLUMN", help="A field's column, as in data.columns."),
]
Temperature = Annotated[float | None, Option(help="0 takes the likeliest token.")]
Stop = Annotated[list[str] | None, Option(help="End before this text.")]


def columns_in(options: Sequence[str] | None, bare_field: str) -> dict[str, str | None]:
    """A column's name alone is that of `bare_field`."""
    columns: dict[str, str | None] = {}
    for option in options or ():
        field, column = option.split("=", 1) if "=" in option else (bare_field, option)
        if field in columns:
            raise GraftError(f"--column names two columns for {field}")
        columns[field] = None if column == "null" else column
    return columns


def sampling_in(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that are fields of `Sampling`."""
    from gpt.generate.sampling import Sampling

    return {name: value for name, value in given.items() if name in vars(Sampling())}
