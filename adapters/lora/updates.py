"""An adapter's weights, checked against the layers that they change."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from adapters.lora.store import StoredAdapter
from gpt.errors import GraftError


@dataclass(frozen=True)
class LayerUpdate:
    """In fp32, on the host."""

    down: Tensor
    """(rank, inputs)"""
    up: Tensor
    """(rank, outputs), with the adapter's scale in it."""
    gain: Tensor | None
    """DoRA's learned length of each output's weights, over the length they have."""

    def merged(self, weight: Tensor) -> Tensor:
        weight = weight + self.up.T @ self.down
        return weight if self.gain is None else weight * self.gain[:, None]


@torch.no_grad()
def layer_updates(adapter: StoredAdapter, linears: dict[str, nn.Linear]) -> dict[str, LayerUpdate]:
    """Every weight of the adapter must find its layer: peft would warn, and answer as the base."""
    weights, updates = adapter.weights(), {}
    if broken := [name for name, value in weights.items() if not value.isfinite().all()]:
        raise GraftError(f"the adapter {adapter.name} has weights that are not finite: {broken[0]}")
    for name, linear in linears.items():
        if not {f"{name}.lora_A.weight", f"{name}.lora_B.weight"} <= weights.keys():
            continue
        down, up = (weights.pop(f"{name}.lora_{half}.weight").float() for half in "AB")
        wanted = (adapter.rank, linear.in_features), (linear.out_features, adapter.rank)
        if (down.shape, up.shape) != wanted:
            raise GraftError(f"the adapter {adapter.name} does not fit this model, at {name}")
        up, gain = up * adapter.scale, weights.pop(f"{name}.lora_magnitude_vector", None)
        # Copies, since the tensors are views of a file that may be overwritten.
        updates[name] = plain = LayerUpdate(down.clone(), up.T.contiguous(), None)
        if gain is not None:
            lengths = plain.merged(linear.weight.float().cpu()).norm(dim=1)
            updates[name] = LayerUpdate(plain.down, plain.up, gain / lengths)
    if weights or not updates:
        extra = min(weights, default="no weights")
        raise GraftError(f"the adapter {adapter.name} does not fit this model: it has {extra}")
    return updates
