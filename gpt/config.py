"""The typed config of a run. The DeepSpeed JSON is derived from it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from gpt.model.shape import PRESETS, Shape
from gpt.section import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]
Sources = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1),
]


class RunSection(Section):
    dir: Path
    """Where the run is kept. Running again with the same folder resumes."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of data and dropout."""
    change_rates: bool = False
    """Allow a resumed run other learning rates, schedule, clipping or weight decay."""

    @field_validator("dir", mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return Path(str(value)).expanduser() if isinstance(value, str | int) else value


class ModelConfig(Shape):
    preset: str | None = None
    """The shape to start from: 124m, 164m, 500m, gpt2-124m, classic-164m or character."""
    base: str | None = None
    """A run folder, model folder or Hugging Face id whose shape and weights to go on from."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or (preset := keys.get("preset")) is None:
            return keys
        if str(preset) not in PRESETS:
            raise ValueError(f"no preset {preset}; choose from {', '.join(PRESETS)}")
        return PRESETS[preset] | keys

    def shape(self, vocab_size: int) -> Shape:
        return Shape(
            **self.model_dump(exclude={"preset", "base", "vocab_size"}), vocab_size=vocab_size
        )


class CorpusConfig(Section):
    path: Sources
    """Files, folders, globs, URLs, `hf:OWNER/NAME[/CONFIG][@SPLIT]`, shards or `.bin` files."""
    weights: list[PositiveFloat] | None = None
    """Each path's share of the training tokens; by default its size."""
    tokenizer: str | None = None
    """`gpt2`, `char` or a Hugging Face id; by default the base's, the shards' or `gpt2`."""
    column: str | None = None
    """The column with the text, if it has an unusual name."""
    val_fraction: float = Field(default=0.01, gt=0, le=0.5)
    """The share of raw text that is held out."""
    max_tokens: PositiveInt | None = None
    """Read no more than this many tokens."""
    limit: PositiveInt | None = None
    """Read no more than this many documents."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.path):
            raise ValueError(f"{len(self.weights)} weights for {len(self.path)} paths")
        return self


class TrainConfig(Section):
    max_steps: PositiveInt | None = None
    """Optimizer steps; by default `epochs` decides. Raise it to extend a finished run."""
    epochs: PositiveFloat = 1.0
    """Passes over the data, if `max_steps` is not set."""
    batch_tokens: PositiveInt = 262_144
    """Tokens in one optimizer step, over all ranks."""
    micro_batch: PositiveInt | Literal["auto"] = "auto"
    """Sequences that one device works on at once; `auto` takes the most that fit."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """16-bit formats keep fp32 master weights; `auto` takes the fastest that the device has."""
    compile: bool | Literal["auto"] = "auto"
    """Use `torch.compile`; `auto` does where that repays. `false` rules out CUDA graphs too."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: far less memory for a third more work."""
    sampled_softmax: bool = True
    """Let a tiny model pretrain on samples of a large vocabulary; `loss` is then an estimate."""
    log_every: PositiveInt = 10
    """Steps between rows of metrics."""
    eval_every: PositiveInt = 500
    """Steps between evaluations. The last step is always evaluated."""
    eval_tokens: PositiveInt | None = 1_048_576
    """The most validation tokens that an evaluation reads; null for all."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row without a new best."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints. Each new best and the last step are saved too."""
    keep_checkpoints: int = Field(default=2, ge=2)
    """How many of the newest checkpoints stay, beside the best."""
    sample_prompts: list[str] = [""]
    """What the model continues at each evaluation of pretraining."""
    sample_tokens: NonNegativeInt = 64
    """The length of each sample; 0 for none."""


class OptimizerConfig(Section):
    name: Literal["muon", "adamw", "galore"] = "muon"
    """The rule for the blocks' matrices. Everything else uses AdamW."""
    lr: PositiveFloat | None = None
    """Peak rate of block matrices; in pretraining 0.02 (Muon), 6e-4 (AdamW), 2.5e-3 (GaLore)."""
    embedding_lr: PositiveFloat | None = None
    """Peak rate of the embeddings; by default it follows from the shape and `lr`."""
    head_lr: PositiveFloat | None = None
    """Peak rate of the head, and of an embedding tied to it; likewise."""
    vector_lr: PositiveFloat | None = None
    """Peak rate of norm weights and biases; likewise."""
    betas: tuple[Fraction, Fraction] | None = None
    """AdamW's decay rates: by default (0.8, 0.95) beside Muon and (0.9, 0.95) otherwise."""
    momentum: Fraction = 0.95
    """Muon's Nesterov momentum."""
    weight_decay: NonNegativeFloat = 0.05
    """Decoupled decay of the blocks' matrices."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 for no limit."""
    galore_rank: PositiveInt = 128
    """The rank in which GaLore keeps its moments."""
    galore_refresh_every: PositiveInt = 200
    """Steps between GaLore's choices of subspace."""


class ScheduleConfig(Section):
    name: Literal["hold", "cosine"] = "hold"
    """After warm-up: hold and then decay linearly, or follow a cosine."""
    warmup_steps: NonNegativeInt = 20
    """Steps over which the rate rises to its peak."""
    decay_fraction: float = Field(default=0.7, gt=0, le=1)
    """The share of the run over which `hold` decays."""
    final_fraction: float = Field(default=0.0, ge=0, le=1)
    """The last rate as a share of the peak."""


class ZeroConfig(Section):
    stage: int = Field(default=1, ge=0, le=3)
    """Ranks share out 1 optimizer state, 2 gradients too, 3 weights too. 0 is for fp32 alone."""
    offload_optimizer: bool = False
    """Keep master weights and optimizer state in host memory (stages 1 to 3)."""
    offload_parameters: bool = False
    """Keep weights in host memory between uses (stage 3)."""

    @model_validator(mode="after")
    def _check_offload(self) -> Self:
        if self.offload_optimizer and self.stage == 0:
            raise ValueError("offload_optimizer needs stage 1, 2 or 3")
        if self.offload_parameters and not (self.stage == 3 and self.offload_optimizer):
            raise ValueError("offload_parameters needs stage 3 and offload_optimizer")
        return self


class WandbConfig(Section):
    project: str | None = None
    """The W&B project. Nothing is uploaded unless this is set."""
    entity: str | None = None
    """The team or user that owns the project."""
    offline: bool = False
    """Write the W&B run into the run folder, for `wandb sync`, and upload nothing."""


class RunConfig(Section):
    """What pretraining and fine-tuning have in common."""

    run: RunSection
    train: TrainConfig = Field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    zero: ZeroConfig = Field(default_factory=ZeroConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)

    def with_keys(self, changes: dict[str, object]) -> Self:
        """A copy with other values for `section.field` keys. They are not checked."""
        config = self
        for key, value in changes.items():
            name, field = key.split(".")
            section = getattr(config, name).model_copy(update={field: value})
            config = config.model_copy(update={name: section})
        return config


class PretrainConfig(RunConfig):
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: CorpusConfig
