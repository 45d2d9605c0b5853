"""Which parameters train under which rule and at which rate."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from gpt.config import OptimizerConfig
from gpt.model.shape import Shape
from gpt.train.optim.rules import GaLore, MatrixRule, Muon

DEFAULT_RATES = {"muon": 0.02, "adamw": 6e-4, "galore": 2.5e-3}
GROUP_ELEMENTS = 2**25
"""About the most in one group of matrices, since a step needs several copies of a group."""


@dataclass(frozen=True)
class Group:
    names: list[str]
    shapes: list[torch.Size]
    rate: float
    weight_decay: float
    rule: MatrixRule | None
    """None for AdamW."""

    @property
    def elements(self) -> int:
        return sum(shape.numel() for shape in self.shapes)


def adam_betas(config: OptimizerConfig) -> tuple[float, float]:
    return config.betas or (0.8 if config.name == "muon" else 0.9, 0.95)


def peak_rates(config: OptimizerConfig, shape: Shape, from_scratch: bool) -> dict[str, float]:
    """The rate for each kind of parameter. Lowering `lr` alone lowers them all."""
    matrix = config.lr or DEFAULT_RATES[config.name]
    embedding = head = vector = matrix
    if config.name == "muon":
        # Adam moves each weight by the rate, so a wider layer's output moves further.
        embedding = head = vector = matrix / 5 * (768 / shape.width) ** 0.5
    if shape.unit_embedding and from_scratch:
        embedding *= 50  # N(0, 1) is that much larger than N(0, 0.02)
    return {
        "matrix": matrix,
        "embedding": config.embedding_lr or embedding,
        "head": config.head_lr or head,
        "vector": config.vector_lr or vector,
    }


def _kind(name: str, parameter: nn.Parameter, shape: Shape) -> str:
    if parameter.ndim < 2:
        return "vector"
    if "lm_head" in name or ("embed_tokens" in name and shape.tied_head):
        return "head"
    return "embedding" if "embed_" in name else "matrix"


def group_parameters(
    model: nn.Module,
    shape: Shape,
    config: OptimizerConfig,
    *,
    from_scratch: bool,
    dtype: torch.dtype,
    ranks: int,
) -> list[Group]:
    """Matrices of one shape go together, so that one batched product serves them all."""
    rules: dict[str, MatrixRule] = {
        "muon": Muon(config.momentum, dtype if dtype == torch.bfloat16 else torch.float32),
        "galore": GaLore(config.galore_rank, config.galore_refresh_every, adam_betas(config)),
    }
    members: dict[tuple[str, torch.Size | None], dict[str, torch.Size]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            kind = _kind(name, parameter, shape)
            is_stacked = kind == "matrix" and config.name in rules
            members[kind, parameter.shape if is_stacked else None][name] = parameter.shape

    rates, groups = peak_rates(config, shape, from_scratch), []
    for (kind, matrix), shapes in members.items():
        names = list(shapes)
        size = len(names)
        if kind == "matrix":  # a multiple of the ranks, so that each rank's slice is whole matrices
            largest = max(map(torch.Size.numel, shapes.values()))
            size = ranks * max(1, GROUP_ELEMENTS // (ranks * largest))
        for start in range(0, len(names), size):
            chosen = names[start : start + size]
            groups.append(
                Group(
                    chosen,
                    [shapes[name] for name in chosen],
                    rates[kind],
                    weight_decay=config.weight_decay if kind == "matrix" else 0.0,
                    rule=rules.get(config.name) if matrix else None,
                )
            )
    return groups
