"""Every switch of the model, and the named settings of them."""

import math
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    model_validator,
)

from gpt.section import Section

DERIVED = ("heads", "kv_heads", "head_size", "ffn_width")
"""These follow from the width unless they are given, and are then stored as null."""


class LinearScaling(Section):
    """Stretches all rotary frequencies alike."""

    factor: PositiveFloat


class Llama3Scaling(Section):
    """Stretches only the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Shape(Section):
    """The defaults are a stock Qwen3 of 124M parameters."""

    layers: PositiveInt = 12
    """Transformer blocks."""
    width: PositiveInt = 768
    """Size of the residual stream."""
    heads: PositiveInt = 0
    """Attention heads; by default one for every 128 of width."""
    kv_heads: PositiveInt = 0
    """Key and value heads, each shared by a group of heads; by default one per head."""
    head_size: PositiveInt = 0
    """By default width / heads."""
    ffn_width: PositiveInt = 0
    """Inner size of the feed-forward; by default 8/3 of width if gated and 4 times otherwise."""
    context: int = Field(default=1024, ge=2)
    """Tokens that the model sees at once."""
    sliding_window: PositiveInt | None = None
    """A token attends to only this many, itself included."""
    global_layers: list[NonNegativeInt] = []
    """The layers, counted from 0, that have no sliding window."""
    vocab_size: PositiveInt = 50257
    """Set from the tokenizer."""
    pad_vocab_to: PositiveInt = 128
    """The embedding has a multiple of this many rows, which GPUs multiply faster."""
    positions: Literal["rotary", "learned", "sinusoidal"] = "rotary"
    """How a token learns where it stands."""
    rope_theta: PositiveFloat = 10_000.0
    """Base of the rotary frequencies."""
    rope_scaling: Llama3Scaling | LinearScaling | None = None
    """Set when a model with stretched rotary frequencies is imported, such as Llama 3."""
    local_rope_theta: PositiveFloat | None = None
    """Gives the layers with a sliding window a base of their own, and no `rope_scaling`."""
    norm: Literal["rms", "offset_rms", "layer"] = "rms"
    """RMSNorm, Gemma's RMSNorm that scales by 1 + weight, or LayerNorm."""
    sandwich_norm: bool = False
    """Normalise the outputs of attention and the feed-forward as well as their inputs."""
    norm_eps: PositiveFloat = 1e-6
    """Keeps the norm from dividing by zero."""
    ffn: Literal["swiglu", "geglu", "gelu", "relu"] = "swiglu"
    """The feed-forward's activation."""
    qk_norm: bool = True
    """Normalise queries and keys, which keeps attention stable at high learning rates."""
    query_scalar: PositiveInt | None = None
    """Attention scores are divided by the root of this; by default of the head size."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections."""
    bias: bool = False
    """Biases on the other projections of a block."""
    tied_head: bool = True
    """Use the embedding as the output layer too."""
    scaled_embedding: bool = False
    """Multiply the embeddings by the root of the width."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on embeddings, attention weights and each block's outputs."""
    init: Literal["identity", "gpt2"] = "identity"
    """`identity` starts every block as a no-op; `gpt2` draws all weights from N(0, 0.02)."""

    @property
    def embedding_rows(self) -> int:
        return _round_up(self.vocab_size, self.pad_vocab_to)

    @property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        layers = range(self.layers)
        return [None if layer in self.global_layers else self.sliding_window for layer in layers]

    @property
    def query_gain(self) -> float:
        """Makes up for the kernels, which divide the scores by the root of the head size."""
        return math.sqrt(self.head_size / (self.query_scalar or self.head_size))

    @property
    def is_gated(self) -> bool:
        return self.ffn in ("swiglu", "geglu")

    @property
    def unit_embedding(self) -> bool:
        """Whether embeddings start at N(0, 1). Tied ones cannot: the logits would be huge."""
        return self.init == "identity" and not self.tied_head

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {k: v for k, v in keys.items() if k not in DERIVED or v is not None}

    @model_validator(mode="after")
    def _derive_sizes(self) -> Self:
        # A gate makes three matrices to the others' two, so 8/3 gives as many parameters as 4.
        inner = _round_up(8 * self.width // 3, 32) if self.is_gated else 4 * self.width
        heads = self.heads or max(1, self.width // 128)
        for name, size in zip(DERIVED, (heads, heads, self.width // heads, inner), strict=True):
            vars(self)[name] = getattr(self, name) or size
        if "head_size" not in self.model_fields_set and self.width % self.heads:
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} kv_heads")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.head_size}")
        if self.positions == "sinusoidal" and self.width % 2:
            raise ValueError(f"sinusoidal positions need an even width, not {self.width}")
        return self

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if (self.global_layers or self.local_rope_theta) and not self.sliding_window:
            raise ValueError("global_layers and local_rope_theta need a sliding_window")
        if self.local_rope_theta and self.positions != "rotary":
            raise ValueError("local_rope_theta needs rotary positions")
        if (last := max(self.global_layers, default=0)) >= self.layers:
            raise ValueError(f"global_layers has {last}, but the last layer is {self.layers - 1}")
        return self

    @field_serializer(*DERIVED)
    def _as_given(self, size: int, info: Any) -> int | None:
        return size if info.field_name in self.model_fields_set else None


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


GPT2_SWITCHES: dict[str, Any] = {
    "positions": "learned",
    "norm": "layer",
    "norm_eps": 1e-5,
    "ffn": "gelu",
    "qk_norm": False,
    "qkv_bias": True,
    "bias": True,
    "pad_vocab_to": 1,
    "init": "gpt2",
}

GEMMA3_SWITCHES: dict[str, Any] = {
    "norm": "offset_rms",
    "sandwich_norm": True,
    "ffn": "geglu",
    "qk_norm": True,
    "scaled_embedding": True,
}

PRESETS: dict[str, dict[str, Any]] = {
    "124m": {},
    "164m": {"context": 2048, "ffn_width": 2112, "tied_head": False},
    "500m": {"layers": 20, "width": 1280, "ffn_width": 3136, "context": 2048, "tied_head": False},
    "gpt2-124m": GPT2_SWITCHES | {"heads": 12},
    "classic-164m": GPT2_SWITCHES
    | {"heads": 12, "context": 2048, "tied_head": False, "qkv_bias": False},
    "character": GPT2_SWITCHES
    | {"layers": 6, "heads": 6, "width": 384, "context": 256, "dropout": 0.3}
    | {"positions": "sinusoidal", "ffn": "relu", "qkv_bias": False, "tied_head": False}
    | {"init": "identity"},  # unit embeddings, or the sinusoids would drown them
}
