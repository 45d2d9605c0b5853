"""The config of a fine-tuning run."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from gpt.config import Fraction, PretrainConfig, RunConfig, Sources, TrainConfig
from gpt.model.shape import Shape
from gpt.section import Section

BATCH_TOKENS = (512, 1024, 2048)
FEWEST_STEPS = 40
"""An adapter learns more from a small data set in more, smaller steps."""
SWEPT_WIDTH = 768
"""The default rates suit bases up to this wide. A wider layer sums more updates, so they fall."""


class BaseConfig(Section):
    base: str
    """The run folder, model folder or Hugging Face id to fine-tune."""
    quantize: Literal["nf4"] | None = None
    """`nf4` keeps the blocks' frozen matrices in 4 bits while an adapter trains: QLoRA."""


class ExamplesConfig(Section):
    path: Sources
    """Files, folders, globs, URLs or `hf:OWNER/NAME[/CONFIG][@SPLIT]`."""
    validation: Sources | None = None
    """Your own validation examples. Then only the test share is held out of `path`."""
    columns: dict[str, str | None] = {}
    """A field's column, where it has an unusual name or several could be it; null for none."""
    limit: PositiveInt | None = None
    """At most so many usable examples, before the split: a sample of files, a stream's first."""
    split: tuple[PositiveFloat, NonNegativeFloat, NonNegativeFloat] = (0.85, 0.05, 0.10)
    """The shares of training, validation and test."""
    max_length: int = Field(default=1024, ge=8)
    """The most tokens in an example, if the base's context allows as many."""
    decline_share: float = Field(default=0.1, gt=0, le=1)
    """The most unanswerable questions, as a share; with more, a small model declines them all."""

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if abs(sum(self.split) - 1) > 1e-6:
            raise ValueError("the shares in split must add up to 1")
        if not (self.split[1] or self.validation):
            raise ValueError("split has no share for validation: give it one, or set validation")
        return self


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The inner size of the two matrices beside each linear layer of the blocks."""
    alpha: PositiveFloat = 32
    """The update is scaled by alpha / rank, or by alpha / sqrt(rank) in rsLoRA."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    variant: Literal["lora", "rslora", "dora"] = "lora"
    """Plain, rank-stabilised or weight-decomposed."""


class TuningConfig(TrainConfig):
    batch_tokens: PositiveInt = BATCH_TOKENS[-1]
    """Tokens in one optimizer step; by default down to 512 for an adapter with little data."""


class SftConfig(RunConfig):
    train: TuningConfig = Field(default_factory=TuningConfig)
    task: str = "instruction"
    """A built-in one such as `qa`, an installed plugin, or a file: `./my_task.py`."""
    method: Literal["lora", "full"] = "lora"
    """Train an adapter, or every weight."""
    model: BaseConfig
    data: ExamplesConfig
    lora: LoraConfig = Field(default_factory=LoraConfig)

    @model_validator(mode="before")
    @classmethod
    def _fine_tuning_defaults(cls, keys: Any) -> Any:
        """AdamW, and more frequent evaluations and checkpoints for a shorter run."""
        defaults: dict[str, dict[str, Any]] = {
            "model": {},
            "train": {"eval_every": 100, "checkpoint_every": 100},
            "optimizer": {"name": "adamw", "weight_decay": 0.0},
            "schedule": {"warmup_steps": 5},
        }
        if not all(isinstance(keys.get(section, {}), dict) for section in defaults):
            return keys
        return keys | {
            section: values | keys.get(section, {}) for section, values in defaults.items()
        }

    @model_validator(mode="after")
    def _check_quantize(self) -> Self:
        if self.model.quantize and self.method == "full":
            raise ValueError(
                "4-bit weights cannot be trained: use method=lora, or model.quantize=null"
            )
        if self.model.quantize and self.zero.stage == 3:
            raise ValueError(
                "4-bit weights cannot be sharded: use a lower zero.stage, or model.quantize=null"
            )
        return self

    def with_batch_for(self, tokens: int) -> Self:
        """This config with `train.batch_tokens` suited to an epoch's `tokens`, if it is not set."""
        if self.method == "full" or "batch_tokens" in self.train.model_fields_set:
            return self  # a step over every weight costs too much to take more of them
        fitting = (size for size in BATCH_TOKENS if size * FEWEST_STEPS <= tokens)
        return self.with_keys({"train.batch_tokens": max(fitting, default=BATCH_TOKENS[0])})

    def with_rate_for(self, base: Shape, saved: float | None = None) -> Self:
        """This config with `optimizer.lr` filled in, if it is not set."""
        rate = 1e-4 if self.optimizer.name == "adamw" else 5e-4
        rate *= min(1, SWEPT_WIDTH / base.width) ** 1.5
        if self.method == "lora":
            is_swept = self.optimizer.name == "adamw" and not base.unit_embedding
            rate *= 20 if is_swept else 10
        if base.unit_embedding:  # a residual stream that starts large needs larger updates
            rate *= 5
        return self.with_keys({"optimizer.lr": self.optimizer.lr or saved or round(rate, 8)})


TRAINING_CONFIGS: dict[str, type[RunConfig]] = {"pretrain": PretrainConfig, "sft": SftConfig}
"""For each command that trains."""
