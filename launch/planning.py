"""`graft plan`: the size of a recipe's run, found without tokenizing or downloading its data."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from adapters.config import TRAINING_CONFIGS, SftConfig
from adapters.lora.layers import add_lora
from adapters.tuning.sft import empty_base
from gpt.config import PretrainConfig
from gpt.data.corpus import peek_at_corpus
from gpt.data.shards import find_bin_files, is_prepared
from gpt.errors import GraftError
from gpt.model.shape import Shape
from gpt.model.store import peek_at_model
from gpt.model.transformer import empty_model
from gpt.recipes import check, known_keys, read_recipe, shipped_recipes
from gpt.storage.run_folder import CONFIG_FILE, RESULT, checkpoint_steps
from gpt.train.pretrain import count_steps, run_shape
from gpt.train.sizing.plan import Hardware, Plan, make_plan
from gpt.train.sizing.workload import Workload

Sized = tuple[Workload, int | None]
"""A run, and its steps if they are known."""


def plan_recipe(
    recipe: str, overrides: Sequence[str], card: str | None, ranks: int, command: str | None = None
) -> Plan:
    return make_plan(*size_recipe(recipe, overrides, command), Hardware.named(card, ranks))


def size_recipe(recipe: str, overrides: Sequence[str], command: str | None = None) -> Sized:
    keys = read_recipe(recipe, overrides)
    if (command := command or _command_of(keys)) not in TRAINING_CONFIGS:
        raise GraftError(f"--for is one of {', '.join(TRAINING_CONFIGS)}")
    for section, key in ("run", "dir"), ("data", "path"):  # a plan can do without these
        if isinstance(given := keys.get(section, {}), dict):
            keys[section] = {key: "not given"} | given
    config: Any = check(TRAINING_CONFIGS[command], keys)
    return _fine_tuning(config) if isinstance(config, SftConfig) else _pretraining(config)


def _names(keys: dict[str, Any]) -> Iterator[str]:
    for section, values in keys.items():
        yield section
        yield from (f"{section}.{key}" for key in values if isinstance(values, dict))


def _command_of(keys: dict[str, Any]) -> str:
    """By the keys that only one command takes or, failing those, by what it starts from."""
    given = set(_names(keys))
    pretraining, tuning = (set(known_keys(kind)) for kind in TRAINING_CONFIGS.values())
    if given & (tuning - pretraining):
        return "sft"
    if given & (pretraining - tuning) or "model.base" not in given:
        return "pretrain"
    path = keys["data"]["path"] if "data.path" in given else ""
    if isinstance(path, str) and path and (is_prepared(Path(path)) or find_bin_files(path)):
        return "pretrain"
    raise GraftError("this recipe would suit two commands: add --for sft or --for pretrain")


def _base_shape(name: str) -> Shape:
    """A base that is yet to be trained has the shape of the recipe that will train it."""
    folder = Path(name).expanduser()
    if not ((folder / RESULT).exists() or checkpoint_steps(folder)):
        if (folder / CONFIG_FILE).exists():
            return size_recipe(str(folder / CONFIG_FILE), [])[0].model.shape
        for recipe in shipped_recipes() if not folder.exists() else ():
            if Path(read_recipe(recipe).get("run", {}).get("dir", "")) == folder:
                return size_recipe(recipe, [])[0].model.shape
    return peek_at_model(name).shape


def _pretraining(config: PretrainConfig) -> Sized:
    base = peek_at_model(config.model.base) if config.model.base else None
    vocab_size, tokens = peek_at_corpus(config.data, base.tokenizer if base else None)
    shape, context = run_shape(config, base, vocab_size)
    steps = count_steps(config, context, tokens or 0)
    workload = Workload(empty_model(shape), context, base is None, config, packed=False)
    return workload, steps if tokens or config.train.max_steps else None


def _fine_tuning(config: SftConfig) -> Sized:
    model = empty_base(config, _base_shape(config.model.base))
    if config.method == "lora":
        add_lora(model, config.lora, config.model.base)
    length = min(config.data.max_length, model.shape.context)
    return Workload(model, length, False, config, packed=True), config.train.max_steps
