"""Safetensors files, read and written a tensor at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpt.errors import GraftError
from gpt.storage.files import DamagedFileError


class LazyTensor(NamedTuple):
    """A tensor that takes memory only while the result of `read` is held."""

    shape: torch.Size
    read: Callable[[], Tensor]


class TensorStream(NamedTuple):
    """fp32 tensors that are made one after another, and need not fit in memory together."""

    shapes: dict[str, torch.Size]
    tensors: Iterable[tuple[str, Tensor]]


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from None


def lazy_tensors(path: Path) -> dict[str, LazyTensor]:
    """Each read maps the file anew: the pages of one mapping would all stay resident."""
    written = path.stat().st_mtime_ns

    def read(name: str) -> Tensor:
        with open_tensors(path) as file:
            if path.stat().st_mtime_ns != written:
                raise GraftError(f"{path} was replaced while it was being read: try again")
            return file.get_tensor(name)

    with open_tensors(path) as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return {name: LazyTensor(torch.Size(s), partial(read, name)) for name, s in shapes.items()}


def write_stream(path: Path, stream: TensorStream) -> None:
    """The library's own writer needs all tensors at once."""
    entries: dict[str, Any] = {}
    end = 0
    for name, shape in stream.shapes.items():
        start, end = end, end + shape.numel() * torch.float32.itemsize
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)  # which aligns the tensors
    with path.open("wb") as file:
        data = file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in stream.tensors:
            file.seek(data + entries[name]["data_offsets"][0])
            file.write(tensor.cpu().contiguous().numpy().data)
