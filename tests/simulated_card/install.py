"""Makes torch's Python side show the card. This lasts until the process ends."""

import os
import sys
import threading
from contextlib import nullcontext
from functools import wraps
from importlib import import_module
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils._device import _device_constructors

from gpt.device import hardware
from tests.simulated_card import graphs, kernels
from tests.simulated_card.card import CARD, HOST, Dispatch, card, place_of, put, setting, thread

FACTORIES = ["empty", "empty_strided", "zeros", "ones", "full", "arange", "eye", "linspace"]
FACTORIES += ["rand", "randn", "randint", "randperm", "scalar_tensor"]
LIKE = ["empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"]
NEW = ["new_empty", "new_zeros", "new_ones", "new_full"]
real = torch._C.TensorBase
selected = [0]


def _is_card(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _on_card(tensor):
    return not thread.is_inside and place_of(tensor) == CARD


def _device(tensor):
    return torch.device("cuda", selected[0]) if _on_card(tensor) else real.device.__get__(tensor)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    if args and isinstance(args[0], int):
        args = "cuda", *args[1:]
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = "cuda"
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    to_card = _on_card(tensor) if device is None else _is_card(device)
    moves = to_card != _on_card(tensor)
    if moves and to_card:
        put(tensor, HOST)  # even if it was unplaced
    with setting("wanted", (CARD if to_card else HOST) if moves else None):
        where, layout = "cpu" if to_card else device, layout or torch.preserve_format
        return real.to(tensor, where, dtype, non_blocking, copy=copy or moves, memory_format=layout)


def _placing(factory, default):
    @wraps(factory)
    def make(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        place = default if kwargs.get("device") is None else HOST
        if _is_card(kwargs.get("device")):
            place, kwargs["device"] = CARD, "cpu"
        with setting("wanted", place):
            return factory(*args, **kwargs)

    return make


def _copying(factory):
    """Python's numbers are put together on the host, and then copied over."""

    @wraps(factory)
    def make(data, dtype=None, device=None, pin_memory=False, **kwargs):
        if _is_card(device):
            return factory(data, dtype=dtype, **kwargs).to(device)
        return factory(data, dtype=dtype, **kwargs, **({"device": device} if device else {}))

    return make


def _on_the_card(stand_in, original):
    @wraps(original)
    def choose(tensor, *args, **kwargs):
        return (stand_in if _on_card(tensor) else original)(tensor, *args, **kwargs)

    return choose


def _refuse_numpy(*_, **__):
    raise TypeError("can't convert cuda:0 device type tensor to numpy")


def _install_tensors():
    _device_constructors()  # `with torch.device` knows the factories by this list, made once
    for owner, names, default in (torch, FACTORIES, HOST), (torch, LIKE, None), (Tensor, NEW, None):
        for name in names:
            setattr(owner, name, _placing(getattr(owner, name), default))
    torch.tensor, torch.as_tensor = _copying(torch.tensor), _copying(torch.as_tensor)
    Tensor.new_tensor = lambda x, data, dtype=None: torch.tensor(data, dtype or x.dtype, x.device)
    Tensor.device, Tensor.is_cuda = property(_device), property(_on_card)
    Tensor.is_cpu = property(lambda x: x.device.type == "cpu")
    Tensor.to, Tensor.cpu = _to, lambda x: x.to("cpu")
    Tensor.cuda = lambda x, device=None, **options: x.to("cuda", **options)
    Tensor.get_device = lambda x: selected[0] if x.is_cuda else -1
    Tensor.pin_memory, Tensor.is_pinned = lambda x, *_: x.clone(), lambda x, *_: False
    Tensor.record_stream = lambda *_: None
    Tensor.tolist = _on_the_card(lambda x: x.cpu().tolist(), real.tolist)
    Tensor.numpy = _on_the_card(_refuse_numpy, real.numpy)
    Tensor.__deepcopy__ = _on_the_card(lambda x, _: x.detach().clone(), Tensor.__deepcopy__)


def _install_kernels():
    attention = F.scaled_dot_product_attention

    def fused_attention(q, k, v, attn_mask=None, dropout_p=0.0, **options):
        if dropout_p and attn_mask is None:
            return kernels.dropout_attention(q, k, v, dropout_p, torch.randint(2**31, ()))
        return attention(q, k, v, attn_mask, dropout_p, **options)

    def product(a, b, out_dtype=None, mm=torch.mm, **options):
        return kernels.float32_product(a, b) if out_dtype == torch.float32 else mm(a, b, **options)

    def dropout(x, p=0.5, training=True, inplace=False):
        return torch.native_dropout(x, p, True)[0] if p and training else x

    F.scaled_dot_product_attention = _on_the_card(fused_attention, attention)
    F.dropout = _on_the_card(dropout, F.dropout)
    F.rms_norm = _on_the_card(lambda x, _, w, eps: kernels.rms_norm(x, w, eps)[0], F.rms_norm)
    torch.mm = _on_the_card(product, torch.mm)
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    hardware.find_spec = lambda name: name == "triton"
    # bitsandbytes' operators run on its kernels for the CPU.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")


class Stream:
    """Work is done as it is queued, so only a wait by the host is of any account."""

    def __init__(self, *_, number=None, **__):
        self.number = id(self) if number is None else number

    def __eq__(self, other):
        return self.number == other.number

    def __hash__(self):
        return self.number

    def wait_stream(self, *_):
        pass

    wait_event = record = wait = wait_stream

    def query(self):
        return True

    def synchronize(self):
        card.wait()


def _reset_peak(*_):
    card.peak = card.used


def _install_cuda(name):
    model = hardware.choose_card(name)
    total = int(model.memory_gib * hardware.GIB)
    major = 8 if model.has_bfloat16 else 7
    card.capacity = total - hardware.CUDA_OVERHEAD
    properties = SimpleNamespace(name=f"simulated {name}", total_memory=total, major=major, minor=6)
    functions = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda **_: model.has_bfloat16,
        "device_count": lambda: 8,
        "current_device": lambda: selected[0],
        "set_device": lambda device: selected.insert(0, getattr(device, "index", device)),
        "device": lambda *_: nullcontext(),
        "get_device_name": lambda *_: properties.name,
        "get_device_properties": lambda *_: properties,
        "get_device_capability": lambda *_: (major, 6),
        "mem_get_info": lambda *_: (card.capacity - card.used, total),
        "memory_allocated": lambda *_: card.used,
        "memory_reserved": lambda *_: card.used,
        "max_memory_allocated": lambda *_: card.peak,
        "max_memory_reserved": lambda *_: card.peak,
        "reset_peak_memory_stats": _reset_peak,
        "memory_stats": lambda *_: {},
        "empty_cache": lambda: None,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "synchronize": lambda *_: card.wait(),
        "current_stream": lambda *_: Stream(number=thread.stream),
        "default_stream": lambda *_: Stream(number=0),
        "stream": lambda stream: setting("stream", stream.number if stream else thread.stream),
        "is_current_stream_capturing": lambda: bool(thread.capture),
        "Stream": Stream,
        "Event": Stream,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.capturing,
        "graph_pool_handle": graphs.Pool,
    }
    for key, function in functions.items():
        setattr(torch.cuda, key, function)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_, **__: None
    torch.cuda.nccl.version = lambda: (2, 27, 0)


def _install_nccl(absent_ranks):
    """gloo does NCCL's work. With `absent_ranks`, this process plays the first of that many."""
    start, new_group = dist.init_process_group, dist.new_group

    def host_group(*args, backend=None, **options):
        group = new_group(*args, **options)
        card.host_groups += [group] * (backend == "gloo")
        return group

    dist.new_group = host_group
    dist.Work.wait = setting("is_inside", True)(dist.Work.wait)  # where gloo copies its results
    dist.init_process_group = lambda backend, **options: start("gloo", **options)
    dist.get_backend = lambda group=None: "gloo" if group in card.host_groups else "nccl"
    if absent_ranks:
        import_module("torch.testing._internal.distributed.fake_pg")

        def gather_copies(values, value, group):
            values[:] = [value] * len(values)

        alone = {"store": dist.HashStore(), "rank": 0, "world_size": absent_ranks}
        dist.init_process_group = lambda *_, **__: start("fake", **alone)
        dist.all_gather_object = gather_copies


def install(name, absent_ranks=0):
    os.environ["DS_ACCELERATOR"] = "cuda"
    _install_tensors()
    _install_kernels()
    _install_cuda(name)
    _install_nccl(absent_ranks)
    bootstrap = threading.Thread._bootstrap_inner

    def on_card(self):
        with Dispatch():
            bootstrap(self)

    threading.Thread._bootstrap_inner = on_card
    Dispatch().__enter__()
    return card
