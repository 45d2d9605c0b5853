"""A run's `config.yaml`: the recipe, with everything filled in, that gives the same run again."""

from pathlib import Path
from typing import Any

import yaml

from gpt.config import ModelConfig, PretrainConfig, RunConfig
from gpt.data.sources.parts import without_secrets
from gpt.model.shape import Shape
from gpt.notes import say
from gpt.storage.outputs import write_output
from gpt.storage.run_folder import CONFIG_FILE, IDENTITY_FILE
from gpt.train.job import Job


def requested_shape(model: ModelConfig) -> dict[str, Any]:
    """What the user set. A preset is a whole shape, which takes in the defaults."""
    keys = model.model_fields_set | (
        Shape.model_fields.keys() - {"vocab_size"} if model.preset else set()
    )
    return model.model_dump(mode="json", include=keys & Shape.model_fields.keys())


def _parse(text: str | bytes) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None


def _dump(keys: Any) -> str:
    return yaml.safe_dump(keys, sort_keys=False)


def save_config(config: RunConfig, job: Job) -> dict[str, Any]:
    """Returns the keys as they were saved."""
    keys = config.model_dump(mode="json")
    for name in filter(keys["data"].get, ("path", "validation")):
        keys["data"][name] = [without_secrets(path) for path in keys["data"][name]]
    if job.from_scratch:
        keys["model"]["vocab_size"] = job.model.shape.vocab_size
    elif isinstance(config, PretrainConfig):  # the base's shape, where the defaults would mislead
        shape = job.model.shape.model_dump(mode="json") | {"context": job.sequence_length}
        keys["model"] |= shape | requested_shape(config.model)

    def is_as_saved(text: str) -> bool:
        return isinstance(old := _parse(text), dict) and "zero" in old and _dump(old) == text

    write_output(config.run.dir / CONFIG_FILE, _dump(keys), say, is_as_saved)
    return keys


def saved_model_keys(run: Path) -> dict[str, Any]:
    """The `model` section that the run in this folder was started with, if there is one."""
    path = run / CONFIG_FILE
    keys = _parse(path.read_bytes()) if path.is_file() and (run / IDENTITY_FILE).exists() else None
    return keys["model"] if isinstance(keys, dict) and isinstance(keys.get("model"), dict) else {}
