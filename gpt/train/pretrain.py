"""Pretraining: the trainer on windows of a corpus."""

import torch

from gpt.config import PretrainConfig
from gpt.data.corpus import open_corpus
from gpt.data.windows import WindowFeed
from gpt.errors import GraftError
from gpt.generate.request import continuation_prompt
from gpt.model.shape import Shape
from gpt.model.store import StoredModel, describe_model, open_model
from gpt.model.transformer import GPT
from gpt.train.checkpoints import Progress
from gpt.train.job import Job
from gpt.train.run import train


def run_shape(
    config: PretrainConfig, base: StoredModel | None, vocab_size: int
) -> tuple[Shape, int]:
    """The model's shape and the length of its training windows.

    Of a base, only the dropout can change, and the windows can be shorter than its context.
    """
    if base is None:
        return config.model.shape(vocab_size), config.model.context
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


def pretraining_job(config: PretrainConfig) -> Job:
    base = open_model(config.model.base) if config.model.base else None
    corpus = open_corpus(config.data, base.tokenizer if base else None)
    tokenizer, settings = corpus.tokenizer, config.train
    shape, context = run_shape(config, base, tokenizer.vocab_size)
    steps = count_steps(config, context, corpus.train_tokens)
    feed = WindowFeed(corpus, context, settings.batch_tokens, settings.eval_tokens, config.run.seed)
    torch.manual_seed(config.run.seed)
    return Job(
        model=base.load(shape=shape) if base else GPT(shape).initialise(),
        tokenizer=tokenizer,
        feed=feed,
        steps=steps,
        sequence_length=context,
        from_scratch=base is None,
        fixed_shapes=True,
        identity={
            "model": shape.model_dump() | {"context": context, "base": base and base.fingerprint},
            "data": {"fingerprint": corpus.fingerprint, "tokenizer": tokenizer.fingerprint},
        },
        describe=lambda folder, _: describe_model(folder, shape, tokenizer),
        sample_prompts=[continuation_prompt(tokenizer, text) for text in settings.sample_prompts],
    )


def pretrain(config: PretrainConfig) -> Progress:
    return train(lambda: pretraining_job(config), config)
