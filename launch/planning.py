"""`graft plan`: the size of a recipe's run, found without tokenizing or downloading its data."""

from collections.abc import Sequence

from adapters.config import SftConfig
from adapters.lora import add_lora
from gpt.config import PretrainConfig
from gpt.data.corpus import peek_at_corpus
from gpt.model.store import open_model
from gpt.model.transformer import empty_model
from gpt.train.plan import Plan, make_plan
from gpt.train.pretrain import count_steps, run_shape
from gpt.train.sizing import Workload
from launch.recipes import check, read_recipe


def plan_recipe(recipe: str, overrides: Sequence[str], card: str | None, ranks: int) -> Plan:
    keys = read_recipe(recipe, overrides)
    if keys.keys() & (SftConfig.model_fields.keys() - PretrainConfig.model_fields.keys()):
        return make_plan(*_fine_tuning(check(SftConfig, keys)), card, ranks)
    return make_plan(*_pretraining(check(PretrainConfig, keys)), card, ranks)


def _pretraining(config: PretrainConfig) -> tuple[Workload, int | None]:
    base = open_model(config.model.base) if config.model.base else None
    vocab_size, tokens = peek_at_corpus(config.data, base.tokenizer if base else None)
    shape, context = run_shape(config, base, vocab_size)
    steps = count_steps(config, context, tokens or 0)
    workload = Workload(empty_model(shape), context, base is None, config)
    return workload, steps if tokens or config.train.max_steps else None


def _fine_tuning(config: SftConfig) -> tuple[Workload, int | None]:
    model = empty_model(open_model(config.model.base).shape)
    if config.method == "lora":
        add_lora(model, config.lora, config.model.base)
    length = min(config.data.max_length, model.shape.context)
    return Workload(model, length, False, config), config.train.max_steps
