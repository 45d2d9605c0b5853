"""A model is built empty, and its weights are read or drawn only where they are going."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gpt.model.loading.compressed import compressed_layers, weight_shapes
from gpt.model.transformer import GPT
from gpt.storage.tensors import LazyTensor

LazyWeights = dict[str, LazyTensor]


def held_weights(model: nn.Module) -> LazyWeights:
    """The values that `model` has now."""
    return {name: LazyTensor(p.shape, p.detach) for name, p in model.named_parameters()}


@torch.no_grad()
def materialise(
    model: GPT,
    weights: LazyWeights,
    dtype: torch.dtype,
    device: torch.device,
    shard: Callable[[nn.Parameter], None] | None = None,
) -> None:
    """Fill `model` a tensor at a time. ZeRO-3 can `shard` each one before the next is read."""
    shapes, compressed = weight_shapes(model), compressed_layers(model)
    # The largest come first, while there is room for their second copy. So a matrix is also there
    # before any vector that is computed from it.
    for name in sorted(shapes, key=lambda name: -shapes[name].numel()):
        if name in compressed:
            compressed[name].compress(weights[name].read().to(device))
            continue
        # A copy, since what is read may be a view of a file that a running job will replace.
        value = weights[name].read().to(device, dtype, copy=True)
        parameter = nn.Parameter(value, model.get_parameter(name).requires_grad)
        del value
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner).register_parameter(attribute, parameter)
        if shard:
            shard(parameter)
    model.tie_head()


class DeferredInit(TorchDispatchMode):
    """Notes how empty tensors are initialised, so that each can later be drawn by itself.

    A seed gives the same weights as it does to a model that is built whole.
    """

    def __init__(self) -> None:
        super().__init__()
        self.draws: dict[torch.UntypedStorage, LazyTensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func._schema.is_mutable and args[0].is_meta):
            return func(*args, **kwargs or {})
        shape = args[0].shape

        def draw() -> Tensor:
            return func(torch.empty(shape, device="cpu"), *args[1:], **kwargs or {})

        again = partial(_with_random_state, torch.get_rng_state(), draw)
        self.draws[args[0].untyped_storage()] = LazyTensor(shape, again)
        draw()  # which moves the generator on
        return args[0]

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.device("meta"), self:
            yield

    def weights_of(self, model: nn.Module) -> LazyWeights:
        """The parameters that were initialised during the recording."""
        storages = {name: p.untyped_storage() for name, p in model.named_parameters()}
        return {name: self.draws[key] for name, key in storages.items() if key in self.draws}


def _with_random_state(state: Tensor, draw: Callable[[], Tensor]) -> Tensor:
    with torch.random.fork_rng([]):
        torch.set_rng_state(state)
        return draw()
