"""LoRA for decoding, with its own adapter for each row of a batch.

peft switches adapters by changing the model, which is neither thread-safe nor per row. Here the
base never changes: each row's update is added to the output of each linear layer.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from adapters.lora import block_linears
from adapters.store import StoredAdapter
from gpt.errors import GraftError
from gpt.model.transformer import GPT


@dataclass(frozen=True)
class LayerUpdate:
    down: Tensor
    up: Tensor
    """With the adapter's scale in it."""
    gain: Tensor | None
    """DoRA's learned length of each output's weights, over the length they have."""

    def apply(self, x: Tensor, base: Tensor, bias: Tensor | None) -> Tensor:
        out = base + x @ self.down.T @ self.up.T
        if self.gain is None:
            return out
        return out * self.gain if bias is None else (out - bias) * self.gain + bias

    def merged(self, weight: Tensor) -> Tensor:
        weight = weight + self.up @ self.down
        return weight if self.gain is None else weight * self.gain[:, None]


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    layers: dict[str, LayerUpdate]


@torch.no_grad()
def layer_updates(adapter: StoredAdapter, linears: dict[str, nn.Linear]) -> dict[str, LayerUpdate]:
    """Every weight of the adapter must find its layer: peft would warn, and answer as the base."""
    weights, updates = adapter.weights(), {}
    for name, linear in linears.items():
        if not {f"{name}.lora_A.weight", f"{name}.lora_B.weight"} <= weights.keys():
            continue
        down, up = (weights.pop(f"{name}.lora_{half}.weight").float() for half in "AB")
        outputs, inputs = linear.weight.shape
        if (down.shape, up.shape) != ((adapter.rank, inputs), (outputs, adapter.rank)):
            raise GraftError(f"the adapter {adapter.name} does not fit this model, at {name}")
        up, gain = up * adapter.scale, weights.pop(f"{name}.lora_magnitude_vector", None)
        if gain is not None:
            gain = (gain / (linear.weight.float().cpu() + up @ down).norm(dim=1)).to(linear.weight)
        updates[name] = LayerUpdate(down.to(linear.weight, copy=True), up.to(linear.weight), gain)
    if weights or not updates:
        extra = min(weights, default="no weights")
        raise GraftError(f"the adapter {adapter.name} does not fit this model: it has {extra}")
    return updates


class Switchboard:
    def __init__(self, model: GPT) -> None:
        self.linears = block_linears(model)
        self.rows: dict[LoadedAdapter, Tensor | slice] = {}
        for name, linear in self.linears.items():
            linear.register_forward_hook(partial(self._add_updates, name))

    def load(self, adapter: StoredAdapter) -> LoadedAdapter:
        return LoadedAdapter(layer_updates(adapter, self.linears))

    def select(self, adapters: list[LoadedAdapter | None]) -> None:
        """Choose each row's adapter for the next forward pass; None is the base."""
        rows = defaultdict(list)
        for row, adapter in enumerate(adapters):
            if adapter is not None:
                rows[adapter].append(row)
        device = next(iter(self.linears.values())).weight.device
        self.rows = {
            adapter: slice(found[0], found[-1] + 1)
            if found[-1] - found[0] < len(found)
            else torch.tensor(found, device=device)
            for adapter, found in rows.items()
        }

    def select_for_all(self, adapter: LoadedAdapter | None) -> None:
        self.rows = {adapter: slice(None)} if adapter else {}

    def _add_updates(self, name: str, linear: nn.Linear, args: tuple[Tensor], out: Tensor) -> None:
        for adapter, rows in self.rows.items():
            if update := adapter.layers.get(name):
                out[rows] = update.apply(args[0][rows], out[rows], linear.bias)
