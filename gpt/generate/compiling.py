"""One compiled block that serves every layer, batch size and set of adapters in a decode step."""

import inspect
import platform
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpt.generate.kv_cache import DecodeAttention
from gpt.model.positions import Rotation, rotate
from gpt.model.shape import Shape
from gpt.storage.files import atomic, cache_dir, digest, locked

RunBlock = Callable[[nn.Module, Tensor, Rotation | None, DecodeAttention], Tensor]
Holders = list[tuple[dict[str, Any], str]]
OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "assert_indirect_indexing": False,
    "cpp.enable_floating_point_contract_flag": "fast",
}


def just_in_time() -> RunBlock:
    """For a GPU, where a CUDA graph takes Python out of the step.

    Only sizes that are left open ever change, so nothing is checked and nothing compiled twice.
    """
    from torch.fx.experimental import _config as shapes

    def run(block: nn.Module, *inputs: Any) -> Tensor:
        return block.forward(*inputs)

    run.__code__ = run.__code__.replace()  # compiled code is kept by this, and fits one model only
    unguarded = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(run, dynamic=True, fullgraph=True, options=OPTIONS | unguarded)
    # Sizes that happen to be equal in the first call need not stay so.
    return shapes.patch(use_duck_shape=False)(compiled)  # type: ignore[attr-defined]


def _holders(block: nn.Module) -> Holders:
    """Where each of a block's tensors is kept, in an order that is the same for all blocks."""
    owners: dict[int, dict[str, Any]] = {}
    for module in block.modules():
        records = (vars(value) for value in vars(module).values() if is_dataclass(value))
        places: list[Any] = [module._parameters, module._buffers, vars(module), *records]
        owners |= {id(owner): owner for owner in places}
    return [(o, name) for o in owners.values() for name in o if isinstance(o[name], Tensor)]


class _Flat(nn.Module):
    """A block as a function of tensors alone: its inputs, and then its own."""

    def __init__(self, block: nn.Module, holders: Holders) -> None:
        super().__init__()
        # Behind functions, or the export would take the block's weights for constants.
        self.run, self.holders = lambda *inputs: block(*inputs), lambda: holders

    def forward(self, tensors: list[Tensor]) -> Tensor:
        holders = self.holders()
        x, *rotation, keys, values, ends, mask = tensors[: -len(holders)]
        kept = [owner[name] for owner, name in holders]
        try:
            for (owner, name), tensor in zip(holders, tensors[-len(holders) :], strict=True):
                owner[name] = tensor
            return self.run(x, tuple(rotation) or None, DecodeAttention(keys, values, ends, mask))
        finally:
            for (owner, name), tensor in zip(holders, kept, strict=True):
                owner[name] = tensor


def library_path(shape: Shape, block: nn.Module, dtype: torch.dtype) -> Path:
    switches = shape.model_dump(exclude={"layers", "vocab_size"}, mode="json")
    code: list[Any] = [*map(type, block.modules()), DecodeAttention, rotate, AheadOfTime]
    folders = {Path(inspect.getfile(part)).parent for part in code}
    sources = sorted(file.read_text() for folder in folders for file in folder.glob("*.py"))
    # The code is for this very CPU, and a home folder may be shared between machines.
    machine = [torch.__version__, platform.node(), torch.get_num_threads()]
    key = digest([switches, repr(block), str(dtype), sources, machine])
    return cache_dir() / "compiled" / key / "block.pt2"


class AheadOfTime:
    """For a CPU, where Python between the kernels would take half of a step.

    The block becomes a shared library, which is kept in the cache and loads at once.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.holders = cache(_holders)
        self.library: Any = None

    def __call__(
        self, block: nn.Module, x: Tensor, rotation: Rotation | None, attend: DecodeAttention
    ) -> Tensor:
        tensors = [x, *(rotation or ()), attend.keys, attend.values, attend.ends, attend.mask]
        tensors += [owner[name] for owner, name in self.holders(block)]
        if self.library is None:
            path = str(self._build(block, tensors))
            self.library = torch._C._aoti.AOTIModelPackageLoader(path, "model", True, 1, -1)
        return self.library.boxed_run(tensors)[0]

    def _build(self, block: nn.Module, tensors: list[Tensor]) -> Path:
        path = library_path(self.shape, block, tensors[0].dtype)
        with locked(path.parent, wait=True):
            if not path.exists():
                from torch._inductor import aoti_compile_and_package

                open_sizes = [
                    {i: torch.export.Dim.AUTO for i, size in enumerate(one.shape) if size > 1}
                    if not isinstance(one, nn.Parameter)
                    else None
                    for one in tensors
                ]
                flat = _Flat(block, self.holders(block))
                program = torch.export.export(flat, (tensors,), dynamic_shapes=(open_sizes,))
                with atomic(path) as scratch, scratch.open("w+b") as file:
                    aoti_compile_and_package(
                        program, package_path=file, inductor_configs=dict(OPTIONS)
                    )
        return path
