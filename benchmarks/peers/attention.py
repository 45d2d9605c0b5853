"""Giving a peer whichever of torch's attention kernels is fastest on the card at hand."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt.device.hardware import default_device, pick_dtype

KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _preferring(kernel: SDPBackend) -> AbstractContextManager[object]:
    """The others still serve where it cannot."""
    if not torch.cuda.is_available():
        return nullcontext()
    return sdpa_kernel([*sorted(KERNELS, key=kernel.__ne__), SDPBackend.MATH], set_priority=True)


def _times(work: Callable[[], object]) -> dict[SDPBackend, float]:
    times = {}
    for kernel in KERNELS if torch.cuda.is_available() else KERNELS[:1]:
        with _preferring(kernel):
            seconds(work)  # to warm up
            times[kernel] = seconds(work)
    return times


def least_seconds(work: Callable[[], object]) -> float:
    return min(_times(work).values())


def fastest_attention(heads: int, head_size: int, context: int) -> AbstractContextManager[object]:
    """For a run that is too long to repeat, chosen by the kernels alone, forward and backward."""
    device = default_device()
    x = torch.randn(8, heads, context, head_size, device=device).to(pick_dtype("auto", device))

    def attend() -> None:
        for _ in range(10):
            q = x.detach().requires_grad_()
            F.scaled_dot_product_attention(q, q, q, is_causal=True).backward(x)

    times = _times(attend)
    return _preferring(min(times, key=times.__getitem__))
