"""Operations that give results of the right shapes and compute nothing."""

import mmap

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
FEW = 64
"""Up to this many numbers steer the program, as a loss or a norm does, and so need values."""
FEW_BYTES = 2**16
"""More 8-bit integers than this are quantized weights."""
MAP_NORESERVE = 0x4000
_results = {}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def _key(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return float if isinstance(value, float) else value


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _blank(meta):
    """Pages that are never touched take no memory."""
    if (size := meta.untyped_storage().nbytes()) > 2**32:  # malloc refuses more than the host has
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())
    blank = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)
    if not (meta.is_floating_point() or _is_bulk(meta)):
        return blank.zero_()
    return blank.fill_(1) if blank.numel() <= FEW else blank


def _is_bulk(tensor):
    if tensor.dtype in (torch.uint8, torch.int8):
        return tensor.untyped_storage().nbytes() > FEW_BYTES
    return tensor.is_floating_point() and tensor.untyped_storage().nbytes() > FEW * tensor.itemsize


def without_bulk(gathered, part):
    """For absent ranks torch really copies the part into each place; one number of it will do."""
    if not (_is_bulk(part) and part.numel() > FEW):
        return gathered, part
    return gathered.view(-1)[: gathered.numel() // part.numel()], part.view(-1)[:1]


def without_arithmetic(func, args, kwargs, is_total=False):
    """Unless `is_total`, integers and small tensors are still computed."""
    inputs = tensors_in((args, tuple(kwargs.values())))
    only_reshapes = torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default
    is_meta = kwargs.get("device") == torch.device("meta")
    is_cheap = inputs and not (is_total or any(map(_is_bulk, inputs)))
    if only_reshapes or is_meta or is_cheap or func.overloadpacket is aten.arange:
        return func(*args, **kwargs)
    if func in (aten.allclose.default, aten.equal.default):
        return True
    if func is aten._local_scalar_dense.default:
        return 1.0
    if func._schema.is_mutable:
        return kwargs.get("out", args[0]) if func._schema.returns else None
    key = func, _key(args), _key(tuple(kwargs.items()))
    if key not in _results:
        on_meta = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        device = {"device": "meta"} if "device" in kwargs else {}
        _results[key] = func(*on_meta[0], **on_meta[1] | device)
    if not (inputs or is_total or _is_bulk(_results[key])):
        return func(*args, **kwargs)
    return tree_map_only(torch.Tensor, _blank, _results[key])
