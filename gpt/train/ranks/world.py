"""The processes of a run, however they were started, and how they agree on things."""

import atexit
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from gpt.device.hardware import default_device
from gpt.errors import GraftError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    control: Any
    """A gloo group for decisions, which then never wait for a GPU."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor` along a new first dimension, on this rank's device."""
        tensor = tensor.to(self.device).contiguous()
        if self.size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather_into_tensor(stacked.view(-1), tensor.view(-1))
        return stacked

    def collect(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        votes = torch.tensor(int(number))
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.control)
        return int(votes)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If this block fails on one rank it fails on all, so that none is left waiting."""
        failure: GraftError | OSError | None = None
        try:
            yield
        except (GraftError, OSError) as error:
            failure = error
        for found in self.collect(failure):
            if found is not None:
                raise failure or found

    def on_leader(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone; every rank gets its result or its error."""
        result: Any = None
        with self.together():
            if self.leads:
                result = action()
        return self.collect(result)[0]


def _interface_towards(host: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # picks a route and sends nothing
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == probe.getsockname()[0] for address in addresses):
                return str(name)
    return None


@cache
def join_world() -> World:
    """Join the group that torchrun or deepspeed set up, or form a group of one."""
    device = default_device()
    launched = "MASTER_ADDR" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not launched:  # without these DeepSpeed looks for MPI
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    # Left to itself gloo listens wherever the host name points: often an address that other
    # machines cannot reach, or one that they can when there is no need.
    if interface := _interface_towards(os.environ["MASTER_ADDR"] if launched else "127.0.0.1"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", 1)))
    if device.type == "cuda":
        index = int(os.environ["LOCAL_RANK"])
        if index >= torch.cuda.device_count():
            raise GraftError(f"more ranks than GPUs: this machine has {torch.cuda.device_count()}")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    elif neighbours > 1:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // neighbours))
    # torch 2.13 renamed collectives that DeepSpeed calls, and that 2.11 has no other name for.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if launched:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    atexit.register(dist.destroy_process_group)
    # Ranks wait here while one tokenizes a corpus. A dead peer is noticed at once all the same.
    control = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    return World(dist.get_rank(), dist.get_world_size(), device, control)
