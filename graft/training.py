"""Training and scoring."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Keys = Mapping[str, Any] | Sequence[str]
Examples = Iterable[Mapping[str, Any]]
Columns = Mapping[str, str | None]
"""A field's column, as in `data.columns`."""
TaskFiles = str | Path | Sequence[str | Path]


@contextmanager
def running(progress: bool) -> Iterator[None]:
    from gpt.notes import shows_bars

    before = shows_bars.set(progress)
    try:
        yield
    finally:
        shows_bars.reset(before)


def pretrain(recipe: str | Path, keys: Keys = (), *, progress: bool = True) -> Path:
    """Train a model on text, or resume that. Returns the run's folder.

    `recipe` is a YAML file or a shipped name, and `keys` overrides it: `{"run.dir": ...}`.
    """
    from gpt.config import PretrainConfig
    from gpt.recipes import load_config

    config = load_config(PretrainConfig, str(recipe), keys)
    from gpt.storage.outputs import reading_from
    from gpt.train.pretrain import pretrain

    with running(progress), reading_from(str(recipe)):
        pretrain(config)
    gc.collect()  # DeepSpeed's hooks would keep the model on the GPU
    return config.run.dir


def sft(
    recipe: str | Path,
    keys: Keys = (),
    *,
    examples: Examples | None = None,
    validation: Examples | None = None,
    progress: bool = True,
) -> Path:
    """Fine-tune an adapter or a whole model, or resume that. Returns the run's folder.

    `examples` (dicts, a `datasets.Dataset` or a DataFrame) take the place of `data.path`, and
    `validation` that of `data.validation`.
    """
    from adapters.config import SftConfig
    from adapters.tuning.in_memory import as_source
    from gpt.recipes import as_overrides, load_config

    for key, given in ("data.path", examples), ("data.validation", validation):
        if given is not None:
            keys = dict(as_overrides(keys)) | {key: as_source(given)}
    config = load_config(SftConfig, str(recipe), keys)
    from adapters.tuning.sft import fine_tune
    from gpt.storage.outputs import reading_from

    with running(progress), reading_from(str(recipe), *config.data.validation or ()):
        fine_tune(config)
    gc.collect()
    return config.run.dir


def evaluate(
    model: str | Path,
    task: str | Path,
    data: str | Path | Examples | None = None,
    *,
    adapter: str | Path | None = None,
    columns: Columns | None = None,
    limit: int | None = None,
    shots: int = 0,
    shots_from: str | Path | Examples | None = None,
    task_files: TaskFiles = (),
    progress: bool = True,
    **options: Any,
) -> dict[str, float]:
    """The metrics of `graft eval --json`. `options` are its other ones, such as `dtype`."""
    from adapters.evaluation.comparison import Evaluation
    from adapters.task_files import add_task_files
    from adapters.tuning.in_memory import as_source

    add_task_files(task_files)
    source, solved = (None if given is None else as_source(given) for given in (data, shots_from))
    evaluation = Evaluation(
        str(task), source, limit, columns=columns or {}, shots=shots, shots_from=solved, **options
    )
    with running(progress):
        (result,) = evaluation.score(str(model), [str(adapter) if adapter else None])
    return result.metrics
