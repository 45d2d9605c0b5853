"""Supervised fine-tuning: the trainer on a task's examples, of an adapter or of every weight."""

from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from adapters.answering.fitting import Fitter
from adapters.config import SftConfig
from adapters.lora import layers as lora
from adapters.manifest import Manifest, Template, read_manifest, template_of
from adapters.task_files import open_task, task_name
from adapters.tuning.dataset import Dataset, ExampleFeed, load_dataset
from gpt.data.batches import Row
from gpt.data.sources.parts import public_name
from gpt.model.loading.compressed import Nf4Linear, replace_linears
from gpt.model.shape import Shape
from gpt.model.store import WEIGHTS_FILE, StoredModel, describe_model, open_model
from gpt.model.transformer import GPT, empty_model
from gpt.notes import listed, say
from gpt.recipes import Overrides, load_config
from gpt.storage.files import DamagedFileError
from gpt.storage.run_folder import checkpoint_folder, checkpoint_steps
from gpt.train.job import Job
from gpt.train.ranks.world import join_world
from gpt.train.resuming.checkpoints import Progress
from gpt.train.resuming.identity import saved_rate
from gpt.train.run import train

TEST_FILE = "test.jsonl"
SAMPLES = 2


class Tuning(NamedTuple):
    """What a run starts from."""

    config: SftConfig
    """With the defaults that depend on the base and the data filled in."""
    base: StoredModel
    template: Template
    dataset: Dataset


def _begun_with(run: Path) -> Manifest | None:
    """A run keeps its template, whatever the defaults and its base's files have become."""
    for step in checkpoint_steps(run):
        with suppress(DamagedFileError):
            return read_manifest(checkpoint_folder(run, step))
    return None


def open_tuning(config: SftConfig) -> Tuning:
    base = open_model(config.model.base)
    manifest = _begun_with(config.run.dir) or read_manifest(base.folder)
    template = template_of(manifest, base.tokenizer).thinking(False)
    fitter = Fitter(template, base.tokenizer, min(config.data.max_length, base.shape.context))
    dataset = load_dataset(open_task(config.task), config.data, fitter, config.run.seed)
    config = config.with_rate_for(base.shape, saved_rate(config.run.dir)).with_batch_for(
        dataset.tokens
    )
    return Tuning(config, base, template.thinking(dataset.has_reasoning), dataset)


def _prompt_of(row: Row) -> list[int]:
    return row.tokens[: row.scored.argmax() + 1].tolist()


def empty_base(config: SftConfig, shape: Shape) -> GPT:
    # The dropout of pretraining was set for that corpus; an adapter has its own.
    model = empty_model(shape.model_copy(update={"dropout": 0.0}))
    if config.model.quantize:
        replace_linears(model, Nf4Linear)
    return model


def fine_tuning_job(tuning: Tuning) -> Job:
    config, base, template, dataset = tuning
    settings, fingerprint = config.train, base.fingerprint
    say(dataset.summary)
    say(dataset.columns)
    feed = ExampleFeed(dataset, settings.batch_tokens, settings.eval_tokens, config.run.seed)
    model = empty_base(config, base.shape)
    weights = base.weights_for(model)
    base_name, is_lora = public_name(config.model.base), config.method == "lora"
    torch.manual_seed(config.run.seed)
    if is_lora:
        peft_config, weights = lora.add_lazy_lora(model, weights, config.lora, base_name)
    # In the base's name, since a key of its own would not be missed in a run from before it.
    quantized = f" with model.quantize={config.model.quantize}" * bool(config.model.quantize)

    def describe(folder: Path, progress: Progress) -> None:
        if is_lora:
            peft_config.save_pretrained(folder)
        else:
            describe_model(folder, base.shape, base.tokenizer)
        data = {"sources": list(map(public_name, config.data.path)), "examples": len(dataset.train)}
        is_scored = progress.best_step == progress.step and progress.best_val_loss is not None
        scores: dict[str, Any] = {"val_loss": progress.best_val_loss} if is_scored else {}
        facts = base_name, fingerprint, data, scores, dataset.labels
        Manifest(task_name(config.task), template, *facts).write(folder)
        dataset.profile.write(folder)

    return Job(
        model=model,
        weights=weights,
        tokenizer=base.tokenizer,
        feed=feed,
        steps=settings.max_steps or feed.steps_in(settings.epochs),
        sequence_length=max(row.length for row in dataset.train + dataset.validation),
        from_scratch=False,
        packed=True,
        identity={
            "task": task_name(config.task),
            "method": config.method,
            "model": {"base": fingerprint + quantized},
            "data": {"fingerprint": dataset.fingerprint},
            "lora": config.lora.model_dump() if is_lora else None,
        },
        describe=describe,
        sample_prompts=[_prompt_of(row) for row in dataset.validation[:SAMPLES]],
        run_files={TEST_FILE: dataset.test_records},
        weights_file=lora.WEIGHTS_FILE if is_lora else WEIGHTS_FILE,
        stored_name=lora.stored_name if is_lora else str,
    )


def fine_tune(config: SftConfig) -> Progress:
    with join_world().together():
        tuning = open_tuning(config)
    return train(lambda: fine_tuning_job(tuning), tuning.config)


def dry_run(recipe: str, overrides: Overrides) -> str:
    """What a run would train on, without loading the model or writing anything."""
    config, base, _, dataset = open_tuning(load_config(SftConfig, recipe, overrides))
    settings, lengths = config.train, [row.length for row in dataset.train]
    feed = ExampleFeed(dataset, settings.batch_tokens, None, config.run.seed)
    row = dataset.train[0]
    marked = zip(row.tokens.tolist(), [False, *row.scored], strict=True)
    runs = groupby(marked, lambda pair: pair[1])
    shown = ((trained, base.tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return "\n".join(
        [
            dataset.summary,
            dataset.columns,
            *[f"{len(dataset.labels):,} labels: {listed(dataset.labels)}"] * bool(dataset.labels),
            f"tokens an example: median {np.median(lengths):,.0f}, longest {max(lengths):,}",
            f"tokens an epoch: {dataset.tokens:,}, of which "
            f"{sum(row.target_count for row in dataset.train):,} are trained on",
            f"steps: {settings.max_steps or feed.steps_in(settings.epochs):,}, "
            f"of up to {max(settings.batch_tokens, *lengths):,} tokens",
            "one example, with its trained tokens between [[ and ]]:\n",
            "".join(f"[[{text}]]" if trained else text for trained, text in shown),
        ]
    )
