"""LoRA for decoding, with its own adapter for each row of a batch.

peft switches adapters by changing the model, which is neither thread-safe nor per row. Here the
base never changes. An adapter of rank r is r rank-one updates, so each layer has one table of
those, shared by all adapters, and a row of the batch names the ones that are its own. Ranks can
mix freely, and a change of adapters is a change of numbers, which a compiled step does not mind.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from adapters.lora.layers import add_low_rank, block_linears
from adapters.lora.store import StoredAdapter
from adapters.lora.updates import LayerUpdate, layer_updates
from gpt.generate.decoding import Adapters
from gpt.generate.kv_cache import power_of_two
from gpt.model.transformer import GPT

RESIDENT_RANKS = 512
"""With tables this long, adapters that are not in the batch make way for new ones."""
EMPTY = 0
"""The place in every table that stays zero, for rows with a lower rank or no adapter."""


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """One version of an adapter, on the host. It is copied to the device when it is needed."""

    layers: dict[str, LayerUpdate]
    rank: int
    has_gain: bool


@dataclass
class Selection:
    places: Tensor | None = None
    """(1 + rank, rows): where a row's DoRA gain is, and then its updates. 1-D for all rows.

    The other way round, the compiler would put its vectors across the ranks, not along the tables.
    """
    has_gain: bool = False


@dataclass
class Tables:
    down: Tensor
    up: Tensor
    """A DoRA gain has the shape of one of these, and is kept here too, less one."""


class AdaptedLinear(nn.Module):
    def __init__(self, base: nn.Linear, selection: Selection, like: Tensor) -> None:
        super().__init__()
        self.base, self.selection = base, selection
        sizes = base.in_features, base.out_features
        self.tables = Tables(*(like.new_zeros(2, size) for size in sizes))

    def forward(self, x: Tensor) -> Tensor:
        out, places, tables = self.base(x), self.selection.places, self.tables
        if places is None:
            return out
        is_shared = places.ndim == 1
        own, gain = (places[1:], places[:1]) if is_shared else (places[1:].T, places[0])
        out = add_low_rank(out, x, tables.down[own], tables.up[own])
        if is_shared and not self.selection.has_gain:
            return out
        extra = tables.up[gain][:, None]
        return out + extra * (out if self.base.bias is None else out - self.base.bias)


class MultiLora(Adapters):
    """Any thread may `load`. All else is for the one that runs the model."""

    def __init__(self, model: GPT) -> None:
        self.device, self.selection = model.device, Selection()
        self.linears, like = block_linears(model), model.model.embed_tokens.weight
        self.layers = {
            name: AdaptedLinear(linear, self.selection, like)
            for name, linear in self.linears.items()
        }
        for name, layer in self.layers.items():
            model.set_submodule(name, layer)
        self.resident: OrderedDict[LoadedAdapter, list[int]] = OrderedDict()
        """Each one's places. The one that was used last comes last."""
        self.capacity, self.free = 2, [1]

    def load(self, adapter: StoredAdapter) -> LoadedAdapter:
        updates = layer_updates(adapter, self.linears)
        has_gain = any(update.gain is not None for update in updates.values())
        return LoadedAdapter(updates, adapter.rank, has_gain)

    def for_trial(self) -> LoadedAdapter:
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        updates = {
            name: LayerUpdate(draw(1, down) / down**0.5, draw(1, up) / 4, 1 + draw(up) / 8)
            for name, linear in self.linears.items()
            for down, up in [(linear.in_features, linear.out_features)]
        }
        return LoadedAdapter(updates, rank=1, has_gain=True)

    def select_for_all(self, adapter: LoadedAdapter | None) -> None:
        self.selection.places = None
        if adapter:
            self.selection.places = self.find([adapter])[: 1 + adapter.rank, 0].to(self.device)
            self.selection.has_gain = adapter.has_gain

    def select_by_row(self, places: Tensor) -> None:
        self.selection.places = places

    def find(self, adapters: Sequence[LoadedAdapter | None]) -> Tensor:
        wanted = dict.fromkeys(adapter for adapter in adapters if adapter)
        for adapter in wanted:
            if adapter not in self.resident:
                self._make_room(adapter.rank + adapter.has_gain, set(wanted))
                self._copy_in(adapter)
            self.resident.move_to_end(adapter)
        width = 1 + power_of_two(max([2, *(adapter.rank for adapter in wanted)]))
        rows = (self.resident[adapter] if adapter else [] for adapter in adapters)
        padded = [places + [EMPTY] * (width - len(places)) for places in rows]
        return torch.tensor(padded).T.contiguous()

    def _make_room(self, count: int, in_use: set[LoadedAdapter]) -> None:
        idle = [adapter for adapter in self.resident if adapter not in in_use]
        while len(self.free) < count and idle and self.capacity >= RESIDENT_RANKS:
            self.free += (place for place in self.resident.pop(idle.pop(0)) if place != EMPTY)
        if len(self.free) < count:
            added = max(count - len(self.free), min(self.capacity, RESIDENT_RANKS // 4))
            self.moves += 1
            for layer in self.layers.values():
                tables, size = layer.tables, self.capacity + added
                for name, table in vars(tables).items():
                    setattr(tables, name, nn.functional.pad(table, (0, 0, 0, size - len(table))))
            self.free += range(self.capacity, self.capacity + added)
            self.capacity += added

    def _copy_in(self, adapter: LoadedAdapter) -> None:
        taken = self.free[: adapter.rank + adapter.has_gain]
        places = taken if adapter.has_gain else [EMPTY, *taken]
        index = torch.tensor(places[1:], device=self.device)
        for name, layer in self.layers.items():
            tables, update = layer.tables, adapter.layers.get(name)
            tables.down[index] = update.down.to(tables.down) if update else 0
            tables.up[index] = update.up.to(tables.up) if update else 0
            if adapter.has_gain:
                gain = update.gain if update else None
                tables.up[places[0]] = 0 if gain is None else (gain - 1).to(tables.up)
        del self.free[: len(taken)]
        self.resident[adapter] = places
