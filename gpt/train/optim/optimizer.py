"""Muon, GaLore and AdamW on ZeRO's slices, with state that any world size and stage can load.

DeepSpeed's own Muon is not used: with clipping on, it clips the update instead of the gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from gpt.config import OptimizerConfig
from gpt.train.optim.groups import Group, adam_betas
from gpt.train.optim.partition import Partition
from gpt.train.optim.rules import ADAM_EPS, Arithmetic, MatrixRule, flat
from gpt.train.ranks.world import World

Lookup = Callable[[str], Tensor]


class Clipping(NamedTuple):
    """On the device, where reading it costs the host no wait."""

    scale: Tensor
    """What the gradients are multiplied by."""
    is_skipped: Tensor
    """1 if they are not finite, and must move no weight."""

    @classmethod
    def of(cls, norm: Tensor, limit: float) -> "Clipping":
        is_finite = norm.isfinite()
        scale = (limit / (norm + 1e-6)).clamp(max=1) if limit else torch.ones_like(norm)
        return cls(scale.where(is_finite, 0).float(), (~is_finite).float())


class Shard:
    """One rank's part of a group: its fp32 master weights and its optimizer state."""

    def __init__(self, group: Group, partition: Partition, masters: list[Tensor]) -> None:
        self.group, self.partition, self.masters = group, partition, masters
        self.steps = 0

    def step(self, rate: float, clipping: Clipping) -> None:
        raise NotImplementedError

    def state_shapes(self) -> dict[str, torch.Size]:
        """For each kind of state and each parameter, the name and shape of a whole tensor."""
        raise NotImplementedError

    def export_state(self) -> Iterator[Tensor]:
        """Those tensors, in that order. Every rank must go through them."""
        raise NotImplementedError

    def import_state(self, lookup: Lookup) -> None:
        raise NotImplementedError

    def _grads(self) -> list[Tensor]:
        return [torch.zeros_like(m) if m.grad is None else m.grad for m in self.masters]

    def _cut(self, lookup: Lookup, suffix: str = "") -> list[Tensor]:
        whole = [lookup(name + suffix).flatten() for name in self.group.names]
        return self.partition.cut(whole[0] if len(whole) == 1 else torch.cat(whole))

    def export_weights(self) -> list[Tensor]:
        return self.partition.whole([master.detach() for master in self.masters])

    def import_weights(self, lookup: Lookup) -> None:
        """Restore the bits that the masters lost by being made from 16-bit weights."""
        for master, exact in zip(self.masters, self._cut(lookup), strict=True):
            spots = slice(None, None, master.numel() // 4096 | 1)
            if exact.shape != master.shape or not torch.allclose(
                exact.view(-1)[spots], master.view(-1)[spots].cpu(), rtol=2**-7, atol=1e-7
            ):
                raise RuntimeError("this DeepSpeed release lays parameters out in an unknown way")
            master.copy_(exact)


class AdamShard(Shard):
    """Adam treats each number alone, so it works on the slices as they are."""

    def __init__(
        self, group: Group, partition: Partition, masters: list[Tensor], betas: tuple[float, float]
    ) -> None:
        super().__init__(group, partition, masters)
        self.betas = betas
        self.state = {key: [torch.zeros_like(m) for m in masters] for key in ("mean", "square")}

    def step(self, rate: float, clipping: Clipping) -> None:
        adamw(
            self.masters,
            self._grads(),
            self.state["mean"],
            self.state["square"],
            [],
            [master.new_full((), self.steps - 1) for master in self.masters],
            fused=True,
            grad_scale=clipping.scale.reciprocal(),
            found_inf=clipping.is_skipped,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=rate,
            weight_decay=self.group.weight_decay,
            eps=ADAM_EPS,
            maximize=False,
        )

    def state_shapes(self) -> dict[str, torch.Size]:
        members = list(zip(self.group.names, self.group.shapes, strict=True))
        return {f"{name}:{key}": shape for key in self.state for name, shape in members}

    def export_state(self) -> Iterator[Tensor]:
        for pieces in self.state.values():
            yield from self.partition.whole(pieces)

    def import_state(self, lookup: Lookup) -> None:
        for key, pieces in self.state.items():
            for piece, saved in zip(pieces, self._cut(lookup, f":{key}"), strict=True):
                piece.copy_(saved)


class MatrixShard(Shard):
    """Each rank takes some of the matrices whole, and keeps their state beside its masters."""

    def __init__(
        self,
        group: Group,
        partition: Partition,
        masters: list[Tensor],
        rule: MatrixRule,
        arithmetic: Arithmetic,
    ) -> None:
        super().__init__(group, partition, masters)
        self.rule, self.arithmetic = rule, arithmetic
        self.state = {
            key: masters[0].new_zeros(partition.share_size, *shape)
            for key, shape in rule.state_shapes(*group.shapes[0]).items()
        }

    def step(self, rate: float, clipping: Clipping) -> None:
        grads = self.partition.to_matrices(self._grads())
        # Offloaded state visits the GPU, which does this work far faster than the host would.
        state = {key: value.to(grads.device) for key, value in self.state.items()}
        scale = clipping.scale.to(grads.device)
        direction = self.rule.direction(grads, state, self.steps, scale, self.arithmetic)
        for key, value in state.items():
            self.state[key].copy_(value)
        size = rate * (1 - clipping.is_skipped)
        decay = size * self.group.weight_decay
        for master, piece in zip(self.masters, self.partition.to_pieces(direction), strict=True):
            piece = piece.to(master.device)
            self.arithmetic.descend(flat(master), flat(piece), size, decay)

    def state_shapes(self) -> dict[str, torch.Size]:
        names = self.group.names
        return {f"{n}:{key}": share.shape[1:] for key, share in self.state.items() for n in names}

    def export_state(self) -> Iterator[Tensor]:
        for share in self.state.values():
            yield from self.partition.join_shares(share)

    def import_state(self, lookup: Lookup) -> None:
        for key, share in self.state.items():
            saved = torch.stack([lookup(f"{name}:{key}") for name in self.group.names])
            share.copy_(self.partition.share_of(saved))


class ShardedOptimizer(torch.optim.Optimizer):
    def __init__(
        self, groups: list[Group], members: Sequence[list[nn.Parameter]], config: OptimizerConfig
    ) -> None:
        entries = [{"params": list(own), "index": index} for index, own in enumerate(members)]
        super().__init__(entries, defaults={})
        self.groups, self.config = groups, config
        self.arithmetic = Arithmetic()
        self.shards: list[Shard] = []
        self.rate_factor = 1.0
        """Where the schedule stands."""
        self.grad_norm: Tensor | None = None
        """None until it has been measured in this step."""

    def attach(
        self, masters: list[list[Tensor]], stage: int, world: World, norm: Callable[[], Tensor]
    ) -> None:
        """Take over the master weights that DeepSpeed made for each group."""
        self.measure_norm, self.device = norm, masters[0][0].device
        for group, pieces in zip(self.groups, masters, strict=True):
            partition = Partition(group.shapes, stage, world)
            self.shards.append(
                MatrixShard(group, partition, pieces, group.rule, self.arithmetic)
                if group.rule
                else AdamShard(group, partition, pieces, adam_betas(self.config))
            )

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if not self.shards:  # DeepSpeed takes a step on zeros while it starts
            return
        if self.grad_norm is None:
            self.grad_norm = self.measure_norm().to(self.device)
            self.clipping = Clipping.of(self.grad_norm, self.config.clip)
        for entry in self.param_groups:
            if entry["params"]:  # ZeRO steps one group at a time, and hides or empties the rest
                shard = self.shards[entry["index"]]
                shard.steps += 1
                shard.step(shard.group.rate * self.rate_factor, self.clipping)
