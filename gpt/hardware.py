"""The device at hand, the number format that suits it, and what known cards can do."""

import ctypes
import os
import re
import shutil
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from gpt.errors import GraftError

GIB = 2**30
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Card:
    memory_gib: float
    peak_tflops: float
    """The maker's figure for dense 16-bit products that accumulate in fp32."""
    has_bfloat16: bool = True


# Keys are matched against the driver's name for a card, longest first.
CARDS = {
    "3080-ti": Card(12, 68.2),
    "3090": Card(24, 71.2),
    "3090-ti": Card(24, 80),
    "4090": Card(24, 165.2),
    "5090": Card(32, 209.5),
    "t4": Card(15, 65, has_bfloat16=False),
    "v100": Card(16, 125, has_bfloat16=False),
    "l40s": Card(44, 362),
    "a100-40gb": Card(40, 312),
    "a100": Card(80, 312),
    "h100": Card(79, 989),
    "h100-pcie": Card(79, 756),
    "h100-nvl": Card(93, 835),
    "h200": Card(139, 989),
    "h200-nvl": Card(139, 835),
}


def _model_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower().replace("0ti", "0 ti")))


def find_card(name: str) -> Card | None:
    """The card with this key or driver name."""
    words = _model_words(name)
    if "laptop" in words:
        return None
    for key in sorted(CARDS, key=len, reverse=True):
        if _model_words(key) <= words:
            return CARDS[key]
    return None


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def total_memory() -> int:
    """The host's or, in a container, its limit."""
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    left = total_memory() - psutil.Process().memory_info().rss
    return int(min(psutil.virtual_memory().available, left))


def release_threads() -> None:
    """End the OpenMP workers that torch has started for the calling thread.

    While a process has more of them than cores, all sleep between kernels and are slow to wake.
    """
    with suppress(OSError, AttributeError):  # torch is built with another OpenMP
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(1)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The named number format or, for `auto`, the fastest one that `device` computes natively."""
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise GraftError(f"unknown number format {name}: choose auto, {', '.join(DTYPES)}")
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability()
        return (
            torch.bfloat16
            if generation >= 8
            else torch.float16
            if generation == 7
            else torch.float32
        )
    # Without these instructions, bf16 is emulated and many times slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def missing_for_compiling(device: torch.device) -> str | None:
    on_gpu = device.type == "cuda"
    needs = {
        "gcc and g++": shutil.which("gcc") and shutil.which("g++"),
        "Python's headers (python3-dev)": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "Triton": not on_gpu or find_spec("triton"),
        "a card from the Ampere series on": not on_gpu
        or torch.cuda.get_device_capability() >= (8, 0),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)
