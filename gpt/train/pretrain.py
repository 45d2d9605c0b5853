"""Pretraining: the trainer on windows of a corpus."""

from pathlib import Path

import torch

from gpt.config import PretrainConfig
from gpt.data.corpus import open_corpus
from gpt.data.windows import WindowFeed
from gpt.errors import GraftError
from gpt.generate.request import continuation_prompt
from gpt.model.loading.lazy import DeferredInit, LazyWeights
from gpt.model.shape import DERIVED, Shape
from gpt.model.store import StoredModel, describe_model, open_model
from gpt.model.transformer import GPT, empty_model
from gpt.notes import say
from gpt.train.job import Job
from gpt.train.logging.saved_config import requested_shape, saved_model_keys
from gpt.train.resuming.checkpoints import Progress
from gpt.train.run import train


def _unmet_requests(config: PretrainConfig, base: Shape) -> dict[str, str]:
    """A description of each `model` key that asks for something other than what the base has."""
    actual = base.model_dump(mode="json") | {name: getattr(base, name) for name in DERIVED}
    return {
        key: f"model.{key} is {value}, but {config.model.base} has {actual[key]}"
        for key, value in requested_shape(config.model).items()
        if key != "dropout" and value is not None
        if (value > actual[key] if key == "context" else value != actual[key])
    }


def _check_requests(config: PretrainConfig, base: Shape) -> None:
    """A run that exists goes on with its own recipe, even if a key of that never had an effect."""
    asked = requested_shape(config.model)
    saved = [saved_model_keys(run) for run in (config.run.dir, Path(config.model.base or ""))]
    unmet = [
        description
        for key, description in _unmet_requests(config, base).items()
        if not any(keys.get("base") and keys.get(key) == asked[key] for keys in saved)
    ]
    if unmet:
        preset = " and model.preset" * bool(config.model.preset)
        raise GraftError(
            f"{'; '.join(unmet[:3])}. A base keeps its shape: leave out such keys{preset}, "
            "or model.base"
        )


def run_shape(
    config: PretrainConfig, base: StoredModel | None, vocab_size: int
) -> tuple[Shape, int]:
    """The model's shape and the length of its training windows.

    Of a base, only the dropout can change, and the windows can be shorter than its context.
    """
    if base is None:
        return config.model.shape(vocab_size), config.model.context
    _check_requests(config, base.shape)
    shape = base.shape.model_copy(update={"dropout": config.model.dropout})
    return shape, min(config.model.context, shape.context)


def count_steps(config: PretrainConfig, context: int, corpus_tokens: int) -> int:
    settings = config.train
    if settings.batch_tokens % context:
        raise GraftError(
            f"train.batch_tokens ({settings.batch_tokens}) must be a multiple of "
            f"model.context ({context})"
        )
    return settings.max_steps or max(
        1, int(settings.epochs * corpus_tokens / settings.batch_tokens)
    )


def _initial_model(shape: Shape, base: StoredModel | None, stage: int) -> tuple[GPT, LazyWeights]:
    if base:
        model = empty_model(shape)
        return model, base.weights_for(model)
    if stage < 3:  # every rank will hold it whole, and so need not draw it more than once
        return GPT(shape).initialise(), {}
    deferred = DeferredInit()
    with deferred.recording():
        model = GPT(shape).initialise()
    return model, deferred.weights_of(model)


def pretraining_job(config: PretrainConfig) -> Job:
    base = open_model(config.model.base) if config.model.base else None
    corpus = open_corpus(config.data, base.tokenizer if base else None)
    tokenizer, settings = corpus.tokenizer, config.train
    shape, context = run_shape(config, base, tokenizer.vocab_size)
    if base and (unmet := _unmet_requests(config, base.shape)):
        say(f"as before, the base's shape is used: {'; '.join(unmet.values())}")
    steps = count_steps(config, context, corpus.train_tokens)
    feed = WindowFeed(corpus, context, settings.batch_tokens, settings.eval_tokens, config.run.seed)
    torch.manual_seed(config.run.seed)
    model, weights = _initial_model(shape, base, config.zero.stage)
    return Job(
        model=model,
        weights=weights,
        tokenizer=tokenizer,
        feed=feed,
        steps=steps,
        sequence_length=context,
        from_scratch=base is None,
        packed=False,
        identity={
            "model": shape.model_dump() | {"context": context, "base": base and base.fingerprint},
            "data": {"fingerprint": corpus.fingerprint, "tokenizer": tokenizer.fingerprint},
        },
        describe=lambda folder, _: describe_model(folder, shape, tokenizer),
        sample_prompts=[continuation_prompt(tokenizer, text) for text in settings.sample_prompts],
    )


def pretrain(config: PretrainConfig) -> Progress:
    return train(lambda: pretraining_job(config), config)
