"""The GPT. Training, evaluation and serving all run this class.

Modules carry Hugging Face's names, so its weights are ours and our adapters are its.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gpt.model.attention import Attend, SlidingAttend, fused_attention, within
from gpt.model.loss import (
    CrossEntropy,
    Shortlist,
    cross_entropy,
    float32_logits,
    head_loss,
    log_probabilities,
)
from gpt.model.positions import Rotation, layer_rotations, rotate, sinusoids
from gpt.model.shape import Shape

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": partial(F.gelu, approximate="tanh"),
    "gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class OffsetRMSNorm(nn.Module):
    """Scales by 1 + weight, in fp32: in 16 bits that sum would lose most of a small weight."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).to(x.dtype)


def make_norm(shape: Shape, size: int) -> nn.Module:
    kinds = {"rms": nn.RMSNorm, "offset_rms": OffsetRMSNorm, "layer": nn.LayerNorm}
    return kinds[shape.norm](size, eps=shape.norm_eps)


class Attention(nn.Module):
    """Each token gathers information from the tokens before it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size, self.query_gain = shape.head_size, shape.query_gain
        self.dropout = shape.dropout
        queries, keys = shape.heads * self.head_size, shape.kv_heads * self.head_size
        self.q_proj = nn.Linear(shape.width, queries, bias=shape.qkv_bias)
        self.k_proj = nn.Linear(shape.width, keys, bias=shape.qkv_bias)
        self.v_proj = nn.Linear(shape.width, keys, bias=shape.qkv_bias)
        self.o_proj = nn.Linear(queries, shape.width, bias=shape.bias)
        self.q_norm = make_norm(shape, self.head_size) if shape.qk_norm else nn.Identity()
        self.k_norm = make_norm(shape, self.head_size) if shape.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        heads = (-1, self.head_size)
        q = self.q_norm(self.q_proj(x).unflatten(-1, heads))
        k = self.k_norm(self.k_proj(x).unflatten(-1, heads))
        v = self.v_proj(x).unflatten(-1, heads)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        if self.query_gain != 1:
            q = q * self.query_gain
        mixed = attend(q, k, v, self.dropout if self.training else 0.0)
        return self.o_proj(mixed.flatten(-2))


class FeedForward(nn.Module):
    """Each token works on what it has gathered, by itself."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        widen = partial(nn.Linear, shape.width, shape.ffn_width, bias=shape.bias)
        self.gate_proj = widen() if shape.is_gated else None
        self.up_proj = widen()
        self.down_proj = nn.Linear(shape.ffn_width, shape.width, bias=shape.bias)
        self.activation = ACTIVATIONS[shape.ffn]

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.activation(self.up_proj(x)))
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """Attention, then a feed-forward, each adding its result to the residual stream."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = make_norm(shape, shape.width)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = make_norm(shape, shape.width)
        self.mlp = FeedForward(shape)
        self.sandwich_norm = shape.sandwich_norm
        if self.sandwich_norm:
            self.pre_feedforward_layernorm = make_norm(shape, shape.width)
            self.post_feedforward_layernorm = make_norm(shape, shape.width)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        gathered = self.self_attn(self.input_layernorm(x), rotation, attend)
        if self.sandwich_norm:  # a norm on either side of each part
            x = x + self.dropout(self.post_attention_layernorm(gathered))
            worked = self.mlp(self.pre_feedforward_layernorm(x))
            return x + self.dropout(self.post_feedforward_layernorm(worked))
        x = x + self.dropout(gathered)
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))

    @property
    def has_dropout(self) -> bool:
        return any(isinstance(module, nn.Dropout) and module.p for module in self.modules())


class Decoder(nn.Module):
    """Token ids to one vector a token, which holds what may come next."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.recompute_activations = False
        self.embed_tokens = nn.Embedding(shape.embedding_rows, shape.width)
        if shape.positions == "learned":
            self.embed_positions = nn.Embedding(shape.context, shape.width)
        self.dropout = nn.Dropout(shape.dropout)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = make_norm(shape, shape.width)

    def forward(self, tokens: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        x = self.embed_tokens(tokens)
        if self.shape.scaled_embedding:
            x = x * math.sqrt(self.shape.width)
        rotations: Sequence[Rotation | None] = [None] * self.shape.layers
        match self.shape.positions:
            case "rotary":
                rotations = layer_rotations(positions, self.shape, x.dtype)
            case "learned":
                x = x + self.embed_positions(positions)
            case "sinusoidal":
                x = x + sinusoids(positions, self.shape.width).to(x.dtype)
        x = self.dropout(x)
        for block, rotation, attend in zip(self.layers, rotations, attends, strict=True):
            if self.recompute_activations and self.training:
                # Saving the random state is needless without dropout, and no CUDA graph can do it.
                redraws = bool(block.has_dropout)
                x = checkpoint(
                    block, x, rotation, attend, use_reentrant=False, preserve_rng_state=redraws
                )
            else:
                x = block(x, rotation, attend)
        return self.norm(x)


class Head(nn.Linear):
    """The output layer. The loss is computed in here, where ZeRO-3 has gathered the weight."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape.width, shape.embedding_rows, bias=False)
        self.cross_entropy: CrossEntropy = cross_entropy

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, shortlist: Shortlist | None = None
    ) -> Tensor:
        if targets is None:
            return float32_logits(hidden, self.weight)
        return head_loss(
            hidden.flatten(0, -2), self.weight, targets.flatten(), shortlist, self.cross_entropy
        )


class GPT(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.model = Decoder(shape)
        self.lm_head = Head(shape)
        self.tie_head()

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        shortlist: Shortlist | None = None,
        **layout: Any,
    ) -> Tensor:
        """Logits for (batch, time) `tokens` or, given `targets`, their summed cross-entropy.

        A `shortlist` makes that loss an estimate. `layout` is for `hidden_states`.
        """
        hidden = self.hidden_states(tokens, **layout)
        return self.lm_head(hidden) if targets is None else self.lm_head(hidden, targets, shortlist)

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        attend: SlidingAttend | Sequence[Attend] = fused_attention,
        keep: Tensor | None = None,
    ) -> Tensor:
        """The vectors that the head turns into logits.

        `attend` is one rule for all layers, or one for each that knows its sliding window. `keep`
        picks, from the flattened tokens, the only ones whose prediction is wanted.
        """
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        if not isinstance(attend, Sequence):
            attend = [within(window, attend) for window in self.shape.windows]
        hidden = self.model(tokens, positions, attend)
        return hidden if keep is None else hidden.flatten(0, 1).index_select(0, keep)

    @property
    def device(self) -> torch.device:
        return self.model.embed_tokens.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.embed_tokens.weight.dtype

    def log_probabilities(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's, in chunks and with gradients, and whether it was the first choice."""
        return log_probabilities(self.lm_head, self.shape.embedding_rows, hidden, targets)

    def tie_head(self) -> None:
        if self.shape.tied_head:
            self.lm_head.weight = self.model.embed_tokens.weight

    def initialise(self) -> "GPT":
        """Draw the weights that training from scratch starts with."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=self._initial_std(name))
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        return self

    def _initial_std(self, name: str) -> float:
        shape = self.shape
        writes_to_stream = name.endswith(("o_proj", "down_proj"))
        if shape.init == "gpt2":
            # The stream sums two outputs a layer; this keeps its size the same at any depth.
            return 0.02 / math.sqrt(2 * shape.layers) if writes_to_stream else 0.02
        if "embed" in name:
            return 1.0 if shape.unit_embedding else 0.02
        if name == "lm_head":
            return 0.02 if shape.tied_head else 0.0
        return 0.0 if writes_to_stream else shape.width**-0.5


def empty_model(shape: Shape) -> GPT:
    """A model whose weights take no memory, to be counted or filled from a file."""
    with torch.device("meta"):
        return GPT(shape)


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
