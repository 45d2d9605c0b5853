"""Where each tensor is, and what each operation costs."""

import threading
from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_card.shapes import tensors_in, without_arithmetic, without_bulk

aten = torch.ops.aten
CARD, HOST, UNPLACED = "card", "host", "unplaced"
"""What C++ makes from nothing is unplaced until an operation uses it beside other tensors."""
BLOCK_BYTES = 512
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
ALLOCATIONS |= {aten.new_empty_strided, aten._unsafe_view, aten.set_, aten.resize_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
GATHERS = {aten.index, aten.index_select, aten.embedding, aten.gather}
READ_BY_THE_HOST = {aten._linalg_svd, aten._linalg_check_errors}
DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Thread(threading.local):
    wanted = None
    """Where the Python call under way has asked for its result."""
    is_inside = False
    """Within a kernel, which sees the tensors as they really are."""
    capture = None
    stream = 0


thread = Thread()


@contextmanager
def setting(name, value):
    before = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, before)


class Card:
    def __init__(self):
        self.capacity = self.used = self.peak = 0
        self.computes = True
        """Without, floating-point results have their shapes and no values."""
        self.counts = Counter()
        self.host_groups = []
        """The process groups that asked for gloo. All others stand in for NCCL."""

    def take(self, size):
        if size > 0 and self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.used += size
        self.peak = max(self.peak, self.used)

    def wait(self):
        if thread.capture:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.counts["waits"] += 1


card = Card()


class Allocation:
    """Lives as long as the storage that it is kept on."""

    def __init__(self, memory):
        self.memory, self.size = memory, 0

    def resize(self, size):
        size += -size % BLOCK_BYTES
        self.memory.take(size - self.size)
        self.size = size

    def __del__(self):
        self.memory.take(-self.size)


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", HOST)


def put(tensor, place):
    storage = tensor.untyped_storage()
    storage.place = place
    if place == CARD:
        if not hasattr(storage, "allocation"):
            storage.allocation = Allocation(thread.capture.pool if thread.capture else card)
        storage.allocation.resize(storage.nbytes())


def _check_devices(func, args, kwargs, on_host):
    """Host tensors may be scalars, indices, or one end of a copy."""
    packet, strays = func.overloadpacket, [tensor for tensor in on_host if tensor.ndim]
    if packet is aten.copy_:
        if thread.capture or not (kwargs.get("non_blocking") or any(args[2:])):
            card.wait()
    elif packet in INDEXING and place_of(args[0]) == CARD:
        if any(place_of(value) == HOST and value.ndim for value in tensors_in(args[2:])):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        if strays:
            card.wait()
    elif strays or (func._schema.is_mutable and any(args[0] is tensor for tensor in on_host)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")


def _is_read_by_the_host(func, args):
    if func.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if func in (aten.masked_fill_.Tensor, aten.masked_fill.Tensor):
        return place_of(args[2]) == CARD
    return func.overloadpacket in READ_BY_THE_HOST or not DATA_DEPENDENT.isdisjoint(func.tags)


def _bytes(tensors):
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _collective(func, args, kwargs, inputs):
    group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    if dist.ProcessGroup.unbox(group) not in card.host_groups:
        if func.overloadpacket.__name__ != "barrier" and HOST in map(place_of, inputs):
            raise RuntimeError(f"No backend type associated with device type cpu, in {func}")
        card.counts["launches"] += 1
        card.counts["collectives beside the main stream"] += thread.stream != 0
    if func is torch.ops.c10d._allgather_base_.default and not card.computes:
        args = without_bulk(*args[:2]) + args[2:]
    return func(*args, **kwargs)


def _run(func, args, kwargs):
    inputs = tensors_in((args, tuple(kwargs.values())))
    if func.namespace == "c10d":
        return _collective(func, args, kwargs, inputs)
    places = [place_of(tensor) for tensor in inputs]
    source = next((place for place in (CARD, HOST) if place in places), UNPLACED)
    target = thread.wanted or source
    if CARD not in (source, target):
        skipped = not card.computes and not any(tensor.is_meta for tensor in inputs)
        result = without_arithmetic(func, args, kwargs) if skipped else func(*args, **kwargs)
        if target == UNPLACED:
            for tensor in tensors_in(result):
                put(tensor, UNPLACED)
        return result

    for tensor, place in zip(inputs, places, strict=True):
        if place == UNPLACED:
            put(tensor, CARD)
    on_host = [tensor for tensor, place in zip(inputs, places, strict=True) if place == HOST]
    if on_host and source == CARD:
        _check_devices(func, args, kwargs, on_host)
    is_copy = func.overloadpacket is aten._to_copy and source != target
    is_copy &= kwargs.get("device") != torch.device("meta")
    if is_copy and (thread.capture or not kwargs.get("non_blocking")):
        card.wait()
    if _is_read_by_the_host(func, args):
        card.wait()

    if thread.capture or not card.computes:
        result = without_arithmetic(func, args, kwargs, is_total=bool(thread.capture))
    else:
        result = func(*args, **kwargs)
    outputs = tensors_in(result)
    for tensor in outputs:
        if not any(tensor is given for given in on_host):
            put(tensor, target)
    if thread.capture:
        thread.capture.record(func, args, kwargs, result)
    if func.overloadpacket not in ALLOCATIONS and func is not aten._local_scalar_dense.default:
        counts = thread.capture.counts if thread.capture else card.counts
        counts["launches"] += 1
        counts["bytes"] += _bytes(outputs if func.overloadpacket in GATHERS else inputs)
        counts["bytes"] += _bytes(outputs)
    return result


class Dispatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view or thread.is_inside or func.namespace == "profiler":
            return func(*args, **kwargs or {})
        thread.is_inside = True
        try:
            return _run(func, args, kwargs or {})
        finally:
            thread.is_inside = False
