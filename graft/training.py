"""Training and scoring."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Keys = Mapping[str, Any] | Sequence[str]
Examples = Iterable[Mapping[str, Any]]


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
    recipe: str | Path, keys: Keys = (), *, examples: Examples | None = None, progress: bool = True
) -> Path:
    """Fine-tune an adapter or a whole model, or resume that. Returns the run's folder.

    `examples` (dicts, a `datasets.Dataset` or a DataFrame) take the place of `data.path`.
    """
    from adapters.config import SftConfig
    from gpt.recipes import as_overrides, load_config

    if examples is not None:
        from adapters.tuning.in_memory import as_file

        keys = dict(as_overrides(keys)) | {"data.path": as_file(examples)}
    config = load_config(SftConfig, str(recipe), keys)
    from adapters.tuning.sft import fine_tune
    from gpt.storage.outputs import reading_from

    with running(progress), reading_from(str(recipe)):
        fine_tune(config)
    gc.collect()
    return config.run.dir


def evaluate(
    model: str | Path,
    task: str,
    data: str | Path | Examples,
    *,
    adapter: str | Path | None = None,
    limit: int | None = None,
    index: str | Path | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[str, float]:
    """The metrics of `graft eval --json`. `options` are its other ones, such as `dtype`."""
    from adapters.evaluation.comparison import Evaluation
    from adapters.tuning.in_memory import as_file

    source = str(data if isinstance(data, str | Path) else as_file(data))
    evaluation = Evaluation(task, source, limit, index=index, **options)
    with running(progress):
        (result,) = evaluation.score(str(model), [str(adapter) if adapter else None])
    return result.metrics
