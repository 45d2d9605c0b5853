"""The device at hand, the number format that suits it, and what known cards can do."""

import ctypes
import os
import re
import shutil
import sysconfig
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from gpt.errors import GraftError

GIB = 2**30
CUDA_OVERHEAD = GIB
"""What the driver, the kernels and a desktop take before any tensor."""
UNLISTED_TFLOPS = 50
NO_BFLOAT16 = "cards before the Ampere series have no bfloat16: choose float16 or auto"
DRIVER_CARDS = Path("/dev")
"""NVIDIA's driver makes a file here for each card that this machine or container may use."""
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


def choose_card(name: str) -> Card:
    """A known card, or any card by its memory: `20gb`. A size overrides a known card's own."""
    known, size = find_card(name), re.search(r"(\d+(?:\.\d+)?) ?gi?b\b|^[\d.]{1,3}$", name.lower())
    with suppress(ValueError):
        if size and (memory := float(size[1] or size[0])) > CUDA_OVERHEAD / GIB:
            card = known or Card(memory, UNLISTED_TFLOPS)
            # Makers round up: an 80 GB H100 has 79 GiB.
            return card if 0 <= memory - card.memory_gib <= 4 else replace(card, memory_gib=memory)
    if known:
        return known
    raise GraftError(
        f"no figures for {name}: give --card a memory size such as 20gb, "
        f"or one of cpu, {', '.join(CARDS)}"
    )


def default_device() -> torch.device:
    """The GPU if there is one. One that torch cannot use is an error, not a reason for the CPU."""
    with warnings.catch_warnings(action="ignore"):  # it is said below, in one line
        if torch.cuda.is_available():
            return torch.device("cuda")
        has_card = torch.cuda.device_count() or any(DRIVER_CARDS.glob("nvidia[0-9]*"))
    if not has_card or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return torch.device("cpu")
    cause = (
        f"its driver is too old for CUDA {torch.version.cuda}, or is not working: update the "
        "driver (see nvidia-smi), or install a torch built for an older CUDA"
        if torch.version.cuda
        else "this torch is built without CUDA: install one with it"
    )
    raise GraftError(
        f"this machine has an NVIDIA GPU, but {cause}. To use the CPU, set CUDA_VISIBLE_DEVICES=-1"
    )


def total_memory() -> int:
    """The host's or, in a container, its limit."""
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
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
    if name == "bfloat16" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        raise GraftError(NO_BFLOAT16)
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise GraftError(f"unknown number format {name}: choose auto, {', '.join(DTYPES)}")
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability()
        if generation >= 8:
            return torch.bfloat16
        return torch.float16 if generation == 7 else torch.float32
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
